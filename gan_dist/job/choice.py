"""--model auto: choose a model and its initial settings from the data and the devices."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gan_dist.data.guesses import pair_detection
from gan_dist.data.guesses.side_roles import input_among
from gan_dist.data.sources.base import Source, spread
from gan_dist.data.sources.matching import Misnumbered
from gan_dist.data.sources.opening import is_named, open_source, open_subfolder
from gan_dist.data.sources.pairs import open_pairs
from gan_dist.errors import UsageError
from gan_dist.hub import suits_pretrained_networks
from gan_dist.protocol import registry
from gan_dist.protocol.sizes import nearest
from gan_dist.settings.schema import Size, sides_of
from gan_dist.settings.training import PairedSettings

_PLENTY = 20_000
_LABELS_SEEN = 4096
_LARGEST_ON_CPUS = {"pix2pix": 128}
_USUAL_ON_CPUS, _LARGEST_ON_GPUS = 64, 256
_BATCH_ON_GPUS = {"projected": 64}


class Choice(NamedTuple):
    model: str
    values: dict[str, Any]
    """Settings that override the preset, but nothing that the user gave."""
    reason: str


def choose(given: dict[str, Any], accelerated: bool) -> Choice:
    """`given` holds those of the user's settings that are fields of `PairedSettings`."""
    s = PairedSettings(**given)
    own = [path for path in (s.data_a, s.data_b) if path]
    if len(own) == 1:
        raise UsageError("Give both --data-a and --data-b, or one --data that holds them.")
    if pairs := _pairs(s, own):
        model, preset, what, sources = "pix2pix", "default", f"{len(pairs[0]):,} pairs", pairs[1:]
    elif sources := _two_domains(s, own):
        model, preset = "cyclegan", "photos" if all(_are_photos(one, s) for one in sources) else "default"
        what = f"two sets of {len(sources[0]):,} and {len(sources[1]):,} images that are no pairs"
    else:
        sources = [open_source(s.data, s)]
        model, preset, what = _generator(sources[0], s, accelerated)
    values: dict[str, Any] = {"preset": preset}
    if accelerated and model in _BATCH_ON_GPUS:
        values["batch_size"] = _BATCH_ON_GPUS[model]
    reason = f"{model}, for {what}"
    if s.image_size is None:
        largest = _LARGEST_ON_GPUS if accelerated else _LARGEST_ON_CPUS.get(model, _USUAL_ON_CPUS)
        values["image_size"], is_reduced = _size(model, sources, largest)
        why = f"to suit {'GPUs' if accelerated else 'CPUs'}" if is_reduced else "near their own"
        reason += f"; {values['image_size']} pixels, {why}"
    return Choice(model, values, reason)


def _pairs(s: PairedSettings, own: Sequence[str]) -> list[Source]:
    if own or (s.data and not is_named(s.data)):
        try:
            a, b = open_pairs(s.data, own, [s, s], False, s)
            if len(a) and (s.halves or s.sides or pair_detection.are_pairs(a, b)):
                return [b, a] if a.guess and input_among(a.part, b.part) else [a, b]
        except Misnumbered:
            raise
        except UsageError:  # any other error in the data is reported when it is opened as unpaired
            pass
    return []


def _two_domains(s: PairedSettings, own: Sequence[str]) -> list[Source]:
    if own or not s.data or is_named(s.data):
        return [open_source(path, s) for path in own]
    with contextlib.suppress(UsageError):
        a, b = (open_subfolder(s.data, (s.split or "train") + side, s) for side in "ab")
        return [] if a is None or b is None else [a, b]
    return []


def _generator(source: Source, s: PairedSettings, accelerated: bool) -> tuple[str, str, str]:
    """Choose a generative model for one set of images. Returns its name, its preset and a description of the data."""
    classes = len(source.labels(spread(len(source), _LABELS_SEEN))[1]) if len(source) else 0
    what = f"{len(source):,} {'grey' if source.seems_grey() else 'colour'} images"
    what += " with labels" if classes > 1 else ""
    if accelerated and len(source) >= _PLENTY:
        return "stylegan2", "auto", f"{what} on GPUs"
    if _are_photos(source, s):
        return "projected", "default", f"{what}, which a pretrained network helps with"
    return "stylegan2" if classes > 1 else "dcgan", "default", f"{what}, too small for a pretrained network"


def _are_photos(source: Source, s: PairedSettings) -> bool:
    side = min(sides_of(s.image_size)) if s.image_size else source.natural_size()
    return suits_pretrained_networks(side, source.seems_grey())


def _size(model: str, sources: Sequence[Source], largest: int) -> tuple[Size, bool]:
    """The image size, and whether it is reduced from the data's own. Pairs keep their aspect ratio."""
    model_class, side = registry.find(model), min(source.natural_size() for source in sources)
    height, width = sources[0].natural_shape() if model_class.paired else (side, side)
    scale = min(1.0, largest / math.sqrt(height * width))
    sizes = nearest(model_class, max(1, round(height * scale)), max(1, round(width * scale)))
    size = next(size for size in sizes if model_class.paired or isinstance(size, int))
    return size, scale < 1 or sources[0].typical_side() > 2 * largest
