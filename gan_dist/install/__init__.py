"""Building the dependencies that have no wheel. `make` calls this before any package is installed."""
