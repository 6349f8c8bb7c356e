"""Which images a tree or an array holds, with their labels, splits and pairs."""
