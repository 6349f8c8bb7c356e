"""Name an optimizer's variables (slots) after the weights that they belong to."""

import keras

from gan_dist.nn.naming import owners_of_slots
from gan_dist.protocol.variables import Variables

_COMMON = ("iteration", "learning_rate")


def build_slots(optimizer: keras.optimizers.Optimizer, trained: Variables) -> Variables:
    """Build the optimizer. A weight's slot is named NETWORK/LAYER/WEIGHT/SLOT, and any other by its name or index.

    An optimizer that wraps others has several variables of each name in `_COMMON`. The last keeps the plain name, and
    the others become NAME~INDEX.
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
        else:  # the checkpoint format names an unnamed slot None
            slots[f"{names[owner].removeprefix('network/')}/{'None' if role == 'var' else role}"] = slot
    return slots
