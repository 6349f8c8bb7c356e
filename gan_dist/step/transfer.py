"""Start a run from another's weights."""

from collections import defaultdict
from dataclasses import dataclass

from gan_dist.errors import UsageError
from gan_dist.output.checkpoint import Checkpoint
from gan_dist.protocol.variables import Variables, assign, check_fit, live_name, read, shared_state
from gan_dist.step.schedule import Schedule
from gan_dist.step.state import TrainState

_LISTED = 12


@dataclass(frozen=True)
class Transfer:
    """The names of the tensors."""

    taken: list[str]
    fresh: list[str]
    unused: list[str]

    def __str__(self) -> str:
        everything = [*self.taken, *self.fresh, *self.unused]
        parts = ((self.taken, "taken"), (self.fresh, "fresh"), (self.unused, "left unused"))
        return "; ".join(
            f"{len(names)} tensors {fate}" + f" ({_owners(names, everything)})" * bool(names) for names, fate in parts
        )


def transfer(state: TrainState, source: Checkpoint, whole: bool = False) -> Transfer:
    """Take each layer that the source has under the same name and with the same shapes.

    With `whole`, a network that the source has must fit entirely.
    """
    theirs = {name: value for name, value in source.tensors.items() if name.startswith("network/")}
    if whole:
        held = {name.split("/")[1] for name in theirs}
        check_fit({k: v for k, v in state.weights.items() if k.split("/")[1] in held}, theirs, str(source.path))
    layers: dict[str, Variables] = defaultdict(dict)
    for name, variable in state.weights.items():
        layers[name.rpartition("/")[0]][name] = variable
    taken: Variables = {}
    for layer in layers.values():
        known = {name: variable for name, variable in layer.items() if name in theirs}
        if all(theirs[name].shape == tuple(variable.shape) for name, variable in known.items()):
            taken |= known
    if not any(variable.ndim > 1 for variable in taken.values()):
        raise UsageError(
            f"No layer of {source.path} fits this model. Leave out --model and the flags that shape the networks, "
            "and they are taken from there."
        )
    if unfit := [name for name in state.held_weights if name not in taken and not name.endswith("/vector")]:
        raise UsageError(f"--freeze-d would freeze {unfit[0]}, which the source lacks. Give a smaller number.")
    assign(taken, theirs)
    assign(state.averages, read({name: state.weights[live_name(name)] for name in state.averages}))
    model, s = state.model, state.settings
    if not source.record.data_fingerprint and all(live_name(name) in taken for name in state.averages):
        # Imported weights bring their EMA and the state that it draws with, so that step 0 draws their pictures.
        drawing = state.averages | shared_state(model)
        assign({name: drawing[name] for name in drawing.keys() & source.tensors.keys()}, source.tensors)
    if model.stage(1.0) != model.stage(0.0) and source.record.settings["image_size"] == s.image_size:
        state.schedule = Schedule(s.steps, reached=source.record.progress)  # networks that have grown stay so
    return Transfer(
        list(taken), [k for k in state.weights if k not in taken], [k for k in theirs if k not in state.weights]
    )


def _owners(names: list[str], everything: list[str]) -> str:
    """Whole networks by their name, and otherwise the layers."""
    split = {name.split("/")[1] for name in set(everything) - set(names)}
    paths = (name.split("/")[1:-1] for name in names)
    owners = list(dict.fromkeys("/".join(path[:2]) if path[0] in split else path[0] for path in paths))
    return ", ".join(owners[:_LISTED]) + f" and {len(owners) - _LISTED} more" * (len(owners) > _LISTED)
