"""Find a model by its name or its file, without importing any other."""

import importlib
import inspect
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from gan_dist import console
from gan_dist.errors import UsageError, suggest
from gan_dist.protocol import user_code
from gan_dist.runtime.quiet import import_tensorflow

if TYPE_CHECKING:
    from gan_dist.protocol.model import Model
    from gan_dist.protocol.trust import Code

AUTO = "auto"
"""In place of a model's name: a new run chooses a model, and an existing run keeps the one that it has."""
CLASS_PREFIX = "class:"
"""Comes before the class name in a run's `model` setting, if `fit` was given the model as a class."""


def built_in() -> dict[str, Path]:
    """The file or folder of each built-in model. Modules that start with an underscore hold shared parts."""
    folder = Path(importlib.import_module("gan_dist.models").__path__[0])
    return {
        module.name.replace("_", "-"): folder / (module.name if module.ispkg else f"{module.name}.py")
        for module in pkgutil.iter_modules([str(folder)])
        if not module.name.startswith("_")
    }


def is_built_in(model_class: type) -> bool:
    return model_class.__module__.startswith("gan_dist.models.")


def family(model_class: type) -> str | None:
    """The name of the built-in model that this class is, or descends from."""
    module = next((base.__module__ for base in model_class.__mro__ if is_built_in(base)), None)
    return module and canonical(module.split(".")[2])


def is_file(name: str) -> bool:
    return name.endswith(".py")


def short_name(name: str) -> str:
    return Path(name).stem if is_file(name) else name.removeprefix(CLASS_PREFIX)


def canonical(name: str) -> str:
    if is_file(name):
        return str(Path(name).expanduser().absolute())
    return name if name.startswith(CLASS_PREFIX) else name.lower().replace("_", "-")


def _location(name: str) -> Path:
    if name.startswith(CLASS_PREFIX):
        raise UsageError(
            f"This run's model is the Python class {short_name(name)}. "
            "Pass the class as `model` to gan_dist.fit or gan_dist.load."
        )
    if name not in built_in():
        raise UsageError(
            f"There is no model {name!r}. {suggest(name, [AUTO, *built_in()])} A file of your own must end in .py."
        )
    return built_in()[name]


def find(model: "str | Code") -> "type[Model]":
    """The class of a built-in model, or of a file that may be executed."""
    name = model if isinstance(model, str) else str(model.file)
    path = _location(name) if isinstance(model, str) else model.file
    if not path.exists():  # on another host than rank 0's
        raise UsageError(f"The model file {name} does not exist.")
    import_tensorflow()
    from gan_dist.protocol.model import Model

    if not isinstance(model, str):
        console.say(f"Running the model's code in {name}")
        module = user_code.execute(path, model.first, model.last)
    else:
        module = importlib.import_module(f"gan_dist.models.{path.stem}")
    own = [
        c
        for _, c in inspect.getmembers(module, inspect.isclass)
        if issubclass(c, Model) and f"{c.__module__}.".startswith(f"{module.__name__}.")
    ]
    leaves = [c for c in dict.fromkeys(own) if not any(other is not c and issubclass(other, c) for other in own)]
    if len(leaves) != 1:
        raise UsageError(f"{path} must define one subclass of gan_dist.Model, and it defines {len(leaves)}.")
    return leaves[0]
