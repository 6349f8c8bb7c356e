"""Check values against the annotations of a settings dataclass."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from gan_dist.errors import UsageError, suggest


@dataclasses.dataclass(frozen=True)
class Bounds:
    least: float
    most: float = math.inf

    def __str__(self) -> str:
        return f"at least {self.least}" if self.most == math.inf else f"from {self.least} to {self.most}"


Count = Annotated[int, Bounds(1)]
Natural = Annotated[int, Bounds(0)]
Amount = Annotated[float, Bounds(0)]
Fraction = Annotated[float, Bounds(0, 0.999999)]
Seed = Annotated[int, Bounds(0, 2**62)]

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Text(str):
    """A value from the command line, which unlike one from a file has no type yet."""


def setting(default: Any, *, before: Any) -> Any:
    """Declare a setting that stored runs may lack. `before` is the value under which they go on as they did."""
    return dataclasses.field(default=default, metadata={"before": before})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def annotations(schema: type) -> dict[str, Any]:
    hints = typing.get_type_hints(schema, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def check(schema: type, values: Mapping[str, Any], origin: str | None = None) -> dict[str, Any]:
    """The values as the schema's types. `origin` names the file that they came from; None is flags."""
    kinds = annotations(schema)
    checked = {}
    for name, value in values.items():
        label = f"{name} in {origin}" if origin else flag(name)
        if name not in kinds:
            valid = kinds if origin else map(flag, kinds)
            raise UsageError(f"Unknown setting {label}. {suggest(name if origin else flag(name), valid)}")
        checked[name] = _convert(value, kinds[name], label)
    return checked


def as_stored(schema: type, values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A run's checked settings. Those that were added after it began have the value that means "as before"."""
    earlier = {f.name: f.metadata["before"] for f in dataclasses.fields(schema) if "before" in f.metadata}
    return check(schema, earlier | dict(values), origin)


def _convert(value: Any, kind: Any, label: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _convert(value, arguments[0], label)
    if origin is Annotated:
        value, bounds = _convert(value, arguments[0], label), arguments[1]
        if isinstance(bounds, Bounds) and not bounds.least <= value <= bounds.most:
            raise UsageError(f"{label} must be {bounds}, not {value}.")
        return value
    if origin is Literal:
        for choice in arguments:
            if (str(choice) == value) if isinstance(value, str) else (type(value) is type(choice) and value == choice):
                return choice
        raise UsageError(f"{label} cannot be {value!r}. Choose from: {', '.join(map(str, arguments))}.")
    if origin is tuple:
        if isinstance(value, str):
            value = [Text(part.strip()) for part in value.split(",") if part.strip() and value != "none"]
        if not isinstance(value, list | tuple):
            raise UsageError(f"{label} must be a list, not {value!r}.")
        return tuple(_convert(item, arguments[0], label) for item in value)
    return _scalar(value, kind, label)


def _scalar(value: Any, kind: type, label: str) -> Any:
    if kind not in _NOUNS:
        raise UsageError(f"{label} has the type {kind}. A setting is a bool, int, float, str, Literal or tuple.")
    if kind is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    try:
        if isinstance(value, Text) or (kind is float and type(value) is int):
            value = kind(value)
    except ValueError:
        pass
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise UsageError(f"{label} must be {_NOUNS[kind]}, not {value!r}.")
    return value
