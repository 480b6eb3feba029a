"""The decode role: admits streams, gives each a token in every step, and preempts. Pure."""
