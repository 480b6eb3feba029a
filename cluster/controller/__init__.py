"""Runs where the router and the supervisor do, and carries out what they decide."""
