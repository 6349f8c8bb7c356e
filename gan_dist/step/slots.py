"""An optimizer's variables, named after the weights that they serve."""

import keras

from gan_dist.nn.naming import owners_of_slots
from gan_dist.protocol.variables import Variables


def build_slots(optimizer: keras.optimizers.Optimizer, trained: Variables) -> Variables:
    """Build the optimizer. A slot is named NETWORK/LAYER/WEIGHT/SLOT, and anything else by its name or place."""
    names, weights = list(trained), list(trained.values())
    optimizer.build(weights)
    slots: Variables = {}
    for index, (owner, role) in enumerate(owners_of_slots(optimizer, weights)):
        slot = optimizer.variables[index]
        if owner is None:
            slots[slot.name if slot.name in ("iteration", "learning_rate") else str(index)] = slot
        else:  # format 1 stores a slot that was given no name as None
            slots[f"{names[owner].removeprefix('network/')}/{'None' if role == 'var' else role}"] = slot
    return slots
