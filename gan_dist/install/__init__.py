"""Building the dependencies that have no wheel."""
