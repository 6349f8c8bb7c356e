"""What the commands that use a trained run have in common."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gan_dist.errors import UsageError
from gan_dist.runtime.launcher import detect
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.reading import ReadingSettings, ValueRange
from gan_dist.settings.schema import Count, Natural, Samples, Seed
from gan_dist.settings.training import VGG16

if TYPE_CHECKING:
    from gan_dist.data.images.coding import Coding
    from gan_dist.data.sources.files import FileSource
    from gan_dist.inference.trained import Trained

_MOST_SEEDS, _LARGEST_SEED = 10**6, 2**62


@dataclass(frozen=True, kw_only=True)
class TrustOptions:
    trust_code: bool = False
    """Execute the model's Python code in a run that you have not trained on this machine."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(TrustOptions):
    run: str
    """A run folder, a backup's URL, one checkpoint file, a published .pkl or .pth, or hf://OWNER/NAME."""
    checkpoint: str = "last"
    """last, best or a step."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto takes a GPU if there is one, and only as much of its memory as it needs."""

    def load(self) -> "Trained":
        import_tensorflow(lean=True)
        from gan_dist.runtime import devices

        devices.claim_gpus(self.device, detect(), every=False)
        return self.open()

    def open(self) -> "Trained":
        """For a process that has claimed its devices."""
        from gan_dist.inference.trained import open_trained

        return open_trained(self.run, self.checkpoint, device=self.device, trust_code=self.trust_code)


@dataclass(frozen=True, kw_only=True)
class PictureOptions(RunOptions):
    input: str
    """An image, a folder tree or a zip."""
    out: str
    """The folder for the results."""
    background: str | None = None
    """The colour under transparent pixels. Default: as in training."""
    value_range: ValueRange = ()
    """Black and white in files of more than 8 bits, such as 0,4095. Default: as in training."""
    frame_every: Natural | Literal["auto"] = "auto"
    """Take every Nth frame of each video and animation; 0 takes none. auto is 1 for clips, and 0 among images."""
    native: bool = True
    """Write results of more than 8 bits in the type and the unit of the training data. --no-native writes 8 bits."""

    def inputs(self, run: "Trained", domain: int, crop: str, written: "Coding") -> "FileSource":
        """Open the input images, to be read as that domain's images were in training."""
        from gan_dist.data.domains import of_side
        from gan_dist.data.images.axes import given_range
        from gan_dist.data.images.coding import Deep, sides_of_domains
        from gan_dist.inference.folders import open_inputs
        from gan_dist.output.pictures import native_suffix

        spec, out = run.model.data_spec, Path(self.out).expanduser()
        s = of_side(run.settings, sides_of_domains(run.settings, spec.paired, len(spec.domains))[domain])
        reading = ReadingSettings(
            crop=crop,
            frame_every=self.frame_every,
            background=self.background or s.background,
            value_range=self.value_range or s.value_range,
        )
        if isinstance(coding := spec.domains[domain].coding, Deep) and self.value_range:
            coding = Deep("", *given_range(self.value_range))
        run.check_outside_data(out)
        source = open_inputs(self.input, out, reading, coding, native_suffix(written))
        source.clips_values = bool(self.value_range or s.clip_values)
        return source


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadingSettings):
    _section = "flags"

    data: str | None = None
    """The real images, or an .npz of their statistics for FID. Default, for a run: its training data, and for one
    that translates its held-out data."""
    data_a: str | None = None
    """For a run that translates: side A, in place of --data."""
    data_b: str | None = None
    """Side B."""
    features: str = "auto"
    """auto, builtin, dinov2, dinov2-SIDE, fid, inception, or your own .onnx or .keras file. auto is DINOv2 at a small
    side for photos, and builtin for small images."""
    feature_weights: str | None = None
    """For fid: the .pth file of pytorch-fid."""
    count: Samples = 10_000
    """The number of generated images, and without --real-count the limit on real ones too."""
    real_count: Count | Literal["all"] | None = None
    """The limit on real images, spread evenly over the set; or all. Default: as --count."""
    seed: Seed = 0
    """The seed of the first generated image."""
    direction: Literal["a2b", "b2a"] | None = None
    """For a CycleGAN: which translation is scored. Default: a2b."""
    halves: bool | None = None
    """For a run on pairs: each image of --data is a pair, side by side."""
    copying: bool = True
    """Search the whole training set for the generated images. --no-copying spares that pass over the data."""
    lpips: str = VGG16
    """For upscalers and autoencoders: the VGG16 of the score lpips, by name or as a file. none leaves it out."""

    @property
    def most_real(self) -> int:
        return sys.maxsize if self.real_count == "all" else self.real_count or self.count


def parse_seeds(text: str) -> list[int]:
    """Parse a list of seeds and ranges, such as 3,17,40-42."""
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,19})\s*(?:-\s*([0-9]{1,19})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _LARGEST_SEED:
            raise UsageError(f"--seeds cannot hold {part!r}. Give numbers and rising ranges, as in 3,17,40-42.")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    if sum(map(len, spans)) > _MOST_SEEDS:
        raise UsageError(f"--seeds names more than {_MOST_SEEDS:,} images. Draw them in parts.")
    return [seed for span in spans for seed in span]


def files_of(given: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The latent files at these paths. A folder gives its .npy, .npz and .pt files, sorted by name."""
    files = []
    for path in (Path(one).expanduser() for one in given):
        if not path.exists():
            raise UsageError(f"--latents {path} does not exist.")
        found = [path]
        if path.is_dir():
            found = sorted(
                p for p in path.rglob("[!.]*") if p.suffix.lower() in (".npy", ".npz", ".pt") and p.is_file()
            )
        if not found:
            raise UsageError(f"There is no .npy, .npz or .pt file in {path}.")
        files += found
    return files
