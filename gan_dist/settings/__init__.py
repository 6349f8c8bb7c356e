"""Typed settings, and reading them from flags and files. Nothing here imports TensorFlow."""
