"""The failures that end a command with a message and no traceback."""

import difflib
import traceback
from collections.abc import Iterable
from typing import Self


class Failure(Exception):
    """An error whose cause is known, so that its message is enough without a traceback."""

    status = 1
    is_agreed = False

    def agreed(self) -> Self:
        """Mark a failure that every rank raises, so that only rank 0 reports it."""
        self.is_agreed = True
        return self


class UsageError(Failure):
    """A mistake in the settings or the input. The message names the cause and the remedy."""

    status = 2


class Diverged(Failure):
    """Training has produced NaN or infinite values."""


def cause_of(error: Exception) -> str:
    """A failure's message, or any other exception with the place that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return str(error) if isinstance(error, Failure) else f"{error!r} at {place.filename}:{place.lineno}"


def suggest(word: str, valid: Iterable[str]) -> str:
    """The sentence that follows an error about a misspelt name: the nearest valid name, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
