"""Layers, losses and randomness that give the same result however a batch is split over workers."""

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

from gan_dist.nn.ada import AdaptiveAugment  # noqa: E402
from gan_dist.nn.augment import diff_augment, random_crop, random_flip  # noqa: E402
from gan_dist.nn.kernels import Conv, ConvTranspose, Dense, UpConv  # noqa: E402
from gan_dist.nn.layers import Constant, Dropout, Gain, Noise, Upsample, modulate, one_hot  # noqa: E402
from gan_dist.nn.losses import ForwardPass, Loss, Metric, gradient_squared, group_mean, summed  # noqa: E402
from gan_dist.nn.norms import BatchNorm, InstanceNorm, MinibatchDeviation  # noqa: E402
from gan_dist.nn.pool import GroupState, ImagePool  # noqa: E402
from gan_dist.nn.projected import ProjectedFeatures  # noqa: E402
from gan_dist.nn.random import integers, normal, uniform  # noqa: E402
from gan_dist.nn.shared import SharedState  # noqa: E402
from gan_dist.nn.styled import BlurConv, BlurDownsample, BlurUpsample, ModulatedConv  # noqa: E402

__all__ = [
    "AdaptiveAugment",
    "BatchNorm",
    "BlurConv",
    "BlurDownsample",
    "BlurUpsample",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "ForwardPass",
    "Gain",
    "GroupState",
    "ImagePool",
    "InstanceNorm",
    "Loss",
    "Metric",
    "MinibatchDeviation",
    "ModulatedConv",
    "Noise",
    "ProjectedFeatures",
    "SharedState",
    "UpConv",
    "Upsample",
    "diff_augment",
    "gradient_squared",
    "group_mean",
    "integers",
    "modulate",
    "normal",
    "one_hot",
    "random_crop",
    "random_flip",
    "summed",
    "uniform",
]
