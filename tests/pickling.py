"""Write files as PyTorch and NVIDIA's code do, without either."""

import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

SOURCE = "raise RuntimeError('The source in a pickle must not be run.')"


@dataclass(eq=False)
class Global:
    name: str

    def __call__(self, *arguments, state=None):
        return Call(self, arguments, state)


@dataclass(eq=False)
class Call:
    called: Global
    arguments: tuple
    state: Any


@dataclass(eq=False)
class Stored:
    array: np.ndarray


class Pickler(pickle._Pickler):
    def __init__(self, file, protocol):
        super().__init__(file, protocol)
        self.stored = {}

    def save(self, item, save_persistent_id=True):
        if isinstance(item, Global):
            self.write(pickle.GLOBAL + "{0}\n{2}\n".format(*item.name.rpartition(".")).encode())
        elif isinstance(item, Call):
            self.save_reduce(item.called, item.arguments, item.state)
        else:
            super().save(item, save_persistent_id)

    def persistent_id(self, item):
        if isinstance(item, Stored):
            key = str(len(self.stored))
            self.stored[key] = item.array
            kind = {"bfloat16": "BFloat16", "float16": "Half", "float32": "Float", "int64": "Long"}[
                item.array.dtype.name
            ]
            return "storage", Global(f"torch.{kind}Storage"), key, "cpu", item.array.size, None


def dumps(item, protocol=4):
    Pickler(file := io.BytesIO(), protocol).dump(item)
    return file.getvalue()


def torch_save(item):
    """In the layout from before torch.save wrote zips."""
    pickler = Pickler(file := io.BytesIO(), 2)
    pickler.dump(item)
    parts = [*(dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {})), file.getvalue()]
    data = (x.size.to_bytes(8, "little") + x.tobytes() for x in pickler.stored.values())
    return b"".join([*parts, dumps(list(pickler.stored), 2), *data])


def tensor(array, storage, rebuild="_rebuild_tensor_v2"):
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    more = (False, OrderedDict()) if rebuild.endswith("v2") else ()
    return Global(f"torch._utils.{rebuild}")(storage, 0, array.shape, strides, *more)


def write_state_dict(path, arrays, **options):
    path.write_bytes(torch_save(OrderedDict((name, tensor(x, Stored(x), **options)) for name, x in arrays.items())))
    return path


def module(state, attributes, path=""):
    """One of NVIDIA's, with these tensors. `attributes` are those of the modules at some paths, such as `mapping.`."""
    own = {name: x for name, x in state.items() if "." not in name}
    children = {}
    for name in state.keys() - own.keys():
        children.setdefault(name.partition(".")[0], {})[name.partition(".")[2]] = state[name]
    load = Global("torch.storage._load_from_bytes")
    inside = {
        "_parameters": OrderedDict(),
        "_buffers": OrderedDict((name, tensor(x, load(torch_save(Stored(x))))) for name, x in own.items()),
        "_non_persistent_buffers_set": set(),
        "_modules": OrderedDict(
            (name, module(children[name], attributes, f"{path}{name}.")) for name in sorted(children)
        ),
    }
    about = dict(
        type="class", version=6, module_src=SOURCE, class_name="Module", state=inside | attributes.get(path, {})
    )
    return Global("torch_utils.persistence._reconstruct_persistent_obj")(about)


def write_snapshot(path, attributes=None, protocol=3, **states):
    """Protocol 3 is that of Python 3.7, in which NVIDIA's files were made."""
    with path.open("wb") as file:
        Pickler(file, protocol).dump({name: module(state, attributes or {}) for name, state in states.items()})
    return path


def tf_network(variables, options, version=4, **components):
    state = dict(version=version, static_kwargs=options, variables=list(variables.items()), components=components)
    return Global("dnnlib.tflib.network.Network")(state=state | dict(name="G", build_module_src=SOURCE))
