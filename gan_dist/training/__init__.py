"""The model protocol, the step, the loop, and what they keep."""
