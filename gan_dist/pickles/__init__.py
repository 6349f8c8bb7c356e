"""Read the pickles of PyTorch and of NVIDIA's TensorFlow code as plain data."""
