"""What a model is, and how one is found, built and checked."""
