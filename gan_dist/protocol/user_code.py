"""A user's model file, and the modules of their own that it imports."""

import ast
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType


def search_path(model_file: Path) -> list[Path]:
    """The folders in which a model file's own modules are sought in training."""
    return [model_file.parent, Path.cwd()]


def execute(path: Path, first: Sequence[Path], last: Sequence[Path]) -> ModuleType:
    """Import a file, writing no __pycache__. Modules from `first` are then unloaded, so that they shadow no others."""
    spec = importlib.util.spec_from_file_location(f"gan_dist_user_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path += [folder for folder in dict.fromkeys(map(str, [*first, *last])) if folder not in sys.path]
    known, writes = set(sys.modules), sys.dont_write_bytecode
    sys.path[:0], sys.dont_write_bytecode = map(str, first), True
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        # A method may import from a run's copies later, and compiled files there would make it another run's code.
        sys.dont_write_bytecode = writes or any(folder.exists() for folder in first)
        for folder in first:
            sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            if any(
                (folder / name.partition(".")[0]).with_suffix(end).exists() for folder in first for end in ("", ".py")
            ):
                del sys.modules[name]
    return module


def is_same_code(one: Path, other: Path) -> bool:
    """Whether two files hold the same code, ignoring comments and layout."""
    return ast.dump(ast.parse(one.read_bytes())) == ast.dump(ast.parse(other.read_bytes()))


def own_modules(model_file: Path) -> dict[Path, Path]:
    """The files on the search path that the model imports, even indirectly, by their path within it."""
    found: dict[Path, Path] = {}
    waiting = [(model_file, "")]
    while waiting:
        for name in _imported_names(*waiting.pop()):
            places = (Path(*name.split("."), "__init__.py"), Path(*name.split(".")).with_suffix(".py"))
            options = ((place, root / place) for root in search_path(model_file) for place in places)
            place, file = next((option for option in options if option[1].is_file()), (None, None))
            if place and file and place not in found and place.parts[0] != "gan_dist":
                found[place] = file
                waiting.append((file, ".".join(place.parent.parts)))
    return found


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Every name that the file imports and that may be a module, with its parent packages."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(node, ast.ImportFrom):
                above = package.split(".")
                parent = above[: len(above) + 1 - node.level] if node.level else []
                base = [*parent, *(node.module or "").split(".")]
            for alias in node.names:
                parts = [part for part in (*base, *alias.name.split(".")) if part]
                yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))
