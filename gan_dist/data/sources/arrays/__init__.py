"""Data sets that are stored as arrays of numbers, with a module for each file format."""
