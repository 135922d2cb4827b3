"""What compiled code needs from this process and this machine."""
