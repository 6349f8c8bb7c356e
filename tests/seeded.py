"""Weights and images from seeds, so that fixtures need to hold only shapes and outputs. Needs NumPy alone."""

import zlib

import numpy as np

VGG16 = (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512)


def weights(shapes, gain=1.0):
    def one(name, shape):
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return (values * (gain / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.2)).astype(np.float32)

    return {name: one(name, shape) for name, shape in shapes.items()}


def compact(scale, channels=3):
    kernels = {"body.0": (4, channels, 3, 3), "body.2": (4, 4, 3, 3), "body.4": (channels * scale**2, 4, 3, 3)}
    shapes = {f"{name}.weight": shape for name, shape in (kernels | {"body.1": (4,), "body.3": (4,)}).items()}
    return weights(shapes | {f"{name}.bias": shape[:1] for name, shape in kernels.items()})


def vgg(widths=VGG16):
    """Under torchvision's names. 0 is a pooling."""
    shapes, index, inputs = {}, 0, 3
    for width in widths:
        if width:
            shapes |= {f"features.{index}.weight": (width, inputs, 3, 3), f"features.{index}.bias": (width,)}
        index, inputs = index + 1 + bool(width), width or inputs
    return weights(shapes, 1.4)


def image(height, width, channels=3, seed=0):
    """uint8, with smooth parts and edges."""
    random = np.random.RandomState(seed)
    blocks = random.randint(0, 200, (height // 5 + 1, width // 5 + 1, channels)).repeat(5, 0).repeat(5, 1)
    return (blocks[:height, :width] + random.randint(0, 56, (height, width, channels))).astype(np.uint8)
