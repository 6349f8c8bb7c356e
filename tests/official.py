"""The official files among the fixtures, and StyleGAN2 computed straight from a state dict of that code."""

import math
import re

import numpy as np
import tensorflow as tf
from helpers import ROOT
from pickling import dumps, tf_network

from gan_dist.pickles import arrays, files

OFFICIAL, TRANSLATORS = ROOT / "tests/fixtures/official", ROOT / "tests/fixtures/translators"
TAPS = np.array([1, 3, 3, 1], np.float32) / 8


def state_of(node):
    inside = node.arguments[0]["state"]
    own = {name: arrays.array_of(x) for name, x in (inside["_parameters"] | inside["_buffers"]).items() if x}
    return own | {
        f"{name}.{key}": x for name, child in inside["_modules"].items() for key, x in state_of(child).items()
    }


def states(name):
    snapshot = files.load(OFFICIAL / f"{name}.pkl")
    return {network: state_of(snapshot[network]) for network in ("G", "D", "G_ema")}


def filtered(x, before, after):
    x = tf.pad(x, [[0, 0], [before, after], [before, after], [0, 0]])
    height, width = x.shape[1] - 3, x.shape[2] - 3
    return sum(TAPS[i] * TAPS[j] * x[:, i : i + height, j : j + width] for i in range(4) for j in range(4))


def _kernel(state, name):
    weight = state[f"{name}.weight"]
    return weight.T.swapaxes(0, 1) / math.sqrt(weight[0].size)


def _dense(state, name, x, rate=1):
    weight = state[f"{name}.weight"]
    return rate * (np.asarray(x) @ weight.T / math.sqrt(weight.shape[1]) + state[f"{name}.bias"])


def _activated(x, clamp=np.inf):
    return np.clip(np.maximum(x, 0.2 * x) * math.sqrt(2), -clamp, clamp)


def _mapped(state, parts, labels):
    if "mapping.embed.weight" in state:
        parts = [*parts, _dense(state, "mapping.embed", np.eye(10, dtype=np.float32)[labels])]
    x = np.concatenate([part / np.sqrt(np.mean(part**2, axis=1, keepdims=True)) for part in parts], axis=1)
    for name in sorted(name[:-5] for name in state if re.fullmatch(r"mapping.fc\d.bias", name)):
        x = _activated(_dense(state, name, x, 0.01))
    return x


def drawn(state, z, label, clamp=np.inf, truncation=1):
    """One image, from 0 to 255."""
    w = state["mapping.w_avg"] + truncation * (_mapped(state, [np.float32([z])], [label]) - state["mapping.w_avg"])
    x, image = state["synthesis.b4.const"].transpose(1, 2, 0)[None], None
    for block in (f"synthesis.b{2**level}" for level in range(2, 11) if f"synthesis.b{2**level}.torgb.bias" in state):
        for name in (f"{block}.conv{index}" for index in range(image is None, 2)):
            kernel = _kernel(state, name) * _dense(state, f"{name}.affine", w).T
            kernel /= np.sqrt((kernel**2).sum(axis=(0, 1, 2)))
            if name.endswith("0"):
                shape = [1, 2 * x.shape[1] + 1, 2 * x.shape[2] + 1, kernel.shape[-1]]
                x = 4 * filtered(tf.nn.conv2d_transpose(x, kernel.swapaxes(2, 3), shape, 2, "VALID"), 1, 1)
            else:
                x = tf.nn.conv2d(x, kernel, 1, "SAME")
            noise = state[f"{name}.noise_const"][..., None] * state[f"{name}.noise_strength"]
            x = _activated(x.numpy() + noise + state[f"{name}.bias"], clamp)
        colours = (x * _dense(state, f"{block}.torgb.affine", w)) @ _kernel(state, f"{block}.torgb")[0, 0]
        colours = np.clip(colours + state[f"{block}.torgb.bias"], -clamp, clamp)
        if image is not None:
            colours += (
                4 * filtered(tf.nn.depth_to_space(np.concatenate([image, *[0 * image] * 3], -1), 2), 2, 1).numpy()
            )
        image = colours
    return np.clip(image[0] * 127.5 + 127.5, 0, 255)


def judged(state, x, clamp=np.inf):
    """The logits of an unconditional, residual D of 32 pixels."""

    def conv(name, x, stride=1, padding="SAME"):
        return tf.nn.conv2d(x, _kernel(state, name), stride, padding).numpy() + state.get(f"{name}.bias", 0)

    x = _activated(conv("b32.fromrgb", x), clamp)
    for block in ("b32", "b16", "b8"):
        y = filtered(_activated(conv(f"{block}.conv0", x), clamp), 2, 2)
        y = _activated(conv(f"{block}.conv1", y, 2, "VALID"), clamp)
        x = (y + conv(f"{block}.skip", filtered(x, 1, 1), 2, "VALID")) / math.sqrt(2)
    x = np.concatenate([x, np.full_like(x[..., :1], np.sqrt(x.var(axis=0) + 1e-8).mean())], axis=-1)
    x = _activated(conv("b4.conv", x), clamp).transpose(0, 3, 1, 2).reshape(len(x), -1)
    return _dense(state, "b4.out", _activated(_dense(state, "b4.fc", x)))


def tf_variables(state):
    """A state dict under the names, and in the layout, of the TensorFlow code."""
    is_g, variables = "mapping.w_avg" in state, {}
    layers = dict(torgb="ToRGB", fromrgb="FromRGB", skip="Skip", conv="Conv", fc="Dense0")
    layers |= dict(conv0="Conv0_up", conv1="Conv1") if is_g else dict(conv0="Conv0", conv1="Conv1_down")
    for name, x in state.items():
        *path, role = name.replace("affine.", "mod_").removeprefix("synthesis.").split(".")
        size = int(path[0][1:]) if path[0] != "mapping" else 0
        if role == "w_avg":
            variables["dlatent_avg"] = x
        elif role == "const":
            variables["synthesis/4x4/Const/const"] = x[None]
        elif role == "noise_const":
            variables[f"synthesis/noise{2 * int(math.log2(size)) - 5 + int(path[1][-1])}"] = x[None, None]
        elif role != "resample_filter":
            if not size:
                layer = path[1].replace("embed", "LabelEmbed").replace("fc", "Dense" if is_g else "Mapping")
            elif path[1] == "out":
                layer = "Output"
            else:
                layer = f"{size}x{size}/{'Conv' if path == ['b4', 'conv1'] else layers[path[1]]}"
            x = x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T
            x = x[::-1, ::-1] if x.ndim == 4 and layer.endswith("_up") else x - 1 if role == "mod_bias" else x
            x = x / 10 if layer.startswith("Mapping") else x  # its rate is 0.1
            variables[("" if not is_g else "synthesis/" if size else "mapping/") + f"{layer}/{role}"] = x.copy()[()]
    return variables


def tf_generator(variables, **options):
    def part(prefix):
        return tf_network(
            {name.removeprefix(prefix): x for name, x in variables.items() if name.startswith(prefix)}, {}
        )

    own = {name: x for name, x in variables.items() if "/" not in name} | {"lod": np.float32(0)}
    return tf_network(own, options, mapping=part("mapping/"), synthesis=part("synthesis/"))


def write_tf_pickle(path, name, protocol=4):
    g, d, average = map(tf_variables, states(name).values())
    path.write_bytes(dumps((tf_generator(g), tf_network(d, {}), tf_generator(average)), protocol))
    return path
