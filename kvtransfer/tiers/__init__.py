"""Moves KV between a rank's pool, its host memory, its disk and its peers, as its worker's policy orders."""
