"""Model families, and reading their checkpoints."""
