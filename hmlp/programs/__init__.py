"""Functions of two whole points, split into the stages that the one loop nest runs."""
