"""The settings of models that enlarge or restore images, and of the degradations that make their inputs."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from gan_dist.errors import UsageError
from gan_dist.settings.schema import Bounds, Count, Resume, Size, declare, flag
from gan_dist.settings.training import PairedSettings, Settings

_Chance = Annotated[float, Bounds(0, 1)]
_Sigmas = tuple[Annotated[float, Bounds(0.01, 10)], ...]
_Factors = tuple[Annotated[float, Bounds(0.05, 4)], ...]
_Strengths = tuple[Annotated[float, Bounds(0, 255)], ...]
_Qualities = tuple[Annotated[int, Bounds(1, 100)], ...]


@dataclass(frozen=True, kw_only=True)
class DegradationSettings:
    """How an input is made from its target. The ranges are those of `nn.RealDegradation`, and are Real-ESRGAN's."""

    _section = "making inputs"

    scale: Literal[1, 2, 3, 4, 8] = declare(None, inherit="always", common=True)
    """How many times the targets are larger than the inputs; 1 is restoration. Default: that of the pairs, or 4."""
    degrade: Literal["bicubic", "real", "none"] | None = declare(None, common=True)
    """bicubic reduces --data as MATLAB does. real applies blur, resizing, noise and JPEG twice. none is for pairs.
    Default: bicubic, and real at --scale 1."""
    sharpen: bool = False
    """Learn from targets that an unsharp mask has sharpened, as Real-ESRGAN does."""
    blur_1: _Sigmas = (0.2, 3.0)
    """For --degrade real: the least and the most sigma of the first round's blur, in pixels."""
    blur_2: _Sigmas = (0.2, 1.5)
    """The same for the second round."""
    blur_2_chance: _Chance = 0.8
    """The probability that the second round blurs."""
    sinc_chance: _Chance = 0.1
    """The probability that a blur is a sinc filter, which rings."""
    final_sinc_chance: _Chance = 0.8
    """The probability of a sinc filter at the input's size."""
    resize_1: _Factors = (0.15, 1.5)
    """The least and the most factor on the target's size, in the first round."""
    resize_2: _Factors = (0.3, 1.2)
    """The least and the most factor on the input's size, in the second round."""
    noise_1: _Strengths = (1.0, 30.0)
    """The least and the most deviation of the first round's Gaussian noise, in levels of 255."""
    noise_2: _Strengths = (1.0, 25.0)
    """The same for the second round."""
    poisson_1: _Strengths = (0.05, 3.0)
    """The least and the most strength of Poisson noise, which half of the images get in place of Gaussian noise."""
    poisson_2: _Strengths = (0.05, 2.5)
    """The same for the second round."""
    grey_noise_chance: _Chance = 0.4
    """The probability that noise is the same in all colours."""
    jpeg_1: _Qualities = (30, 95)
    """The least and the most quality of the first round's JPEG."""
    jpeg_2: _Qualities = (30, 95)
    """The same for the second round."""

    def __post_init__(self) -> None:
        for field in fields(DegradationSettings):
            ends = getattr(self, field.name)
            if isinstance(field.default, tuple) and (len(ends) != 2 or ends[0] > ends[1]):
                example = ",".join(f"{end:g}" for end in field.default)
                raise UsageError(f"{flag(field.name)} takes a least and a most value, as in {example}.")

    @property
    def factor(self) -> int:
        """The scale, also before a run has settled it."""
        return self.scale or 4

    @property
    def kind(self) -> str:
        """The degradation, where inputs have to be made."""
        return self.degrade or ("real" if self.scale == 1 else "bicubic")

    def check_used(self, kind: str) -> None:
        if kind == "bicubic" and self.scale == 1:
            raise UsageError("At --scale 1, bicubic changes nothing. Give --degrade real, or pairs.")
        for field in fields(DegradationSettings) if kind != "real" else ():
            if field.name not in ("scale", "degrade", "sharpen") and getattr(self, field.name) != field.default:
                raise UsageError(f"{flag(field.name)} needs --degrade real.")


@dataclass(frozen=True, kw_only=True)
class DiscriminatorFile(Settings):
    """This has to be known before the model is."""

    _section = "the run"

    init_d: str | None = declare(None, Resume.UNSTORED)
    """With --init-from: a file of the discriminator. Default: the one beside it, if it is named as BasicSR does."""


@dataclass(frozen=True, kw_only=True)
class RestorationSettings(DegradationSettings, DiscriminatorFile, PairedSettings):
    """The settings of a paired model whose output is its input, enlarged or restored.

    Such a model learns from pairs or from --data alone, is scored on whole images, and in `translate` keeps what the
    input has beside its colours.
    """

    _section = "the model"

    crop: str = "patch"
    """patch: a random square of the image as it is. center, random, pad and stretch resize the image first."""
    image_size: Size | None = declare(None, common=True)
    """The side of a target patch. Default: as suits the machine and the data."""
    masks: Literal["auto", "none", "a", "b", "all"] = "none"
    """Images to restore are no masks, so this stays none."""
    eval_count: Count = declare(None, Resume.FREE)
    """The most pairs in each score. Default: 100, and 16 on CPUs."""
