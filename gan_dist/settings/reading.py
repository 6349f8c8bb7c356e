"""How files become pictures: the settings that `train`, `prepare` and `evaluate` share."""

from dataclasses import dataclass
from typing import Annotated

from gan_dist.settings.schema import Bounds, Count, Resume, declare


@dataclass(frozen=True, kw_only=True)
class CuttingSettings:
    """What is kept of a picture. It holds for any data that a run is shown."""

    _section = "reading pictures"

    crop: str = "center"
    """center: the shortest side, about the centre. A number: that many pixels, about the centre.
    face: the largest face (needs the mtcnn extra)."""
    background: str = "white"
    """The colour under transparent pixels: a name or #rrggbb."""


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(CuttingSettings):
    """How one source is read."""

    max_images: Count | None = None
    """Use this many images, spread evenly over the source."""
    skip_bad: bool = declare(False, Resume.FREE)
    """Leave out files that cannot be decoded, instead of refusing to start."""
    array_key: str | None = None
    """Which array of an .npz file holds the images."""
    layout: str | None = None
    """The order of an array's axes, such as NHWC, NCHW or NHW, where its shape leaves doubt."""
    value_range: tuple[Annotated[float, Bounds(-1e39, 1e39)], ...] = ()
    """The values of black and white in an array, such as -1,1, where its values leave doubt."""
