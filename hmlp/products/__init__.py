"""`gkmm` and `gkrm`: their arguments, their problems, and Strassen's method."""
