"""Layers, losses and randomness that give the same result however a batch is split over workers."""

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

from gan_dist.nn.augment import random_crop, random_flip  # noqa: E402
from gan_dist.nn.kernels import Conv, ConvTranspose, Dense, UpConv  # noqa: E402
from gan_dist.nn.layers import Constant, Dropout, Gain, Noise, Upsample, modulate, one_hot  # noqa: E402
from gan_dist.nn.losses import gradient_squared  # noqa: E402
from gan_dist.nn.norms import BatchNorm, InstanceNorm, MinibatchDeviation  # noqa: E402
from gan_dist.nn.pool import GroupState, ImagePool  # noqa: E402
from gan_dist.nn.projected import ProjectedFeatures  # noqa: E402
from gan_dist.nn.random import integers, normal, uniform  # noqa: E402
from gan_dist.nn.shared import SharedState  # noqa: E402
from gan_dist.nn.styled import BlurConv, BlurUpsample, ModulatedConv  # noqa: E402

__all__ = [
    "BatchNorm",
    "BlurConv",
    "BlurUpsample",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Gain",
    "GroupState",
    "ImagePool",
    "InstanceNorm",
    "MinibatchDeviation",
    "ModulatedConv",
    "Noise",
    "ProjectedFeatures",
    "SharedState",
    "UpConv",
    "Upsample",
    "gradient_squared",
    "integers",
    "modulate",
    "normal",
    "one_hot",
    "random_crop",
    "random_flip",
    "uniform",
]
