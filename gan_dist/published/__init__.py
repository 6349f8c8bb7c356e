"""The files of other implementations, read as checkpoints and written back. A file for each family."""
