"""Convert CycleGAN weights to and from the .h5 files of TensorLayer's CycleGAN.

TensorLayer's names come from process-wide counters, so arrays are matched by order. Kernels are laid out as ours are.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from gan_dist import nn, ownership
from gan_dist.errors import Failure, UsageError
from gan_dist.files import check_writable, replacing
from gan_dist.inference.trained import Trained
from gan_dist.nn.kernels import KernelLayer
from gan_dist.protocol import registry
from gan_dist.protocol.building import build_model
from gan_dist.protocol.sizes import check_size
from gan_dist.protocol.variables import assign, averaged_networks, read, variables_of
from gan_dist.run_storage.checkpoint import Record
from gan_dist.run_storage.folder import RunFolder
from gan_dist.settings.layers import Layers, merge, storable

FILES = {"a2b": "Gab.h5", "b2a": "Gba.h5", "critic_a": "Da.h5", "critic_b": "Db.h5"}
Arrays = list[tuple[str, np.ndarray]]


def import_weights(source: Path, out: Path, image_size: int) -> list[str]:
    """Write a run at step 0. Returns the files that were read."""
    found = {
        name: _read(source / file) for name, file in FILES.items() if name in ("a2b", "b2a") or (source / file).exists()
    }
    folder = RunFolder(out)
    folder.claim(lock=False)
    if folder.inspect():
        raise UsageError(f"{out} already holds a run. Use a new --out.")
    model_class = registry.find("cyclegan")
    check_size(model_class, image_size)
    first = found["a2b"][0][1].shape
    sizes = {"width": first[3], "channels": first[2]} if len(first) == 4 and first[2] in (1, 3) else {}
    given = {"model": "cyclegan", "preset": "tensorlayer", "image_size": image_size, **sizes}
    settings = model_class.complete(merge(model_class.Settings, model_class.presets, Layers(flags=given)), 0)
    model = build_model(model_class, settings, 0)
    for name, arrays in found.items():
        _assign(model.networks[name], arrays, source / FILES[name])
    tensors = read(variables_of({name: model.networks[name] for name in found}, "network"))
    tensors |= read(variables_of(averaged_networks(model), "ema"))
    folder.lock()
    try:
        folder.write_config(storable(settings))
        folder.save(Record(0, storable(settings)), tensors)
    finally:
        folder.unlock()
    return [FILES[name] for name in found]


def export_weights(run: Trained, out: Path) -> list[str]:
    """Write the EMA generators and, if the run has them, the discriminators. Returns the files that were written."""
    if getattr(run.settings, "design", None) != "tensorlayer":
        raise UsageError(
            "TensorLayer's files hold only its own CycleGAN. Train with --model cyclegan --preset tensorlayer."
        )
    check_writable(out, str(out))
    ownership.claim([out / file for file in FILES.values()], "export", _is_exported)
    written = []
    for name, file in FILES.items():
        network, tensors = run.model.networks[name], run.checkpoint.tensors
        if name not in run.model.averaged:
            variables = variables_of({name: network}, "network")
            if not variables.keys() <= tensors.keys():
                continue
            assign(variables, tensors)
        with replacing(out / file) as scratch:
            _write(network, scratch)
            pairs = zip(_read(scratch), _slots(network), strict=True)
            if not all(np.array_equal(array.ravel(), slot[2].numpy().ravel()) for (_, array), slot in pairs):
                raise Failure(f"{out / file} does not read back as it was written.")
        written.append(file)
    return written


def _is_exported(path: Path) -> bool:
    """Whether we exported this file. In TensorLayer's own files, these layers' names end in counters."""
    with h5py.File(path, "r") as file:
        return "input" in file and ("first" in file or "down0" in file)


def _slots(network: keras.Model) -> Iterator[tuple[keras.Layer, str, Any, tuple[int, ...]]]:
    """For each variable, in TensorLayer's order: its layer, TensorLayer's name, the variable, TensorLayer's shape."""
    for layer in network.layers:
        if isinstance(layer, KernelLayer):
            yield layer, "filters", layer.kernel, tuple(layer.kernel.shape)
            yield layer, "biases", layer.bias, (layer.units,)
        elif isinstance(layer, nn.InstanceNorm):
            yield layer, "beta", layer.beta, (1, 1, 1, *layer.beta.shape)
            yield layer, "gamma", layer.gamma, (1, 1, 1, *layer.gamma.shape)


def _read(path: Path) -> Arrays:
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Give the folder that holds TensorLayer's Gab.h5 and Gba.h5.")

    def names(node: Any, attribute: str) -> list[str]:
        return [name.decode() if isinstance(name, bytes) else name for name in node.attrs[attribute]]

    try:
        with h5py.File(path, "r") as file:
            groups = [file[name] for name in names(file, "layer_names")]
            arrays = [
                (name, np.asarray(group[name], np.float32)) for group in groups for name in names(group, "weight_names")
            ]
    except (OSError, KeyError) as error:
        raise UsageError(f"{path} is not a whole TensorLayer weights file ({error}).") from None
    if not arrays or not all(np.isfinite(array).all() for _, array in arrays):
        raise UsageError(f"{path} holds no weights, or some that are not finite.")
    return arrays


def _assign(network: keras.Model, arrays: Arrays, path: Path) -> None:
    slots = list(_slots(network))
    problem = f"{path} is of another architecture:"
    for (layer, role, variable, shape), (name, array) in zip(slots, arrays, strict=False):
        if array.shape != shape:
            raise UsageError(
                f"{problem} its {name} has shape {array.shape}, where the {role} of {layer.name} need {shape}."
            )
        variable.assign(array.reshape(variable.shape))
    if len(arrays) < len(slots):
        raise UsageError(f"{problem} it ends before the layer {slots[len(arrays)][0].name}.")
    if len(arrays) > len(slots):
        raise UsageError(f"{problem} it goes on after the last layer, with {arrays[len(slots)][0]}.")


def _write(network: keras.Model, path: Path) -> None:
    """TensorLayer's in-order loader counts layers without weights too: the input, and each residual sum."""
    groups: dict[str, dict[str, np.ndarray]] = {"input": {}}
    for layer, role, variable, shape in _slots(network):
        groups.setdefault(layer.name, {})[f"{layer.name}/{role}:0"] = variable.numpy().reshape(shape)
        if role == "gamma" and layer.name.startswith("block") and layer.name.endswith("b_norm"):
            groups[layer.name.replace("b_norm", "_sum")] = {}
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = np.array(list(groups), "S")
        for name, arrays in groups.items():
            group = file.create_group(name)
            group.attrs["weight_names"] = np.array(list(arrays), "S")
            group.update(arrays)
