"""Carry class embeddings from one run to another by the names of the classes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gan_dist import console, nn
from gan_dist.protocol.building import build_model
from gan_dist.protocol.model import Model
from gan_dist.protocol.variables import Tensors, layers_of, variables_of


class Rearranged(NamedTuple):
    tensors: Tensors
    """The embeddings, with the source's rows for the classes that it has, and freshly initialised rows for the rest."""
    unrelated: list[str]
    """If the runs share no class, the names of the tensors that have one row per class."""
    remark: str = ""


def by_class_name(model: Model, classes: Sequence[str], source_classes: Sequence[str], source: Tensors) -> Rearranged:
    """A tensor has one row per class if it grows by one when the model is built with one more class."""
    shared = [name for name in classes if name in source_classes]
    are_unnamed = not shared and any(all(map(str.isdecimal, side)) for side in (classes, source_classes))
    if list(classes) == list(source_classes) or are_unnamed:  # numbered classes match by position, if equally many
        return Rearranged({}, [])
    ours, layers = variables_of(model.networks, "network"), layers_of(model.networks, "network")
    larger = variables_of(build_model(type(model), model.settings, len(classes) + 1).networks, "network")
    tensors, unrelated = {}, []
    for name in (name for name in ours if name in source and name in larger):
        shape = tuple(ours[name].shape)
        if not (axes := [axis for axis, size in enumerate(larger[name].shape) if size != shape[axis]]):
            continue
        axis = axes[0]
        if shape[axis] != len(classes) or len(axes) > 1:
            if source[name].shape == shape:
                console.warn(f"The classes differ from the source's, and in {name} they cannot follow their names.")
        elif not shared:
            unrelated.append(name)
        elif source[name].shape == (*shape[:axis], len(source_classes), *shape[axis + 1 :]):
            layer = layers[name.rpartition("/")[0]]
            # An equalised learning rate divides by the square root of the fan-in, here the number of classes.
            is_scaled = isinstance(layer, nn.Dense) and layer.equalized and len(shape) == 2 and axis == 0
            factor = math.sqrt(len(classes) / len(source_classes)) if is_scaled else 1.0
            tensors[name] = np.array(ours[name].numpy())
            rows, theirs = np.moveaxis(tensors[name], axis, 0), np.moveaxis(source[name], axis, 0)
            rows[list(map(classes.index, shared))] = factor * theirs[list(map(source_classes.index, shared))]
    new = [name for name in classes if name not in source_classes]
    remark = f"the embeddings of {len(shared)} classes follow their names"
    if new:
        remark += f", and {len(new)} are fresh ({', '.join(new if len(new) <= 8 else [*new[:8], '...'])})"
    return Rearranged(tensors, unrelated, remark if tensors else "")
