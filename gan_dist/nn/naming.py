"""Names for variables that are the same in every process, whatever numbers Keras has given to earlier layers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from gan_dist.errors import UsageError


def sublayers(root: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """The layer and all its sublayers, each with its path."""
    yield prefix, root
    children = list(root._flatten_layers(include_self=False, recursive=False))
    stems = [type(child).__name__ for child in children]
    for name, child in zip(_stable(children, stems, prefix), children, strict=True):
        yield from sublayers(child, f"{prefix}/{name}")


def named_variables(root: keras.Layer, prefix: str) -> dict[str, keras.Variable]:
    found: dict[int, tuple[str, keras.Variable]] = {}
    for path, layer in sublayers(root, prefix):
        own = [*layer._trainable_variables, *layer._non_trainable_variables]
        for name, variable in zip(_stable(own, ["variable"] * len(own), path), own, strict=True):
            found.setdefault(id(variable), (f"{path}/{name}", variable))
    return dict(found.values())


def owners_of_slots(optimizer: keras.optimizers.Optimizer, weights: Sequence[Any]) -> list[tuple[int | None, str]]:
    """For each variable of a built optimizer: the index in `weights` of the weight it belongs to, if any, and its role.

    Keras names a slot variable PATH_ROLE, after its weight's path. Weights that share a path are matched in order.
    """
    places: dict[str, list[int]] = {}
    for place, weight in enumerate(weights):
        path = weight.path if hasattr(weight, "path") else weight.name.replace(":", "_")
        places.setdefault(path.replace("/", "_") + "_", []).append(place)
    found: list[tuple[int | None, str]] = []
    for slot in optimizer.variables:
        stem = max((stem for stem in places if slot.name.startswith(stem)), key=len, default="")
        role = slot.name.removeprefix(stem)
        fitting = (place for place in places.get(stem, ()) if tuple(weights[place].shape) == tuple(slot.shape))
        found.append((next((place for place in fitting if (place, role) not in found), None), role))
    return found


def _stable(items: Sequence[Any], stems: Sequence[str], where: str) -> list[str]:
    """The items' names, with each automatic one, such as dense_7, renumbered by its place among its siblings."""
    seen: Counter[str] = Counter()
    names = []
    for item, stem in zip(items, stems, strict=True):
        name = re.sub(r"_\d+$", "", item.name)
        automatic = name.replace("_", "") == stem.lower().replace("_", "")
        names.append(item.name if not automatic else f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += automatic
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"Two parts of {where} are named {repeated[0]}. Give each layer a name of its own.")
    return names
