"""The settings that every model has. A model adds its own in a subclass."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from gan_dist.settings.reading import ReadingSettings, SideSettings
from gan_dist.settings.schema import (
    Amount,
    Bounds,
    Count,
    Fraction,
    Natural,
    Resume,
    Samples,
    Seed,
    Size,
    Workers,
    declare,
    sides_of,
)

DIVISOR, FREE, MACHINE, UNSTORED = Resume.DIVISOR, Resume.FREE, Resume.MACHINE, Resume.UNSTORED
VGG16 = "timm/vgg16.tv_in1k"
OfSets = Literal["fd", "kid", "precision", "recall"]
OfPairs = Literal["l1", "psnr", "ssim"]
OfRestoration = Literal["psnr_y", "ssim_y", "lpips"]
"""The metrics: those that compare two sets, those of any pairs, and those that only restored images have."""


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    _section = "the run"

    model: str = declare("dcgan", common=True)
    """auto, which chooses from the data; dcgan, projected, stylegan2, r3gan, cyclegan, pix2pix, biggan, style-alae,
    cut, upscaler, autoencoder; or your own FILE.py."""
    preset: str = declare("default", common=True)
    """A named set of the model's settings."""
    config: str | None = declare(None, UNSTORED)
    """A TOML file of settings. Flags override the file, which overrides the preset."""
    data: str | None = declare(None, FREE, names_data=True, common=True)
    """A folder, an archive, shards or a file of arrays, as a path, a pattern or a URL; or mnist, fashion-mnist or
    cifar10. Default: the bundled sample."""
    out: str | None = declare(None, UNSTORED, common=True)
    """The run folder, by default runs/MODEL, or runs/ffhq for --init-from ffhq.pkl. The same command resumes it."""
    backup: str | None = declare(None, UNSTORED)
    """Keep a copy of the run at this URL, such as s3://bucket/runs/a. On an empty disk, resume from there."""
    init_from: str | None = declare(None, FREE, common=True)
    """Fine-tune from this run, backup, checkpoint, .pkl, .pth or hf://OWNER/NAME, by default with its model and
    image size."""
    trust_code: bool = declare(False, UNSTORED)
    """Execute the model's Python code in a run that you have not trained on this machine. Only as a flag."""
    init_state: bool = True
    """With --init-from: take the model's running averages too, such as StyleGAN2's mean w and path length."""
    freeze_d: Natural = 0
    """With --init-from: freeze the discriminator's first N layers, with their normalisation (FreezeD)."""


@dataclass(frozen=True, kw_only=True)
class LengthSettings:
    _section = "length"

    steps: Natural | None = declare(None, FREE, common=True)
    """The total number of training steps. Raise it to continue a finished run."""
    epochs: Annotated[float, Bounds(0, 1e9)] | None = declare(None, FREE, rival="steps")
    """The length of the whole run, in passes over the data."""
    stop_at: Natural | None = declare(None, UNSTORED)
    """Save and pause at this step."""
    minutes: Amount | None = declare(None, UNSTORED, common=True)
    """Save and pause after this much training."""


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    _section = "the step"

    batch_size: Samples = declare(64, common=True)
    """The global batch, over all workers. Without this and --group-size, a new run fits both to its workers."""
    group_size: Samples = declare(None, DIVISOR)
    """Samples that batch norm and minibatch stddev see together. Each worker takes whole groups.
    Default: a quarter of the batch, and at most 16. A resumed run may take a divisor of its own."""
    micro_batch: Count | None = declare(None, MACHINE)
    """Gradient accumulation: the most samples in one forward pass of a worker."""
    image_size: Size | None = declare(None, inherit="always", common=True)
    """A side, or width by height as in 96x64. Default: the data's, within the model's range."""
    patches_per_image: Annotated[int, Bounds(1, 1024)] | None = None
    """With --crop patch: the patches that are taken each time an image is read, over the following steps.
    Default: as many as cover a typical image, up to 128."""
    channels: Literal[1, 3, 4] = declare(None)
    """1 for grey, 3 for colour, 4 for colour and transparency. Default: 1 or 3, as the data."""
    seed: Seed = 0
    """Seeds the weights, the order of the data and every random draw."""
    flip: bool = False
    """Augment the data set with random horizontal flips."""
    ema_half_life: Amount | None = None
    """Half-life, in images, of the EMA of the generator's weights; 0 turns the EMA off. Default: 10000."""
    ema_decay: Fraction | None = declare(None, rival="ema_half_life")
    """The EMA's decay per step, in place of --ema-half-life."""


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    _section = "workers and devices"

    workers: Workers | None = declare(None, UNSTORED, common=True)
    """Start this many ranks on this machine, with no launcher. With --dry-run, print their plan."""
    sync: Literal["sync-sgd", "sma", "async-sgd"] = declare(
        "sync-sgd", FREE, bitwise=("sync-sgd",), aliases=("--kf-optimizer",)
    )
    """sync-sgd all-reduces gradients. sma and async-sgd average weights, and their results depend on the workers."""
    comm: Literal["auto", "horovod", "mpi", "tf"] = declare("auto", MACHINE)
    """The library for the all-reduce. auto follows the launcher and what is installed, and between the CPUs
    of one host uses shared memory."""
    compress: Literal["none", "float16"] = declare("none", MACHINE, bitwise=("none",))
    """float16 halves the all-reduce's traffic."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = declare("auto", MACHINE, bitwise=("float32", "auto"))
    """Mixed precision. auto is the fastest type that every rank has hardware for."""
    device: Literal["auto", "cpu", "gpu"] = declare("auto", MACHINE)
    """cpu ignores GPUs; gpu without one is an error."""
    tpu: str | None = declare(None, MACHINE)
    """Train on the TPU of this name, through tf.distribute."""
    bitwise: bool = declare(False, FREE)
    """Bit-identical results on any number of workers. Implies float32 and sync-sgd."""
    timeout: Amount = declare(300.0, MACHINE)
    """End the job when a rank is silent, or a step is stuck, for this many seconds; 0 is never."""
    eager: bool = declare(False, UNSTORED)
    """Run the step uncompiled, for a debugger."""
    parallel: bool = declare(False, UNSTORED)
    """Accepted for KungFu's users; it changes nothing."""


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    _section = "logs, samples, scores and checkpoints"

    log_every: Natural = declare(50, FREE)
    """Steps between lines of metrics.jsonl; 0 is never."""
    sample_every: Natural = declare(250, FREE)
    """Steps between sample grids; 0 is never."""
    checkpoint_every: Natural = declare(1000, FREE)
    """Steps between checkpoints; 0 is never."""
    checkpoint_minutes: Amount = declare(10.0, FREE)
    """Also save when the last checkpoint is this old; 0 is never."""
    keep_checkpoints: Count = declare(3, FREE)
    """How many of the newest checkpoints stay, besides the best."""
    eval_every: Natural | Literal["auto"] = declare(0, FREE)
    """Steps between scores of the EMA generator; 0 is never. auto, which --patience and --best-by imply, finds the
    interval at which scores take a tenth of the time."""
    best_by: Literal[OfSets, OfPairs, OfRestoration] | None = declare(None, FREE)
    """The metric that picks the best checkpoint. Default: fd, for a model that learns from pairs l1, and for the
    upscaler lpips, or psnr_y without its adversarial stage."""
    patience: Natural = declare(0, FREE)
    """Early stopping: end the run after this many scores without a new best; 0 is never."""
    eval_count: Samples = declare(None, FREE)
    """The number of real images, and of generated ones, in each score. Default: the data's, from 500 to 2,000."""
    features: str = declare("auto", FREE)
    """The feature network for scores: auto, builtin, dinov2, dinov2-SIDE, fid, inception, or an .onnx or .keras file.
    auto is DINOv2 at a small side for photos, and builtin for small images."""
    feature_weights: str | None = declare(None, FREE)
    """For --features fid: the .pth file of pytorch-fid."""
    lpips: str = declare(VGG16, FREE)
    """For upscalers and autoencoders: the VGG16 of the score lpips, by name or as a file. none leaves it out."""
    test_data: str | None = declare(None, FREE, names_data=True)
    """Held-out images, whose losses are logged too."""
    track: tuple[Literal["wandb", "mlflow"], ...] = declare((), FREE)
    """Send the settings, the log and the samples to wandb, mlflow or both. Each is set up by its usual variables."""
    noise_scale: bool = declare(False, FREE)
    """Log the gradient noise scale, a guide to the batch size."""
    profile: bool = declare(False, UNSTORED)
    """Log the time that a step spends on input, compute, exchange (the all-reduce) and apply (the optimizer)."""
    dry_run: bool = declare(False, UNSTORED)
    """Check the settings and the data, print the plan, and write nothing."""


@dataclass(frozen=True, kw_only=True)
class Settings(
    OutputSettings, ClusterSettings, StepSettings, LengthSettings, SideSettings, ReadingSettings, RunSettings
):
    """Every field is a flag of `train`, a key of a settings file and an argument of `fit`."""

    _section = "the model"

    @property
    def height_and_width(self) -> tuple[int, int]:
        return sides_of(self.image_size)

    def with_defaults(self, **values: Any) -> Self:
        """A copy in which each of these fields takes the given value if it is None."""
        return replace(self, **{name: value for name, value in values.items() if getattr(self, name) is None})


class Resolved(Settings):
    """For the type checker: a model's settings once nothing is left to work out."""

    out: str
    steps: int
    image_size: Size


@dataclass(frozen=True, kw_only=True)
class PairedSettings(Settings):
    """The settings of a model that learns from pairs."""

    data_a: str | None = None
    """Side A of the pairs, in place of --data. Files are matched by what their names share."""
    data_b: str | None = None
    """Side B of the pairs."""
    direction: Literal["a2b", "b2a"] = declare("a2b", inherit="always")
    """a2b learns to translate A into B. In a side-by-side image, A is on the left."""
    input_channels: Literal[1, 3, 4] | None = None
    """The channels of the input; --channels is for the output. Default: the data's."""


@dataclass(frozen=True, kw_only=True)
class AugmentSettings(Settings):
    """The settings of an `Augmentation`."""

    augment: tuple[Literal["color", "translation", "cutout", "ada"], ...] = ()
    """Augment the discriminator's inputs: ada, or DiffAugment with any of color,translation,cutout."""
    ada_target: Fraction = 0.6
    """ADA's target: p rises while the mean sign of D's real logits is above this, and otherwise falls."""
    ada_images: Count = 100_000
    """ADA's speed: the number of images in which p can go from 0 to 1. With --init-from, a fifth of that."""
    ada_p: Annotated[float, Bounds(0, 1)] | None = declare(None)
    """A fixed augmentation probability p, in place of ADA's adaptive one."""
    ada_color: Annotated[float, Bounds(0, 1)] = 1.0
    """A factor on the probability of ADA's colour transforms."""
    ada_cutout: bool = False
    """Add cutout to ADA's transforms."""


@dataclass(frozen=True, kw_only=True)
class AdversarialSettings(AugmentSettings):
    """The settings of a generator that is trained against one discriminator."""

    latent_size: Annotated[int, Bounds(1, 65536)] = declare(100, inherit="always")
    """The length of z."""
    loss: str = declare("gan", inherit="always")
    """gan, lsgan, hinge, wgan-gp, wgan-lp, dragan, rpgan, or one that the model adds."""
    updates: Literal["simultaneous", "alternating"] = declare(None)
    """simultaneous: G and D from one forward pass. alternating: D first, as --n-critic above 1 implies."""
    n_critic: Annotated[int, Bounds(1, 100)] = 1
    """Discriminator updates per generator update."""
    lr_g: Amount = declare(None)
    """G's learning rate. Default: as the model chooses, or 2e-4."""
    lr_d: Amount = declare(None)
    """D's learning rate. Default: as the model chooses, or 2e-4."""
    beta1: Fraction = 0.5
    """Adam's beta1."""
    beta2: Fraction = 0.999
    """Adam's beta2."""
    penalty_weight: Amount = 10.0
    """The weight of the gradient penalty in wgan-gp, wgan-lp and dragan."""
    r1: Amount = declare(0.0, inherit="always")
    """Gamma of the R1 penalty, on D's gradient at real images."""
    r2: Amount = declare(0.0, inherit="always")
    """Gamma of the R2 penalty, on D's gradient at generated images."""
    lazy_every: Count = 1
    """Lazy regularisation: apply R1 and R2 every N steps, at N times the weight."""
    spectral_norm: bool = declare(False, inherit="always")
    """Spectral normalisation of D, and in biggan of G too."""
    clip_norm: Amount = 0.0
    """Clip each network's gradient to this global norm, after the all-reduce; 0 is never."""
