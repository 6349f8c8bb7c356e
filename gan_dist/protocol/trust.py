"""Whether the Python code that a run names may be executed.

Nothing in a run folder can vouch for it. What this user has trained on this machine is noted in their home, by a digest
of the code: not in the cache, which may be shared or deleted.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.protocol import user_code
from gan_dist.run_storage.folder import RunFolder


class Untrusted(UsageError):
    """A run holds code that this user has not trained."""


@dataclass(frozen=True)
class Code:
    """A model file that may be executed. Its imports are sought in `first`, on Python's path, and then in `last`."""

    file: Path
    digest: str
    first: tuple[Path, ...] = ()
    last: tuple[Path, ...] = ()


def named(file: Path, folder: RunFolder, trust_code: bool = False) -> Code:
    """The file that the user has named. The modules of the run in `folder` may stand in for those that it lacks."""
    places, copies = tuple(user_code.search_path(file)), (folder.modules.absolute(),)
    if not file.is_file():
        raise UsageError(f"The model file {file} does not exist.")
    if file == folder.model_file.absolute():
        return Code(file, _digest_of_copy(folder), copies, places)
    may_stand_in = folder.model_file.is_file() and (trust_code or _note(_digest_of_copy(folder)).exists())
    return Code(file, _digest_of_original(file), (), places + copies if may_stand_in else places)


def of_run(stored: str, folder: RunFolder, trust_code: bool, prefer_original: bool = False) -> Code:
    """The code of a run whose model setting is the file `stored`. That path is the run's word, too."""
    original, has_copy = Path(stored), folder.model_file.is_file()
    if not (has_copy or original.is_file()):
        raise UsageError(f"The model file {stored} does not exist.")
    digest = _digest_of_copy(folder) if has_copy else _digest_of_original(original)
    is_own_path = _note(digest, original).exists()
    if not (trust_code or is_own_path or (has_copy and _note(digest).exists())):
        has_modules = has_copy and folder.modules.exists()
        files = f"{folder.model_file if has_copy else original}{f' and {folder.modules}' * has_modules}"
        raise Untrusted(
            f"This run's model is Python code that you have not trained on this machine. Read {files}. "
            "To execute it, give --trust-code, or in Python trust_code=True."
        )
    if not has_copy or (prefer_original and is_own_path and original.is_file()):
        return named(original.absolute(), folder)
    last = (original.parent,) if is_own_path or trust_code else ()
    return Code(folder.model_file.absolute(), digest, (folder.modules.absolute(),), last)


def remember(code: Code) -> None:
    """Note that this user trains this code. A run's copy of it has the same digest."""
    try:
        for note in (_note(code.digest), _note(code.digest, code.file)):
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            note.touch()
    except OSError as error:
        console.warn(f"Cannot write {error.filename}, so commands that open this run will need --trust-code.")


def _note(digest: str, file: Path | None = None) -> Path:
    state = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"))
    return state / "gan_dist" / "trusted" / hashlib.sha256(ascii((digest, file and str(file))).encode()).hexdigest()


def _digest_of_original(file: Path) -> str:
    return _digest(file, user_code.own_modules(file))


def _digest_of_copy(folder: RunFolder) -> str:
    """It covers all that could be imported from the copies: compiled files and links too, and an archive."""

    def entries(path: Path) -> list[Path]:
        if not path.is_dir() or (path.is_symlink() and path != folder.modules):
            return [path] * os.path.lexists(path)
        return [each for child in path.iterdir() if not child.name.startswith(".") for each in entries(child)]

    return _digest(folder.model_file, {path.relative_to(folder.modules): path for path in entries(folder.modules)})


def _digest(model_file: Path, modules: Mapping[Path, Path]) -> str:
    files = {"": model_file} | {place.as_posix(): path for place, path in modules.items()}
    parts = [(name, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()) for name, path in files.items()]
    return hashlib.sha256(ascii(sorted(parts)).encode()).hexdigest()
