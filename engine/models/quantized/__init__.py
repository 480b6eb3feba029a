"""Quantised checkpoints: what their configs say, and how each tool lays out a linear layer."""
