"""This process: its launcher, threads and devices, and TensorFlow itself."""
