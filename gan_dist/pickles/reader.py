"""Turn a pickle into dicts, lists and inert records. Nothing that it names is imported or called.

`pickle.Unpickler` can be told which names to refuse, but it still lets a file set attributes of the rest, reserve
gigabytes for its memo, and overflow the C stack with a nested key. So the opcodes are interpreted here.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

_LITERALS = {
    *("NONE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("INT", "LONG", "LONG4", "FLOAT", "UNICODE", "STRING"),
    *("BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,  # sets are never inspected, and a list avoids hashing untrusted items
    "EMPTY_DICT": dict,
}


class Forbidden(ValueError):
    """The pickle names something that weights do not need."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it asks for {name[:80]}, and no code is run from it")
        self.name = name


@dataclass(frozen=True)
class Name:
    """A class or a function that the pickle refers to."""

    text: str


@dataclass(eq=False, repr=False)
class Instance:
    """What unpickling would have made by calling `name` on `arguments`, and then giving it `state`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    """If it is a subclass of dict."""


Makers = Mapping[str, Callable[..., Any] | None]
"""The names that are allowed, each with a function of ours that stands in for it. None gives an `Instance`."""


def as_dict(pairs: Any = ()) -> dict[Any, Any]:
    """Stands in for the subclasses of dict."""
    return _filled({}, [part for key, value in pairs for part in (key, value)])


def read(
    file: IO[bytes], makers: Makers, persistent: Callable[[Any], Any] | None = None, foreign: list[str] | None = None
) -> Any:
    """The next pickle in `file`. `persistent` resolves persistent IDs, which refer to data outside the pickle.

    A name that `makers` lacks raises `Forbidden`, or is added to `foreign` and gives an `Instance`. For a pickle that
    is malformed, this raises any kind of exception.
    """
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[int, Any] = {}

    def since_mark() -> list[Any]:
        nonlocal stack
        items, stack = stack, below.pop()
        return items

    def last(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    def named(text: str) -> Name:
        if text not in makers:
            if foreign is None:
                raise Forbidden(text)
            foreign.append(text)
        return Name(text)

    def made(called: Any, arguments: Any) -> Any:
        text = called.text if isinstance(called, Name) else ""
        return maker(*arguments) if (maker := makers.get(text)) else Instance(text, tuple(arguments))

    argument: Any
    for opcode, argument, _ in pickletools.genops(file):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name]())
            case "MARK":
                below.append(stack)
                stack = []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = since_mark() if opcode.name == "TUPLE" else last(int(opcode.name[-1]))
                stack.append(tuple(items))
            case "LIST" | "FROZENSET" | "DICT":
                items = since_mark()
                stack.append(_filled({}, items) if opcode.name == "DICT" else items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = last(1) if opcode.name == "APPEND" else since_mark()
                if not isinstance(stack[-1], Instance):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = last(2) if opcode.name == "SETITEM" else since_mark()
                _filled(stack[-1].items if isinstance(stack[-1], Instance) else stack[-1], items)
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(named(".".join(last(2) if argument is None else argument.split(" "))))
            case "INST":
                items = since_mark()
                stack.append(made(named(argument.replace(" ", ".")), items))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(made(*last(3 if opcode.name == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Instance):  # a dict's own attributes are only PyTorch's version numbers
                    stack[-1].state = state
            case "BINPERSID" if persistent:
                stack.append(persistent(stack.pop()))
            case other:
                raise ValueError(f"weights are not stored with the opcode {other}")
    (result,) = stack
    return result


def _filled(target: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    """Other keys than texts and whole numbers are dropped, since hashing one could take any time."""
    pairs = zip(items[::2], items[1::2], strict=True)
    target.update((key, value) for key, value in pairs if isinstance(key, str | bytes | int))
    return target
