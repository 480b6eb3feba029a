"""What a model's step takes on a GPU, from figures that were fitted to measured operator times."""
