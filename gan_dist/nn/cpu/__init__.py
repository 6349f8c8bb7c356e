"""Forms of the heavy operations that a CPU runs faster. Each gives the plain result up to rounding."""
