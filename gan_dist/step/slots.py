"""An optimizer's variables, named after the weights that they serve."""

import keras

from gan_dist.protocol.variables import Variables


def build_slots(optimizer: keras.optimizers.Optimizer, trained: Variables) -> Variables:
    """Build the optimizer. A slot is named NETWORK/LAYER/WEIGHT/SLOT, and anything else by its name or place.

    Keras calls a slot PATH_SLOT after its weight's path. Where weights share a path, they come in order.
    """
    optimizer.build(list(trained.values()))
    owners: dict[str, list[str]] = {}
    for name, variable in trained.items():
        owners.setdefault(variable.path.replace("/", "_") + "_", []).append(name)
    slots: Variables = {}
    for index, slot in enumerate(optimizer.variables):
        stem = max((stem for stem in owners if slot.name.startswith(stem)), key=len, default="")
        role = slot.name.removeprefix(stem)
        role = "None" if role == "var" else role  # how format 1 stores a slot that was given no name
        options = (
            f"{owner.removeprefix('network/')}/{role}"
            for owner in owners.get(stem, ())
            if tuple(trained[owner].shape) == tuple(slot.shape)
        )
        other = slot.name if slot.name in ("iteration", "learning_rate") else str(index)
        slots[next((name for name in options if name not in slots), other)] = slot
    return slots
