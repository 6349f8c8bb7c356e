"""An optimizer's variables, named after the weights that they serve."""

import keras

from gan_dist.nn.naming import owners_of_slots
from gan_dist.protocol.variables import Variables

_COMMON = ("iteration", "learning_rate")


def build_slots(optimizer: keras.optimizers.Optimizer, trained: Variables) -> Variables:
    """Build the optimizer. A slot is named NETWORK/LAYER/WEIGHT/SLOT, and anything else by its name or place.

    An optimizer that wraps others has several of `_COMMON`. The last has the plain name, and the others NAME~PLACE.
    """
    names, weights = list(trained), list(trained.values())
    optimizer.build(weights)
    slots: Variables = {}
    last = {slot.name: index for index, slot in enumerate(optimizer.variables)}
    for index, (owner, role) in enumerate(owners_of_slots(optimizer, weights)):
        slot = optimizer.variables[index]
        if owner is None and slot.name in _COMMON:
            slots[slot.name if index == last[slot.name] else f"{slot.name}~{index}"] = slot
        elif owner is None:
            slots[str(index)] = slot
        else:  # format 1 stores a slot that was given no name as None
            slots[f"{names[owner].removeprefix('network/')}/{'None' if role == 'var' else role}"] = slot
    return slots
