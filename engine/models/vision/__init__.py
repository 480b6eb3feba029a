"""Vision encoders, which turn an image into embeddings that stand in for its tokens."""
