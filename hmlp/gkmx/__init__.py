"""The six-loop engine: plans a problem and runs it on threads. Private."""
