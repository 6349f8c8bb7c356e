"""Command lines from settings dataclasses: a flag for each field, and its docstring as help."""

import argparse
import ast
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from gan_dist import console
from gan_dist.errors import UsageError, suggest
from gan_dist.settings.schema import Text, annotations, check, declarations, flag, plain

T = TypeVar("T")
_COMMON = "most used"


class Parser(argparse.ArgumentParser):
    """Returns only the flags that the user gave, so that they can override files and presets."""

    def __init__(
        self,
        command: str,
        description: str | None,
        schema: type,
        positional: Sequence[str] = (),
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """The help shows `defaults` in place of the fields' own defaults."""
        super().__init__(
            f"gan-dist {command}",
            usage=" ".join(["%(prog)s", *map(str.upper, positional), "[flags]"]),
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._negative_number_matcher = re.compile(r"^-[\d.]")  # so that -1,1 is a value
        docs: dict[str, str] = {}
        for base in reversed(schema.__mro__[:-1]):
            docs |= _docstrings(base)
        defaults = {field.name: field.default for field in dataclasses.fields(schema)} | dict(defaults or {})
        self._schema, self._declared = schema, declarations(schema)
        self.section = functools.cache(self.add_argument_group)
        self.section(_COMMON)
        for name, kind in annotations(schema).items():
            self._add(name, kind, docs.get(name, ""), defaults[name], name in positional)

    def _add(self, name: str, kind: Any, doc: str, default: Any, positional: bool) -> None:
        doc = doc.replace("%", "%%")
        owner = next(base for base in reversed(self._schema.__mro__) if name in inspect.get_annotations(base))
        group = self.section(_COMMON if self._declared[name].common else getattr(owner, "_section", "flags"))
        if positional:
            many = typing.get_origin(kind) is tuple
            self.add_argument(name, metavar=name.upper(), help=doc, nargs="+" if many else None)
        elif kind in (bool, bool | None):
            doc += " (default: on)" if default else ""
            group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=doc)
        else:
            if default not in (None, (), dataclasses.MISSING):
                doc = doc.partition(" Default: ")[0] + f" (default: {_as_text(default)})".replace("%", "%%")
            choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            group.add_argument(
                flag(name),
                *self._declared[name].aliases,
                type=Text,
                metavar="|".join(map(str, choices)) or name.rpartition("_")[2].upper(),
                required=default is dataclasses.MISSING,
                help=doc,
            )

    def print_help(self, file: Any = None) -> None:
        """argparse would ignore a failure to write it, and exit with 0."""
        with console.delivering():
            console.say(self.format_help().rstrip())

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def given(self, argv: Sequence[str], strict: bool = True) -> dict[str, Any]:
        known, rest = self.parse_known_args(argv)
        if strict and rest:
            word = rest[0].partition("=")[0]
            if not word.startswith("-"):
                self.error(f"unexpected argument {word!r}")
            raise UsageError(f"Unknown flag {word}. {suggest(word, self._option_string_actions)}")
        return vars(known)


def parse(schema: type[T], command: str, argv: Sequence[str], positional: Sequence[str] = ()) -> T:
    """Parse a command's options. The docstring of the schema's module is the description in --help."""
    parser = Parser(command, sys.modules[schema.__module__].__doc__, schema, positional)
    return schema(**check(schema, parser.given(argv)))


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The command line that gives these values."""
    return [
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)}={_as_text(value)}"
        for name, value in zip(values, map(plain, values.values()), strict=True)
    ]


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


@functools.cache
def _docstrings(schema: type) -> dict[str, str]:
    """The docstrings of the fields that this class itself declares. Python keeps them only in the source."""
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(schema))).body
    except (OSError, TypeError, SyntaxError):  # defined in a notebook, or made by a function
        return {}
    return {
        ast.unparse(field.target): " ".join(str(after.value.value).split())
        for field, after in itertools.pairwise(getattr(node, "body", ()))
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }
