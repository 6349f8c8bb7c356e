"""The failures that end a command with a message and no traceback."""

import difflib
from collections.abc import Iterable
from typing import Self


class Failure(Exception):
    """Something went wrong whose cause is known, so the message says it all."""

    status = 1
    is_agreed = False

    def agreed(self) -> Self:
        """Mark a failure that every rank raises, so that the chief alone reports it."""
        self.is_agreed = True
        return self


class UsageError(Failure):
    """A mistake in the settings or the input. The message names the cause and the remedy."""

    status = 2


class Diverged(Failure):
    """Training has left the finite numbers."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The sentence that follows a complaint about a misspelt name."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
