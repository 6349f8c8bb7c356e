"""The tensors of a foreign checkpoint under dotted names, whatever its container, its nesting and its prefixes."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gan_dist.pickles import arrays, files
from gan_dist.pickles.reader import Instance

_WRAPPERS = ("module", "_orig_mod")
"""What DataParallel and torch.compile put into the names."""
_LONGEST_NAME = 256


@dataclass
class Unwrapped:
    content: Any = None
    """As the pickle has it."""
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    """Views of the file's bytes, in its own number types. A tensor that was saved alone has an empty name."""
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)
    """If whole networks were saved: the attributes of each module, by the prefix of its tensors' names."""
    foreign: list[str] = field(default_factory=list)
    """The classes and functions that the file names beyond those of tensors. None was imported."""

    def prefixes(self, anchor: str) -> list[str]:
        """Where the file has a network with a tensor whose name fits this regular expression."""
        matches = (re.fullmatch(rf"((?:.*\.)?){anchor}", name) for name in self.tensors)
        return list(dict.fromkeys(match[1] for match in matches if match))

    def under(self, prefix: str, *heads: str) -> "Unwrapped":
        """The part at `prefix`. With `heads`, only the tensors whose names go on with one of those."""
        starts = tuple(prefix + head for head in heads or [""])
        tensors = {name[len(prefix) :]: x for name, x in self.tensors.items() if name.startswith(starts)}
        modules = {name[len(prefix) :]: own for name, own in self.modules.items() if name.startswith(starts)}
        return Unwrapped(None, tensors, modules)


def unwrap(path: Path) -> Unwrapped:
    """Raises any kind of exception for a file that is damaged."""
    found = Unwrapped()
    is_pickle = files.container_of(path) != files.SAFETENSORS
    found.content = files.load(path, found.foreign) if is_pickle else safetensors.numpy.load_file(path)
    _collect(found.content, "", found, set())
    return found


def _collect(node: Any, prefix: str, found: Unwrapped, seen: set[int]) -> None:
    if isinstance(node, np.ndarray) or arrays.is_array(node):
        with contextlib.suppress(arrays.NoNumbers):
            found.tensors[prefix[:-1]] = node if isinstance(node, np.ndarray) else arrays.array_of(node)
    elif isinstance(node, Instance | dict | list | tuple) and id(node) not in seen and len(prefix) < _LONGEST_NAME:
        seen.add(id(node))
        if isinstance(node, Instance):
            state = node.arguments[0]["state"] if node.name == files.PERSISTENT_OBJECT else node.items or node.state
            node = state if isinstance(state, dict) else {}
            if "_modules" in node:
                found.modules[prefix] = node
                node = {**node["_parameters"], **node["_buffers"], **node["_modules"]}
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            parts = (f"{part}." for part in str(key).split(".") if part not in _WRAPPERS)
            _collect(child, prefix + "".join(parts), found, seen)
