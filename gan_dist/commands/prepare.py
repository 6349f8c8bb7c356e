"""Read images as training does. Writes them as one .npz with a contact sheet beside it, and counts the files.

With --degrade, the file holds an upscaler's inputs, and the sheet shows each beside its target.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gan_dist import cli, console, ownership
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.runtime.cores import cores_of
from gan_dist.settings.flags import Parser
from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.restoration import DegradationSettings
from gan_dist.settings.schema import Size, annotations, check, flag, sides_of

if TYPE_CHECKING:
    import numpy as np

    from gan_dist.data.dataset import Dataset

_SHEET_PIXELS = 2**27


@dataclass(frozen=True, kw_only=True)
class Options(DegradationSettings, ReadingSettings):
    _section = "flags"

    path: str
    """Whatever `train --data` takes."""
    out: str
    """The .npz file: `images`, and `labels` and `classes` if there are any."""
    image_size: Size | None = None
    """A side, or width by height as in 96x64. Default: the data's, up to 256."""
    channels: Literal[1, 3, 4] | None = None
    """1 for grey, 3 for colour, 4 for colour and transparency. Default: 1 or 3, as the data."""
    masks: Literal["auto", "none", "all"] = "auto"
    """all: they are segmentation masks, whose values are never blended. auto: palettes, or small class numbers."""
    native: bool = False
    """Write values of more than 8 bits in their own type and unit, and not as uint8."""


def main(argv: Sequence[str]) -> None:
    given = check(Options, Parser("prepare", __doc__, Options, ["path"]).given(argv))
    degrades = given.get("degrade", "none") != "none"
    if not degrades and (unused := given.keys() & annotations(DegradationSettings).keys() - {"degrade"}):
        raise UsageError(f"{flag(min(unused))} needs --degrade bicubic or real.")
    options = Options(**given)
    if degrades:
        options = replace(options, crop=given.get("crop", "patch"), masks=given.get("masks", "none"))
        options.check_used(options.kind)
    from gan_dist.data.guesses.background import background_for
    from gan_dist.data.guesses.pixel_types import CodingOptions, find_coding
    from gan_dist.data.loading import cache_or_stream
    from gan_dist.data.loading.cutting import Cut
    from gan_dist.data.sources.opening import open_source
    from gan_dist.output import pictures

    out = Path(options.out).expanduser()
    if out.suffix != ".npz":
        raise UsageError(f"--out must end in .npz, as in {out.name or 'images'}.npz")
    if out.resolve().is_relative_to(Path(options.path).expanduser().resolve()):
        raise UsageError(f"--out {out} would change the source {options.path}. Give a path outside it.")
    check_writable(out.parent, str(out))
    sheet = out.with_name(f"{out.stem}-sheet.png")
    if sheet.resolve() == Path(options.path).expanduser().resolve():
        raise UsageError(f"The contact sheet {sheet} would replace the source. Give another --out.")
    ownership.claim([out, sheet], "prepare")
    source = open_source(options.path, replace(options, stream=bool(options.stream)))  # it decodes them all anyway
    if (
        "background" not in given
        and options.channels != 4
        and (colour := background_for([source])) != options.background
    ):
        console.say(f"The shapes would vanish on {options.background}, so they are laid on {colour}.")
        source = open_source(options.path, replace(source.settings, background=colour))
    is_mask, has_alpha = {"auto": None, "all": True, "none": False}[options.masks], options.channels == 4
    source.coding = find_coding(source, CodingOptions(is_mask, deep=options.native and not has_alpha, any_range=True))
    scale = options.factor if degrades else 1
    cut = Cut(*sides_of(options.image_size or max(1, source.natural_size() // scale) * scale), alpha=has_alpha)
    if degrades and (cut.height % scale or cut.width % scale or has_alpha):
        raise UsageError(f"--degrade needs grey or colour, and an --image-size that is a multiple of --scale {scale}.")
    dataset = cache_or_stream.load(source, cut, len(cores_of()))
    channels, summary = options.channels or dataset.channels, dataset.summary
    sides = [_inputs(dataset, options, channels), dataset] if degrades else [dataset]
    sides[0].save(out, channels, ownership.mark("prepare"))
    pictures.save_png(sheet, _sheet(sides, channels), Software=ownership.mark("prepare"))
    for warning in [*summary.warnings(), *dataset.warnings()]:
        console.warn(warning)
    if summary.reading:
        console.say(f"Read {summary.reading}")
    console.say(f"{summary.counts()}; {len(summary.classes)} classes; fingerprint {summary.fingerprint}")
    console.say(f"Wrote {out} and {sheet}")


def _inputs(targets: "Dataset", options: Options, channels: int) -> "Dataset":
    from gan_dist.data.loading.degraded import Degraded
    from gan_dist.data.spec import Domain
    from gan_dist.nn.degradation import degradation_of

    height, width = (side // options.factor for side in targets.shape)
    return Degraded(targets, degradation_of(options), Domain("", height, width, channels))


def _sheet(sides: Sequence["Dataset"], channels: int) -> "np.ndarray":
    from gan_dist.output import pictures

    chosen = sides[-1].spread(max(1, min(100, _SHEET_PIXELS // max(sides[-1].shape) ** 2) // len(sides) ** 2))
    shown = [side.coding.to_picture(side.take(chosen, channels)) for side in sides]
    return pictures.square_grid([image for both in zip(*shown, strict=True) for image in both], together=len(sides))


if __name__ == "__main__":
    cli.run(main)
