"""Predicts what a cluster would do, by running its real policies against a clock and a price list."""
