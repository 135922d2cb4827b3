"""The one input gate: whatever a user holds becomes an array that a back end reads or writes, or is refused by name."""
