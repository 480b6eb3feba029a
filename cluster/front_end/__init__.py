"""Runs in a front end: its requests, and its connections to the controller and from the workers."""
