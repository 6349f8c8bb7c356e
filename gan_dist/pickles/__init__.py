"""Read the checkpoints of PyTorch and of NVIDIA's TensorFlow code as plain data."""
