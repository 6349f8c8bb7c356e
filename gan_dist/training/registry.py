"""Find a model by its name or its file, without importing any other."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gan_dist.cluster.quiet import import_tensorflow
from gan_dist.errors import UsageError, suggest

if TYPE_CHECKING:
    from gan_dist.training.model import Model

CLASS_PREFIX = "class:"
"""How a run names a model that `fit` was given as a class."""


def built_in() -> dict[str, Path]:
    folder = Path(importlib.import_module("gan_dist.models").__path__[0])
    return {
        module.name.replace("_", "-"): folder / f"{module.name}.py" for module in pkgutil.iter_modules([str(folder)])
    }


def is_file(name: str) -> bool:
    return name.endswith(".py")


def short_name(name: str) -> str:
    return Path(name).stem if is_file(name) else name.removeprefix(CLASS_PREFIX)


def canonical(name: str) -> str:
    if is_file(name):
        return str(Path(name).expanduser().absolute())
    return name if name.startswith(CLASS_PREFIX) else name.lower().replace("_", "-")


def source_file(name: str) -> Path:
    if name.startswith(CLASS_PREFIX):
        raise UsageError(
            f"This run's model is the Python class {short_name(name)}. "
            "Pass the class as `model` to gan_dist.fit or gan_dist.load."
        )
    if is_file(name):
        if not Path(name).is_file():
            raise UsageError(f"The model file {name} does not exist.")
        return Path(name)
    if name not in built_in():
        raise UsageError(f"There is no model {name!r}. {suggest(name, built_in())} A file of your own must end in .py.")
    return built_in()[name]


def find(name: str, neighbours: Path | None = None) -> "type[Model]":
    """A model file can import the files beside it or, if it is a copy, those in `neighbours`."""
    path = source_file(name)
    import_tensorflow()
    from gan_dist.training.model import Model

    if is_file(name):
        spec = importlib.util.spec_from_file_location(f"gan_dist_user_{path.stem}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if (folder := str(neighbours or path.parent)) not in sys.path:
            sys.path.append(folder)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # as an import, but it leaves no __pycache__
    else:
        module = importlib.import_module(f"gan_dist.models.{path.stem}")
    own = [
        c
        for _, c in inspect.getmembers(module, inspect.isclass)
        if issubclass(c, Model) and c.__module__ == module.__name__
    ]
    leaves = [c for c in dict.fromkeys(own) if not any(other is not c and issubclass(other, c) for other in own)]
    if len(leaves) != 1:
        raise UsageError(f"{path} must define one subclass of gan_dist.Model, and it defines {len(leaves)}.")
    return leaves[0]
