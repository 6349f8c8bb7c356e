"""The settings that every model has. A model adds its own in a subclass."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.schema import Amount, Count, Fraction, Natural, Seed


@dataclass(frozen=True, kw_only=True)
class Settings(ReadingSettings):
    """Every field is a flag of `train`, a key of a settings file and an argument of `fit`."""

    model: str = "dcgan"
    """dcgan, cyclegan, biggan, style-alae, or your own FILE.py."""
    preset: str = "default"
    """A named set of the model's settings."""
    config: str | None = None
    """A TOML file of settings. Flags beat the file, which beats the preset."""
    data: str | None = None
    """A folder, zip, .npy, .npz or IDX file, or mnist, fashion-mnist or cifar10. Default: the bundled sample."""
    out: str | None = None
    """The run folder, by default runs/MODEL. The same command again resumes it."""
    init_from: str | None = None
    """Start from the weights of this run or checkpoint."""

    steps: Natural | None = None
    """The length of the whole run. Raising it continues a run."""
    epochs: Amount | None = None
    """The length of the whole run, in passes over the data."""
    stop_at: Natural | None = None
    """Save and pause at this step."""
    minutes: Amount | None = None
    """Save and pause after this much training."""

    batch_size: Count = 64
    """Samples a step, over all workers. Without this and --group-size, a new run fits both to its workers."""
    group_size: Count | None = None
    """Samples that batch norm sees together; a worker takes whole groups. Default: a quarter of the batch,
    and at most 16. A resumed run may take a divisor of its own."""
    micro_batch: Count | None = None
    """The most samples that a worker holds at once."""
    image_size: Count | None = None
    """The side of the square images. Default: the data's, within the model's range."""
    channels: Literal[1, 3] | None = None
    """1 for grey, 3 for colour. Default: the data's."""
    seed: Seed = 0
    """With the batch and the group, it defines the run."""
    flip: bool = False
    """Mirror half of the real images."""
    ema_half_life: Amount | None = None
    """Half-life, in images, of the average of the generator's weights; 0 is no averaging. Default: 10000."""
    ema_decay: Fraction | None = None
    """The same average, given as a decay a step."""

    workers: Count | None = None
    """Start this many ranks on this machine, with no launcher. With --dry-run, print their plan."""
    sync: Literal["sync-sgd", "sma", "async-sgd"] = "sync-sgd"
    """How the workers keep together."""
    comm: Literal["auto", "horovod", "mpi", "tf"] = "auto"
    """The library that carries the exchange. auto follows the launcher and what is installed."""
    compress: Literal["none", "float16"] = "none"
    """float16 halves the traffic."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is the fastest that every rank does safely."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """cpu ignores GPUs; gpu without one is an error."""
    tpu: str | None = None
    """Train on the TPU of this name, through tf.distribute."""
    bitwise: bool = False
    """The same bits on any number of workers. Implies float32 and sync-sgd."""
    timeout: Amount = 300.0
    """End the job when a rank is silent, or a step is stuck, for this many seconds; 0 is never."""
    eager: bool = False
    """Run the step uncompiled, for a debugger."""
    parallel: bool = False
    """Accepted for KungFu's users; it changes nothing."""

    log_every: Natural = 50
    """Steps between lines of metrics.jsonl; 0 is never."""
    sample_every: Natural = 250
    """Steps between sample grids; 0 is never."""
    checkpoint_every: Natural = 1000
    """Steps between checkpoints; 0 is never."""
    checkpoint_minutes: Amount = 10.0
    """Also save when the last checkpoint is this old; 0 is never."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints stay, besides the best."""
    eval_every: Natural = 0
    """Steps between scores of the averaged generator; 0 is never."""
    eval_count: Count = 2000
    """How many images, real and generated, make a score."""
    features: str = "builtin"
    """The features behind a score: builtin, dinov2, inception, or an .onnx or .keras file."""
    test_data: str | None = None
    """Held-out images, whose losses are logged too."""
    noise_scale: bool = False
    """Log the gradient noise scale, a guide to the batch size."""
    profile: bool = False
    """Log how a step divides into input, compute, exchange and apply."""
    dry_run: bool = False
    """Check the settings and the data, print the plan, and write nothing."""

    def with_defaults(self, **values: Any) -> Self:
        """A copy in which those of these fields that are None have these values."""
        return replace(self, **{name: value for name, value in values.items() if getattr(self, name) is None})


# These belong to one invocation, and are not stored with the run.
TRANSIENT = frozenset({"config", "out", "workers", "stop_at", "minutes", "dry_run", "parallel", "eager", "profile"})
# These describe a machine. They are stored, and a resumed run does not inherit them.
MACHINE = frozenset({"comm", "device", "tpu", "precision", "micro_batch", "timeout", "compress"})
# These may change on resume. The data's path may too, since its fingerprint is compared instead.
ADJUSTABLE = (
    TRANSIENT
    | MACHINE
    | {"steps", "epochs", "sync", "bitwise", "init_from", "skip_bad", "noise_scale", "test_data", "features"}
    | {"log_every", "sample_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"}
    | {"eval_every", "eval_count"}
)
# Two ways to say one thing: giving either hides the other in the layers below.
RIVALS = (("steps", "epochs"), ("ema_half_life", "ema_decay"), ("data", "data_a"), ("data", "data_b"))


@dataclass(frozen=True, kw_only=True)
class AdversarialSettings(Settings):
    """The settings of a generator that plays against one discriminator."""

    latent_size: Count = 100
    """The length of z."""
    loss: Literal["gan", "lsgan", "hinge", "wgan-gp", "wgan-lp", "dragan", "rpgan"] = "gan"
    """gan, lsgan, hinge, wgan-gp, wgan-lp, dragan or rpgan."""
    updates: Literal["simultaneous", "alternating"] | None = None
    """simultaneous: G and D from one forward pass. alternating: D first, as --n-critic above 1 implies."""
    n_critic: Count = 1
    """Updates of D for each one of G."""
    lr_g: Amount | None = None
    """G's learning rate. Default: the preset's, or 2e-4."""
    lr_d: Amount | None = None
    """D's learning rate. Default: the preset's, or 2e-4."""
    beta1: Fraction = 0.5
    """Adam's first decay."""
    beta2: Fraction = 0.999
    """Adam's second decay."""
    penalty_weight: Amount = 10.0
    """The weight of the gradient penalty in wgan-gp, wgan-lp and dragan."""
    r1: Amount = 0.0
    """Gamma of the gradient penalty at real images."""
    r2: Amount = 0.0
    """Gamma of the gradient penalty at generated images."""
    lazy_every: Count = 1
    """Apply R1 and R2 only every so many steps, at that many times the weight."""
    spectral_norm: bool = False
    """Normalise the weights of D (in biggan, of G too) by their largest singular value."""
    clip_norm: Amount = 0.0
    """Clip each network's gradient to this global norm, after the exchange; 0 is never."""
    augment: tuple[Literal["color", "translation", "cutout"], ...] = ()
    """Differentiable augmentation of all that D sees: any of color,translation,cutout."""
