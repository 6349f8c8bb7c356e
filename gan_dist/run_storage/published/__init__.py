"""Read other implementations' weight files as checkpoints, and write their formats. One module for each family."""
