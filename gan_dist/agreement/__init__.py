"""What the ranks must agree on: when to save or stop, their data, and their copies of the state."""
