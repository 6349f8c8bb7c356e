"""The frozen features that the discriminator of a projected GAN (Sauer, Chitta, Müller and Geiger, 2021) sees."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist import hashing
from gan_dist.nn import context, ops, resnet
from gan_dist.nn.base import Layer
from gan_dist.nn.cpu.convolution import frozen_conv

_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class ProjectedFeatures(Layer):
    """A projected GAN's frozen features: maps images in [-1, 1] to feature maps at 1/4 of their size, 1/8 and so on.

    The images' sides must be multiples of 2^(stages + 1). Each feature map is a stage of a pretrained ResNet, randomly
    projected to `width` channels, plus the next coarser map. The projection is the same in every run, so a
    discriminator's weights fit any run with this backbone.
    """

    def __init__(self, backbone: str, stages: int = 3, width: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stem, blocks = resnet.read(resnet.locate(backbone), stages)
        self._stem = self._convolution(stem)
        self._stages = [[self._block(block) for block in stage] for stage in blocks]
        inputs = [len(stage[-1].path[-1].bias) for stage in blocks]
        self._mixers = [self._convolution(_mixing(index, count, width)) for index, count in enumerate(inputs)]
        self.built = True

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        if images.shape[-1] == 4:  # composite alpha over grey
            images = images[..., :3] * (images[..., 3:] + 1) / 2
        gain, shift = (tf.cast(value, images.dtype) for value in (0.5 / _DEVIATION, (0.5 - _MEAN) / _DEVIATION))
        x = tf.nn.relu(self._stem(images * gain + shift))  # broadcasting turns one channel into three
        x, maps = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 0], [1, 0], [0, 0]]), 3, 2, "VALID"), []
        for stage, mixer in zip(self._stages, self._mixers, strict=True):
            for block in stage:
                x = block(x)
            maps.append(mixer(x))
        for index in reversed(range(len(maps) - 1)):
            maps[index] += tf.nn.depth_to_space(tf.concat([maps[index + 1]] * 4, axis=-1), 2)
        return maps

    def _block(self, block: resnet.Block) -> Callable[[tf.Tensor], tf.Tensor]:
        *first, last = map(self._convolution, block.path)
        shortcut = self._convolution(block.shortcut) if block.shortcut else tf.identity

        def apply(x: tf.Tensor) -> tf.Tensor:
            y = x
            for convolution in first:
                y = tf.nn.relu(convolution(y))
            return tf.nn.relu(last(y) + shortcut(x))

        return apply

    def _convolution(self, folded: resnet.Folded) -> Callable[[tf.Tensor], tf.Tensor]:
        number, margin = len(self.weights), len(folded.kernel) // 2
        variables = [
            self._weight(f"{role}{number}", value.shape, keras.initializers.Constant(value), trainable=False)
            for role, value in (("kernel", folded.kernel), ("bias", folded.bias))
        ]

        def apply(x: tf.Tensor) -> tf.Tensor:
            state = context.current()
            if state and state.cpu_forms and folded.stride == 1:
                bias = tf.constant(folded.bias.astype(x.dtype.as_numpy_dtype))
                return tf.nn.bias_add(frozen_conv(x, folded.kernel), bias)
            if state and state.cpu_forms:
                kernel, bias = (tf.constant(value.astype(x.dtype.as_numpy_dtype)) for value in folded[:2])
            else:
                kernel, bias = (tf.cast(variable.value, x.dtype) for variable in variables)
            if folded.stride == 1 or not margin:
                return tf.nn.bias_add(ops.conv(x, kernel, folded.stride, "SAME"), bias)
            x = tf.pad(x, [[0, 0], [margin, margin - 1], [margin, margin - 1], [0, 0]])
            return tf.nn.bias_add(ops.conv(x, kernel, folded.stride, "VALID"), bias)

        return apply


def _mixing(stage: int, inputs: int, outputs: int) -> resnet.Folded:
    unit = hashing.uniform(hashing.key(hashing.Purpose.PROJECTION, stage), inputs * outputs)
    kernel = (2 * unit - 1).reshape(1, 1, inputs, outputs) / math.sqrt(inputs)
    return resnet.Folded(kernel.astype(np.float32), np.zeros(outputs, np.float32), 1)
