"""Scores of generated images against real ones: features, and distances between them."""
