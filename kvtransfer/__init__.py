"""Moves a request's KV blocks from the worker that read its prompt to the worker that continues."""
