"""How files become images: the settings that `train`, `prepare` and `evaluate` share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from gan_dist.settings.schema import Bounds, Count, Natural, Resume, declare

ValueRange = tuple[Annotated[float, Bounds(-1e39, 1e39)], ...]


@dataclass(frozen=True, kw_only=True)
class CuttingSettings:
    """What is kept of an image. It holds for any data that a run is shown."""

    _section = "reading images"

    crop: str = "center"
    """center: the largest centre crop. random: a new random crop each time. patch: the same of the image as it is,
    never resized. pad: the whole image, on --background. stretch: all of it, whatever its proportions.
    A number: that many pixels, about the centre. face: the largest face (needs the mtcnn extra)."""
    background: str = "white"
    """The colour under transparent pixels: a name or #rrggbb. Unless it is given, white shapes get black."""


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(CuttingSettings):
    """How one source is read."""

    split: str | None = None
    """Which of a download's splits to read: train, val, test, another folder beside those, or all. Default: train."""
    max_images: Count | None = None
    """Use this many images, spread evenly over the source."""
    frame_every: Natural | Literal["auto"] = "auto"
    """Take every Nth frame of each video and animation. 0 takes no video, and an animation's first frame.
    auto is 1 for a set of clips, and 0 for a set of images."""
    skip_bad: bool = declare(False, Resume.FREE)
    """Leave out files that cannot be decoded, instead of stopping, and do without missing shards and labels.
    A stream draws another image in a bad one's place."""
    stream: bool | None = declare(None, Resume.FREE)
    """Read and decode the images as they are needed, without the cache of decoded images.
    Default: when that cache would be too large."""
    array_key: str | None = None
    """Which array of an .npz, HDF5 or MATLAB file, or which feature of a TFRecord, holds the images."""
    layout: str | None = None
    """The order of an array's axes, such as NHWC, NCHW or NHW, where its shape leaves doubt."""
    value_range: ValueRange = ()
    """The values of black and white, such as -1,1 or 0,4095, in an array or in files of more than 8 bits."""


@dataclass(frozen=True, kw_only=True)
class SideSettings:
    """What a run's one set holds, or each of its two."""

    _section = "reading images"

    masks: Literal["auto", "none", "a", "b", "all"] = "auto"
    """Which sides are segmentation masks, whose values are never blended. auto: palettes, small numbers, and in
    pairs a few flat colours."""
    value_range_a: ValueRange = ()
    """--value-range for side A alone."""
    value_range_b: ValueRange = ()
    """--value-range for side B alone."""
    clip_values: bool | None = declare(None, Resume.FREE)
    """Clip later inputs whose values are far outside the range, and do not refuse them. Default: if the data's are."""
    halves: bool | None = None
    """For a model that learns from pairs: each image is a pair, side by side. Default: if they look like that."""
    sides: tuple[str, ...] = declare((), Resume.FREE)
    """For pairs in one --data: the folders of sides A and B, as in photos,masks, or their names, as in
    'in_*.*,out_*.*'. Default: found from the data, with the direction that their names imply."""
    pixel_types: tuple[str, ...] = ()
    """For each side: uint8, a deeper type with its range, or a mask's classes. Default: found from the data.
    uint8 reads everything as 8-bit images."""
