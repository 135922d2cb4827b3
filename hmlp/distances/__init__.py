"""Distance matrices. `expansion` is a fast but inexact way to Euclidean distances, which `repair` makes exact."""
