"""Frozen pretrained networks, for perceptual losses and for discriminators. They take images in [-1, 1]."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.errors import UsageError
from gan_dist.hub import BACKBONE, locate, read_weights
from gan_dist.nn import context, ops, resnet
from gan_dist.nn.base import Layer
from gan_dist.nn.cpu.convolution import FrozenConv
from gan_dist.settings.training import VGG16

_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class _Frozen(Layer):
    def _normalised(self, images: tf.Tensor) -> tf.Tensor:
        if images.shape[-1] == 4:  # composite alpha over grey
            images = images[..., :3] * (images[..., 3:] + 1) / 2
        gain, shift = (tf.cast(value, images.dtype) for value in (0.5 / _DEVIATION, (0.5 - _MEAN) / _DEVIATION))
        return images * gain + shift  # broadcasting turns one channel into three

    def _convolution(self, folded: resnet.Folded) -> Callable[[tf.Tensor], tf.Tensor]:
        number, margin = len(self.weights), len(folded.kernel) // 2
        variables = [
            self._weight(f"{role}{number}", value.shape, keras.initializers.Constant(value), trainable=False)
            for role, value in (("kernel", folded.kernel), ("bias", folded.bias))
        ]

        on_cpu = FrozenConv(folded.kernel)

        def apply(x: tf.Tensor) -> tf.Tensor:
            state = context.current()
            if state and state.cpu_forms and folded.stride == 1:
                bias = tf.constant(folded.bias.astype(x.dtype.as_numpy_dtype))
                return tf.nn.bias_add(on_cpu(x), bias)
            if state and state.cpu_forms:
                kernel, bias = (tf.constant(value.astype(x.dtype.as_numpy_dtype)) for value in folded[:2])
            else:
                kernel, bias = (tf.cast(variable.value, x.dtype) for variable in variables)
            if folded.stride == 1 or not margin:
                return tf.nn.bias_add(ops.conv(x, kernel, folded.stride, "SAME"), bias)
            x = tf.pad(x, [[0, 0], [margin, margin - 1], [margin, margin - 1], [0, 0]])
            return tf.nn.bias_add(ops.conv(x, kernel, folded.stride, "VALID"), bias)

        return apply


def _vgg_weights(source: str) -> dict[str, np.ndarray]:
    stored = read_weights(locate(source), "features.")
    if "features.0.weight" not in stored or "features.1.weight" in stored:
        raise UsageError(f"{source} is not a VGG without batch norm, with timm's or torchvision's names.")
    return stored


def vgg_blocks(source: str) -> list[int]:
    """The number of the last convolution before each pooling."""
    convolutions = {int(name.split(".")[1]) for name in _vgg_weights(source)}
    return sorted(index for index in convolutions if index + 2 not in convolutions)


class VGGFeatures(_Frozen):
    """The outputs of a VGG's `layers`, as torchvision numbers them. By default, those that LPIPS compares."""

    def __init__(self, source: str = VGG16, layers: Sequence[int] = (3, 8, 15, 22, 29), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stored, self._taps, self._steps = _vgg_weights(source), tuple(layers), []
        last = 2 + max(int(name.split(".")[1]) for name in stored if name.startswith("features."))
        if not all(0 <= index <= last for index in layers):
            raise UsageError(f"The layers of {source} are 0 to {last}, not {', '.join(map(str, layers))}.")
        for index in range(max(layers) + 1):
            if (kernel := stored.get(f"features.{index}.weight")) is not None:
                folded = resnet.Folded(kernel.transpose(2, 3, 1, 0), stored[f"features.{index}.bias"], 1)
                self._steps.append(self._convolution(folded))
            elif f"features.{index - 1}.weight" in stored:
                self._steps.append(tf.nn.relu)
            else:
                self._steps.append(lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"))
        self.built = True

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        outputs = [self._normalised(images)]
        for step in self._steps:
            outputs.append(step(outputs[-1]))
        return [outputs[1 + index] for index in self._taps]


class ResNetFeatures(_Frozen):
    """The outputs of a ResNet's first `stages`: at 1/4 of the images' size, 1/8 and so on.

    The images' sides must be multiples of 2^(stages + 1).
    """

    def __init__(self, backbone: str = BACKBONE, stages: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stem, blocks = resnet.read(backbone, stages)
        self._stem = self._convolution(stem)
        self._stages = [[self._block(block) for block in stage] for stage in blocks]
        self._widths = [len(stage[-1].path[-1].bias) for stage in blocks]
        self.built = True

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        return list(self._maps(images))

    def _maps(self, images: tf.Tensor) -> Iterator[tf.Tensor]:
        x = tf.nn.relu(self._stem(self._normalised(images)))
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 0], [1, 0], [0, 0]]), 3, 2, "VALID")
        for stage in self._stages:
            for block in stage:
                x = block(x)
            yield x

    def _block(self, block: resnet.Block) -> Callable[[tf.Tensor], tf.Tensor]:
        *first, last = map(self._convolution, block.path)
        shortcut = self._convolution(block.shortcut) if block.shortcut else tf.identity

        def apply(x: tf.Tensor) -> tf.Tensor:
            y = x
            for convolution in first:
                y = tf.nn.relu(convolution(y))
            return tf.nn.relu(last(y) + shortcut(x))

        return apply


class ProjectedFeatures(ResNetFeatures):
    """The features that the discriminator of a projected GAN (Sauer, Chitta, Müller and Geiger, 2021) sees.

    Each is a stage of the ResNet, randomly projected to `width` channels, plus the next coarser map. The projection is
    the same in every run, so a discriminator's weights fit any run with this backbone.
    """

    def __init__(self, backbone: str, stages: int = 3, width: int = 64, **kwargs: Any) -> None:
        super().__init__(backbone, stages, **kwargs)
        self._mixers = [self._convolution(_mixing(index, count, width)) for index, count in enumerate(self._widths)]

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        maps = [mixer(x) for mixer, x in zip(self._mixers, self._maps(images), strict=True)]
        for index in reversed(range(len(maps) - 1)):
            maps[index] += tf.nn.depth_to_space(tf.concat([maps[index + 1]] * 4, axis=-1), 2)
        return maps


def _mixing(stage: int, inputs: int, outputs: int) -> resnet.Folded:
    unit = hashing.uniform(hashing.key(hashing.Purpose.PROJECTION, stage), inputs * outputs)
    kernel = (2 * unit - 1).reshape(1, 1, inputs, outputs) / math.sqrt(inputs)
    return resnet.Folded(kernel.astype(np.float32), np.zeros(outputs, np.float32), 1)
