"""Train GANs on many workers, with a result that does not depend on the cluster.

The public names are these, and those of `models`, `nn`, `optimizers` and `callbacks`; docs/api.md lists them.
They load on first use, so that a command can answer --help without TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "1.1.0"
__path__.append(f"{__path__[0]}/commands")  # for `python -m gan_dist.train` and the like

if TYPE_CHECKING:
    from gan_dist.api import broadcast_variables, current_cluster_size, current_rank, fit, load
    from gan_dist.errors import UsageError
    from gan_dist.inference.run import Run
    from gan_dist.job.user_callbacks import Callback
    from gan_dist.protocol.adversarial import AdversarialModel
    from gan_dist.protocol.adversary import Adversary
    from gan_dist.protocol.augmentation import Augmentation
    from gan_dist.protocol.model import Batch, Model, Optimizer, Phase
    from gan_dist.settings.restoration import RestorationSettings
    from gan_dist.settings.schema import setting
    from gan_dist.settings.training import AdversarialSettings, AugmentSettings, PairedSettings, Settings

__all__ = [
    "AdversarialModel",
    "AdversarialSettings",
    "Adversary",
    "AugmentSettings",
    "Augmentation",
    "Batch",
    "Callback",
    "Model",
    "Optimizer",
    "PairedSettings",
    "Phase",
    "RestorationSettings",
    "Run",
    "Settings",
    "UsageError",
    "broadcast_variables",
    "current_cluster_size",
    "current_rank",
    "fit",
    "load",
    "setting",
]
_HOMES = (
    "errors",
    "settings.schema",
    "settings.training",
    "settings.restoration",
    "protocol.model",
    "protocol.augmentation",
    "protocol.adversarial",
    "inference.run",
    "job.user_callbacks",
    "api",
)


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "models", "nn", "optimizers"):
        return importlib.import_module(f"gan_dist.{name}")
    if name in __all__:
        importlib.import_module("gan_dist.runtime.quiet").import_tensorflow()
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"gan_dist.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'gan_dist' has no attribute {name!r}")
