"""Vector code for each of the graph's arithmetic and elementary functions."""
