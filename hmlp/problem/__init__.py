"""What a back end is asked to do: the problem, its domain and its sink."""
