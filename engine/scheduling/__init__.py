"""What runs in each step. Pure: no torch, no I/O, and the time is an argument."""
