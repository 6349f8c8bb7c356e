"""Guesses about the user's data. Each only produces settings, which the plan shows and the run stores."""
