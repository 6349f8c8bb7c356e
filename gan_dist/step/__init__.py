"""One training step on one rank, and the state that it updates."""
