"""The failures that end a command with a message and no traceback."""

import contextlib
import difflib
import errno
import importlib.util
import traceback
from collections.abc import Iterable, Iterator
from typing import Self

from gan_dist import urls

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = {
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its rights, and those of the folders above it."),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "A file stands where a folder is expected."),
    errno.EISDIR: "A folder stands where a file is expected.",
    errno.ENAMETOOLONG: "Give a shorter name.",
    errno.ELOOP: "Its links lead in a circle.",
}


class Failure(Exception):
    """An error whose cause is known, so that its message is enough without a traceback."""

    status = 1
    is_agreed = False

    def __init__(self, message: str = "") -> None:
        super().__init__(urls.scrubbed(message))

    def agreed(self) -> Self:
        """Mark a failure that every rank raises, so that only rank 0 reports it."""
        self.is_agreed = True
        return self


class UsageError(Failure):
    """A mistake in the settings or the input. The message names the cause and the remedy."""

    status = 2


class Diverged(Failure):
    """Training has produced NaN or infinite values."""


def as_mistake(error: BaseException) -> UsageError | None:
    """The system's complaint about a path, as the user's mistake that it is."""
    if isinstance(error, OSError) and error.errno in _BAD_PATH and error.filename:
        return UsageError(f"Cannot use {error.filename2 or error.filename}: {error.strerror}. {_BAD_PATH[error.errno]}")
    if isinstance(error, RuntimeError) and str(error).startswith(("Symlink loop", "Could not determine home")):
        return UsageError(f"{str(error).rstrip('.')}. Check the path.")  # pathlib's
    return None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if mistake := as_mistake(error):
            raise mistake from None
        raise


def require(what: str, extra: str, *modules: str, install: str = "") -> None:
    """Refuse `what` without these modules. A plain folder of such a name is found too, but has no origin."""
    if not all((found := importlib.util.find_spec(name)) and found.origin for name in modules):
        raise UsageError(f"{what} needs the {extra} extra: pip install {install or ' '.join(modules)}")


def cause_of(error: Exception) -> str:
    """A failure's message, or any other exception with the place that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return str(error) if isinstance(error, Failure) else f"{error!r} at {place.filename}:{place.lineno}"


def suggest(word: str, valid: Iterable[str]) -> str:
    """The sentence that follows an error about a misspelt name: the nearest valid name, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
