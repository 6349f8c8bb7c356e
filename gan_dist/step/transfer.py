"""Initialise a run from another run's weights."""

from collections import defaultdict
from collections.abc import Sequence

from gan_dist.errors import UsageError
from gan_dist.protocol.variables import Tensors, Variables, assign, check_fit, layers_of, live_name, read
from gan_dist.run_storage.checkpoint import Checkpoint
from gan_dist.step import embeddings
from gan_dist.step.schedule import Schedule
from gan_dist.step.state import Kind, TrainState

_LISTED = 12


def transfer(state: TrainState, source: Checkpoint, classes: Sequence[str], whole: bool = False) -> str:
    """Take each layer that the source has under the same name and with the same shapes. `classes` are the run's.

    With `whole`, a network that the source has must fit entirely. Returns a description of what was taken.
    """
    model, s = state.model, state.settings
    theirs = {name: value for name, value in source.tensors.items() if name.startswith("network/")}
    if whole:
        held = {name.split("/")[1] for name in theirs}
        check_fit({k: v for k, v in state.weights.items() if k.split("/")[1] in held}, theirs, str(source.path))
    kept = {name: v for name, v in state.weights.items() if name.split("/")[1] in model.kept_networks}
    theirs |= {
        name: source.tensors[ema] for name in kept if (ema := name.replace("network", "ema", 1)) in source.tensors
    }
    check_fit(kept, theirs, str(source.path))
    if lost := [name for name in theirs if name.split("/")[1] in model.kept_networks and name not in kept]:
        raise UsageError(f"A network that is to stay as it is would lose {lost[0]}. Leave out the flags that shape it.")
    rearranged = embeddings.by_class_name(model, classes, source.record.classes, theirs)
    theirs |= rearranged.tensors
    taken = _fitting(state.weights, theirs, rearranged.unrelated)
    if not any(variable.ndim > 1 for variable in taken.values()):
        raise UsageError(
            f"No layer of {source.path} fits this model. Leave out --model and the flags that shape the networks, "
            "and they are taken from there."
        )
    if unfit := [name for name in state.held_weights if name not in taken and not name.endswith("/vector")]:
        raise UsageError(f"--freeze-d would freeze {unfit[0]}, which the source lacks. Give a smaller number.")
    assign(taken, theirs)
    assign(state.averages, read({name: state.weights[live_name(name)] for name in state.averages}))
    is_same_generator = all(live_name(name) in taken.keys() - rearranged.tensors.keys() for name in state.averages)
    is_imported = not source.record.data_fingerprint
    if is_imported and is_same_generator:  # so that step 0 generates the published model's images
        assign(_fitting(state.averages, source.tensors), source.tensors)
    if s.init_state or (is_imported and is_same_generator):
        assign(_fitting(_inherited_state(state), source.tensors), source.tensors)
    if model.stage(1.0) != model.stage(0.0) and source.record.settings["image_size"] == s.image_size:
        state.schedule = Schedule(s.steps, reached=source.record.progress)  # grown networks keep their stage
    fresh, unused = [k for k in state.weights if k not in taken], [k for k in theirs if k not in state.weights]
    return _described({"taken": list(taken), "fresh": fresh, "left unused": unused}, rearranged.remark)


def _fitting(variables: Variables, theirs: Tensors, unrelated: Sequence[str] = ()) -> Variables:
    """The variables whose shapes match the source's. A layer is taken whole or not at all."""
    layers: dict[str, Variables] = defaultdict(dict)
    for name in filter(theirs.__contains__, variables):
        layers[name.rpartition("/")[0]][name] = variables[name]
    return {
        name: variable
        for layer in layers.values()
        if all(theirs[name].shape == tuple(v.shape) and name not in unrelated for name, v in layer.items())
        for name, variable in layer.items()
    }


def _inherited_state(state: TrainState) -> Variables:
    layers = layers_of(state.model.state).values()
    wanted = {id(layer.value) for layer in layers if getattr(layer, "inherit", False)}
    return {name: variable for name, variable in state.variables(Kind.SHARED).items() if id(variable) in wanted}


def _described(fates: dict[str, list[str]], remark: str) -> str:
    everything, parts = [name for names in fates.values() for name in names], []
    for fate, names in fates.items():
        parts.append(f"{len(names)} tensors {fate}" + (f" ({_owners(names, everything)})" if names else ""))
    return "; ".join(filter(None, [*parts, remark]))


def _owners(names: list[str], everything: list[str]) -> str:
    """List where the named tensors are: by network if they cover all of it, and otherwise by layer."""
    split = {name.split("/")[1] for name in set(everything) - set(names)}
    paths = (name.split("/")[1:-1] for name in names)
    owners = list(dict.fromkeys("/".join(path[:2]) if path[0] in split else path[0] for path in paths))
    more = f" and {len(owners) - _LISTED} more" if len(owners) > _LISTED else ""
    return ", ".join(owners[:_LISTED]) + more
