"""Layers, losses and randomness that give the same result however a batch is split over workers."""

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()
# ruff: noqa: E402

from gan_dist.hub import pretrained_weights
from gan_dist.nn.ada import AdaptiveAugment
from gan_dist.nn.augment import diff_augment, random_crop, random_flip, random_rotation
from gan_dist.nn.autoencoding import Attention, Codebook
from gan_dist.nn.degradation import BicubicDegradation, RealDegradation, sharpen
from gan_dist.nn.kernels import Conv, ConvTranspose, Dense, UpConv
from gan_dist.nn.layers import BlurPool, Constant, Dropout, Gain, Noise, Upsample, at_places, modulate, one_hot
from gan_dist.nn.losses import ForwardPass, Loss, Metric, gradient_squared, group_mean, summed
from gan_dist.nn.muon import Muon
from gan_dist.nn.norms import BatchNorm, GroupNorm, InstanceNorm, MinibatchDeviation
from gan_dist.nn.perceptual import LPIPS, PerceptualLoss
from gan_dist.nn.pool import GroupState, ImagePool
from gan_dist.nn.pretrained import ProjectedFeatures, ResNetFeatures, VGGFeatures
from gan_dist.nn.random import choice, integers, normal, uniform
from gan_dist.nn.shared import GradientNorm, SharedState
from gan_dist.nn.styled import BlurConv, BlurDownsample, BlurUpsample, ModulatedConv
from gan_dist.nn.upscaling import BilinearUpsample, PixelShuffle, PixelUnshuffle, PReLU

__all__ = [
    "LPIPS",
    "AdaptiveAugment",
    "Attention",
    "BatchNorm",
    "BicubicDegradation",
    "BilinearUpsample",
    "BlurConv",
    "BlurDownsample",
    "BlurPool",
    "BlurUpsample",
    "Codebook",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "ForwardPass",
    "Gain",
    "GradientNorm",
    "GroupNorm",
    "GroupState",
    "ImagePool",
    "InstanceNorm",
    "Loss",
    "Metric",
    "MinibatchDeviation",
    "ModulatedConv",
    "Muon",
    "Noise",
    "PReLU",
    "PerceptualLoss",
    "PixelShuffle",
    "PixelUnshuffle",
    "ProjectedFeatures",
    "RealDegradation",
    "ResNetFeatures",
    "SharedState",
    "UpConv",
    "Upsample",
    "VGGFeatures",
    "at_places",
    "choice",
    "diff_augment",
    "gradient_squared",
    "group_mean",
    "integers",
    "modulate",
    "normal",
    "one_hot",
    "pretrained_weights",
    "random_crop",
    "random_flip",
    "random_rotation",
    "sharpen",
    "summed",
    "uniform",
]
