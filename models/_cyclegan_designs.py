"""CycleGAN's networks, a function for each design. A generator maps images to images, and a discriminator to logits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from keras import layers

from gan_dist import nn
from gan_dist.models import _official

if TYPE_CHECKING:
    from gan_dist.models.cyclegan import Settings


def paper(s: "Settings", images: Any) -> Any:
    """Johnson's ResNet: c7s1-64, d128, d256, nine R256, u128, u64, c7s1-3."""
    x = _encoded(s, images)
    for level in (1, 0):
        x = _relu_of_norm(nn.ConvTranspose(s.width * 2**level, 3, 2, stddev=0.02, name=f"up{level}"), x)
    return _official.tanh(nn.Conv(s.channels, 7, padding="reflect", stddev=0.02, name="last")(x))


def smooth(s: "Settings", images: Any) -> Any:
    x = nn.Conv(s.channels, 7, padding="reflect", stddev=0.02, name="last")(_decoded_smoothly(s, _encoded(s, images)))
    # Instance norm removes the image's mean colour and contrast, so a skip connection carries them to the output.
    return _official.tanh(x + nn.Conv(s.channels, 1, bias=False, stddev=0.02, name="colours")(images))


def residual(s: "Settings", images: Any) -> Any:
    x = _decoded_smoothly(s, _encoded(s, images))
    change = nn.Conv(s.channels, 3, padding="reflect", stddev=0.002, name="change")(x)
    return layers.Add(dtype="float32", name="sum")([images, change])


def tensorlayer(s: "Settings", images: Any) -> Any:
    """The paper's ResNet with zero padding, and with a scale and a shift in every norm."""
    x = _encoded(s, images, padding="same", down_padding="same", affine=True)
    for level in (1, 0):
        x = _relu_of_norm(nn.ConvTranspose(s.width * 2**level, 3, 2, stddev=0.02, name=f"up{level}"), x, affine=True)
    return _official.tanh(nn.Conv(s.channels, 7, stddev=0.02, name="last")(x))


def patch_gan(s: "Settings", x: Any) -> Any:
    """The 70x70 PatchGAN: C64, C128, C256, C512, and a logit for each patch."""
    x = layers.LeakyReLU(0.2)(nn.Conv(s.d_width, 4, 2, stddev=0.02, name="down0")(x))
    for level in range(1, s.d_depth):
        conv = nn.Conv(s.d_width * min(8, 2**level), 4, 2, stddev=0.02, name=f"down{level}")
        x = layers.LeakyReLU(0.2)(_norm(conv, x))
    conv = nn.Conv(s.d_width * min(8, 2**s.d_depth), 4, padding=1, stddev=0.02, name=f"down{s.d_depth}")
    return nn.Conv(1, 4, padding=1, stddev=0.02, name="logits")(layers.LeakyReLU(0.2)(_norm(conv, x)))


def tensorlayer_patch_gan(s: "Settings", x: Any) -> Any:
    x = layers.LeakyReLU(0.2)(nn.Conv(s.d_width, 4, 2, stddev=0.02, name="down0")(x))
    for level in range(1, s.d_depth + 1):
        conv = nn.Conv(s.d_width * min(8, 2**level), 4, 2 if level < s.d_depth else 1, stddev=0.02, name=f"down{level}")
        x = layers.LeakyReLU(0.2)(_norm(conv, x, affine=True))
    return nn.Conv(1, 4, padding="valid", stddev=0.02, name="logits")(x)


def _encoded(s: "Settings", images: Any, padding: Any = "reflect", down_padding: Any = 1, affine: bool = False) -> Any:
    x = _relu_of_norm(nn.Conv(s.width, 7, padding=padding, stddev=0.02, name="first"), images, affine)
    for level in (1, 2):
        x = _relu_of_norm(nn.Conv(s.width * 2**level, 3, 2, down_padding, stddev=0.02, name=f"down{level}"), x, affine)
    for block in range(s.blocks):
        y = _relu_of_norm(nn.Conv(4 * s.width, 3, padding=padding, stddev=0.02, name=f"block{block}a"), x, affine)
        x = x + _norm(nn.Conv(4 * s.width, 3, padding=padding, stddev=0.02, name=f"block{block}b"), y, affine)
    return x


def _decoded_smoothly(s: "Settings", x: Any) -> Any:
    for level in (1, 0):
        x = _relu_of_norm(nn.UpConv(s.width * 2**level, stddev=0.02, name=f"up{level}"), x)
    return x


def _norm(conv: Any, x: Any, affine: bool = False) -> Any:
    return nn.InstanceNorm(affine=affine, name=f"{conv.name}_norm")(conv(x))


def _relu_of_norm(conv: Any, x: Any, affine: bool = False) -> Any:
    return layers.ReLU(name=f"{conv.name}_relu")(_norm(conv, x, affine))


class Design(NamedTuple):
    generator: Callable[["Settings", Any], Any]
    discriminator: Callable[["Settings", Any], Any] = patch_gan
    least_maps: int = 3
    """The smallest side that D's feature maps may have after its last downsampling."""
    d_weight: float = 0.5
    """The paper halves D's loss, to slow it down."""
    is_bounded: bool = True
    """Whether the generator ends in tanh."""
    is_official: bool = False
    """Whether the networks are pytorch-CycleGAN-and-pix2pix's. Only those follow --norm and --dropout."""
    is_unet: bool = False


DESIGNS = {
    "paper": Design(paper),
    "smooth": Design(smooth),
    "residual": Design(residual, is_bounded=False),
    "tensorlayer": Design(tensorlayer, tensorlayer_patch_gan, least_maps=4, d_weight=1.0),
    "official-resnet": Design(_official.resnet, _official.patch_gan, is_official=True),
    "official-unet": Design(_official.unet, _official.patch_gan, is_official=True, is_unet=True),
}
