"""What all functions of two point sets share: the points, the metrics that measure them, and the results."""
