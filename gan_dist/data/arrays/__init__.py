"""Sets that are arrays of numbers, a file a format."""
