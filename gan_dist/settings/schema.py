"""How a setting is declared, and how a value is checked against its declaration."""

import dataclasses
import enum
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from gan_dist import urls
from gan_dist.errors import UsageError, suggest


@dataclasses.dataclass(frozen=True)
class Bounds:
    least: float
    most: float = math.inf

    def __str__(self) -> str:
        if self.least == -math.inf:
            return f"at most {self.most}"
        return f"at least {self.least}" if self.most == math.inf else f"from {self.least} to {self.most}"

    def check(self, value: Any, label: str) -> None:
        for each in value if isinstance(value, tuple) else [value]:
            if isinstance(each, numbers.Real) and not self.least <= cast(float, each) <= self.most:
                raise UsageError(f"{label} must be {self}, not {each}.")


Count = Annotated[int, Bounds(1, 10**15)]
Natural = Annotated[int, Bounds(0, 10**15)]
Amount = Annotated[float, Bounds(0, 1e30)]
Samples = Annotated[int, Bounds(1, 10**6)]
Side = Annotated[int, Bounds(1, 8192)]
Workers = Annotated[int, Bounds(1, 4096)]
Seconds = Annotated[float, Bounds(0, 1e9)]
Truncation = Annotated[float, Bounds(0, 100)]
Fraction = Annotated[float, Bounds(0, 0.999999)]
Seed = Annotated[int, Bounds(0, 2**62)]

if TYPE_CHECKING:
    Size = Any
else:

    class Size:
        """The type of an image size: a number for a square, and otherwise text such as 96x64, width first."""


def sides_of(size: Size) -> tuple[int, int]:
    """Height and width."""
    width, _, height = str(size).partition("x")
    return int(height or width), int(width)


def size_of(height: int, width: int) -> Size:
    return height if height == width else f"{width}x{height}"


_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ON_A_DISK = ("out", "model", "config", "table", "features", "feature_weights")
"""Taken for a path, a URL would no longer be recognised, and its secret would be kept."""


class Text(str):
    """A value from the command line, which unlike one from a file has no type yet."""


ALWAYS_STORED = object()
Inherit = Literal["never", "always", "same-size"]


class Resume(enum.Enum):
    """What becomes of a setting when its run is resumed."""

    FIXED = "It defines the run, and cannot change."
    DIVISOR = "It may become a divisor of what it was."
    FREE = "It is inherited, and may change."
    MACHINE = "It describes a machine, so it is stored and not inherited."
    UNSTORED = "It belongs to one invocation."


@dataclasses.dataclass(frozen=True)
class Declaration:
    """All that is known of a setting besides its type, its default and its docstring, which is its help."""

    resume: Resume = Resume.FIXED
    bounds: Bounds | None = None
    before: Any = ALWAYS_STORED
    """For a setting that older runs lack: the value that keeps their behaviour, or a function that computes that value
    from their stored settings."""
    inherit: Inherit = "never"
    """Whether --init-from takes this setting's value from its source."""
    names_data: bool = False
    """The setting is a data path, and is stored as an absolute one. Data is identified by content, and so may move."""
    rival: str | None = None
    """A mutually exclusive setting for the same thing. Giving either clears the other from lower-priority layers."""
    bitwise: tuple[Any, ...] = ()
    """The values that --bitwise allows, or empty for any. --bitwise implies the first."""
    aliases: tuple[str, ...] = ()
    common: bool = False
    """Most people need this setting, so --help shows it first."""


_DOMAIN_DATA = Declaration(Resume.FREE, names_data=True, rival="data")


def declare(default: Any, resume: Resume = Resume.FIXED, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={Declaration: Declaration(resume, **more)})


def setting(
    default: Any,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    adjustable: bool = False,
    inherit: Inherit = "never",
    before: Any = ALWAYS_STORED,
) -> Any:
    """A field of a model's `Settings`, with its range, and whether it may change when a run is resumed.

    `inherit` is for a setting that defines the architecture: --init-from then takes its value from the source, always
    or only at the same image size. `before` is for a setting that is newer than some runs: they get that value, and not
    the default. It may be a function of the run's stored settings. A default of None is for `Model.complete` to fill
    in.
    """
    return declare(
        default, Resume.FREE if adjustable else Resume.FIXED, bounds=Bounds(least, most), inherit=inherit, before=before
    )


def declarations(schema: type) -> dict[str, Declaration]:
    """Each field's declaration. A subclass that only changes a field's default keeps the inherited declaration."""
    found = {
        field.name: _DOMAIN_DATA if re.fullmatch("data_[ab]", field.name) else Declaration()
        for field in dataclasses.fields(schema)
    }
    for base in filter(dataclasses.is_dataclass, reversed(schema.__mro__)):
        found |= {f.name: f.metadata[Declaration] for f in dataclasses.fields(base) if Declaration in f.metadata}
    return found


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def annotations(schema: type, bounded: bool = True) -> dict[str, Any]:
    hints = typing.get_type_hints(schema, include_extras=bounded)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def check(schema: type, values: Mapping[str, Any], origin: str | None = None, bounded: bool = True) -> dict[str, Any]:
    """Convert and check the values against the schema. `origin` names the file that they came from; None is flags."""
    kinds, declared = annotations(schema, bounded), declarations(schema)
    checked, optional = {}, {field.name for field in dataclasses.fields(schema) if field.default is None}
    for name, value in values.items():
        label = f"{name} in {origin}" if origin else flag(name)
        if name not in kinds:
            valid = kinds if origin else map(flag, kinds)
            raise UsageError(f"Unknown setting {label}. {suggest(name if origin else flag(name), valid)}")
        if name in _ON_A_DISK and isinstance(value, str) and urls.is_url(value) and not _is_on_hub(name, value):
            raise UsageError(
                f"{label} takes a path, not a URL." + " For a copy of a run, see --backup." * (name == "out")
            )
        checked[name] = None if value is None and name in optional else _convert(plain(value), kinds[name], label)
        if bounded and (bounds := declared[name].bounds):
            bounds.check(checked[name], label)
    return checked


def _is_on_hub(name: str, url: str) -> bool:
    return name in ("features", "feature_weights") and urls.is_hub(url)


def plain(value: Any) -> Any:
    """Convert NumPy scalars and vectors to Python numbers and tuples. A float32 becomes the decimal it prints as."""
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1:
        return tuple(map(plain, value))
    if getattr(value, "ndim", None) != 0 or not hasattr(value, "item"):
        return value
    return float(str(value)) if isinstance(value.item(), float) else value.item()


def _convert(value: Any, kind: Any, label: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        words = [word for one in arguments[1:] if typing.get_origin(one) is Literal for word in typing.get_args(one)]
        if isinstance(value, str) and value in words:
            return str(value)
        return None if value is None else _convert(value, arguments[0], label)
    if kind is Size:
        if not (match := re.fullmatch(r"(\d{1,18})(?: ?[xX×] ?(\d{1,18}))?", str(value))):  # noqa: RUF001
            raise UsageError(f"{label} must be a whole number, or a width and a height as in 96x64, not {value!r}.")
        return size_of(*(_convert(int(side), Side, label) for side in (match[2] or match[1], match[1])))
    if origin is Annotated:
        value, bounds = _convert(value, arguments[0], label), arguments[1]
        if isinstance(bounds, Bounds):
            bounds.check(value, label)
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
    except (ValueError, OverflowError):
        pass
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise UsageError(f"{label} must be {_NOUNS[kind]}, not {value!r}.")
    return value
