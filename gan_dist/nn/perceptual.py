"""Distances between images in a VGG's features. They take two batches in [-1, 1], and give float32 [samples]."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import safetensors.numpy
import tensorflow as tf

from gan_dist.errors import UsageError
from gan_dist.nn.base import Layer
from gan_dist.nn.pretrained import VGGFeatures, vgg_blocks
from gan_dist.settings.training import VGG16

_BLOCKS_OF_VGG16 = [2, 7, 14, 21, 28]


class PerceptualLoss(Layer):
    """ESRGAN's perceptual loss: the mean absolute difference before the last ReLU of each block of a VGG16 or VGG19.

    `weights` has one for each of the five blocks. `source` is a name on Hugging Face, or torchvision's own file.
    """

    def __init__(self, source: str = VGG16, weights: Sequence[float] = (0.1, 0.1, 1, 1, 1), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        taps = [tap for tap, weight in zip(vgg_blocks(source), weights, strict=False) if weight]
        self._factors, self._features = [weight for weight in weights if weight], VGGFeatures(source, taps, **kwargs)
        self.built = True

    def call(self, images: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._factors, self._features(images), self._features(targets), strict=True)
        return tf.add_n([factor * tf.reduce_mean(tf.cast(abs(a - b), tf.float32), [1, 2, 3]) for factor, a, b in pairs])


class LPIPS(Layer):
    """LPIPS (Zhang, Isola, Efros, Shechtman and Wang, 2018) on VGG16, with the authors' channel weights of version 0.1.

    Both sides of the images must be at least 16.
    """

    def __init__(self, source: str = VGG16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if vgg_blocks(source) != _BLOCKS_OF_VGG16:
            raise UsageError(f"LPIPS needs a VGG16, and {source} is another VGG.")
        self._features = VGGFeatures(source, **kwargs)
        stored = safetensors.numpy.load(resources.files("gan_dist.nn").joinpath("lpips/vgg.safetensors").read_bytes())
        self._channel_weights = [stored[f"lin{block}"] for block in range(5)]
        self.built = True

    def call(self, images: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.add_n([tf.reduce_mean(distances, [1, 2]) for distances in self.maps(images, targets)])

    def maps(self, images: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
        """The distance at each place, for the five blocks: [samples, height, width], each half the one before."""

        def unit(x: tf.Tensor) -> tf.Tensor:
            return tf.math.l2_normalize(tf.cast(x, tf.float32), -1, 1e-20)

        blocks = zip(self._channel_weights, self._features(images), self._features(targets), strict=True)
        return [tf.tensordot(tf.square(unit(a) - unit(b)), weights, 1) for weights, a, b in blocks]
