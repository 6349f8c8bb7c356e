"""A lower bound on a run's memory, which refuses an absurd size before anything is decoded or allocated.

`planning.py` fits the runs that pass into memory.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gan_dist.data.loading.patches import VISITS_HELD
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.protocol.building import build_model, completed
from gan_dist.protocol.model import Model, batches_of
from gan_dist.protocol.variables import layers_of
from gan_dist.runtime import chunked, hardware
from gan_dist.runtime.launcher import detect
from gan_dist.settings.training import PairedSettings, Settings

MOST_PASSES = 4096
"""The limit on gradient accumulation passes, each of which is a call in the step's graph."""
_COPIES_A_RANK = 5
"""A weight, Adam's two moments, and its gradient before and after the all-reduce."""
_BATCHES_HELD = 3
"""One is used while the next are read."""


def planned_ranks(settings: Settings, cluster: Cluster) -> int:
    """How many ranks this process stands for: all of them in a dry run of --workers, and otherwise 1."""
    return settings.workers or 1 if cluster.size == 1 else 1


def share_of(settings: Settings, cluster: Cluster) -> int:
    """The most samples of a batch that one worker takes."""
    assert settings.group_size
    workers = cluster.workers * planned_ranks(settings, cluster)
    return math.ceil(settings.batch_size // settings.group_size / workers) * settings.group_size


def batch_bytes(model: Model, cluster: Cluster) -> int:
    """What a worker holds of real images."""
    sample = sum(math.prod(d.stored_shape) * np.dtype(d.coding.level_type).itemsize for d in model.data_spec.domains)
    s = model.settings
    patches = VISITS_HELD * (s.patches_per_image or 0) if s.stream else 0
    return (_BATCHES_HELD * batches_of(model) + patches) * share_of(s, cluster) * sample


def most_samples(model: Model) -> float:
    """More samples than this certainly do not fit in one pass."""
    return chunked.memory() / max(1, 2 * _activations(model))


def check_passes(share: int, held: int) -> None:
    if share / held > MOST_PASSES:
        raise UsageError(
            f"A worker would take its {share:,} samples in more than {MOST_PASSES} passes of {held}. "
            "Give a smaller --batch-size, or more workers."
        )


def check_memory(model_class: type[Model], draft: Settings, cluster: Cluster) -> None:
    """Refuse what cannot fit on this host, however the batch is divided."""
    assert draft.group_size
    share = share_of(draft, cluster)
    check_passes(share, draft.group_size if draft.bitwise else draft.micro_batch or share)
    grey = dict(channels=1) | (dict(input_channels=draft.channels or 1) if isinstance(draft, PairedSettings) else {})
    try:
        # In a graph, variables have shapes but allocate no values.
        with tf.Graph().as_default(), tf.variable_creator_scope(_without_initialiser):
            model = build_model(
                model_class, completed(model_class, draft.with_defaults(**grey), 2, cluster.accelerated), 2
            )
            weights = sum(
                _elements(v) for layer in (*model.networks.values(), *model.state.values()) for v in layer.weights
            )
            trained = sum(_elements(v) for network in model.networks.values() for v in network.trainable_weights)
            activations, needed = _activations(model), batch_bytes(model, cluster)
    except Exception:  # the model needs data or eager execution, so only the plan will check it
        return
    if not cluster.accelerated:
        needed += 4 * (weights + (_COPIES_A_RANK - 1) * trained) + 2 * activations
    ranks = detect().local_size * planned_ranks(draft, cluster)
    if (needed := ranks * needed + 4 * weights) > (there := hardware.memory()):
        raise UsageError(
            f"This needs at least {needed / 2**30:,.1f} GiB, and the machine has {there / 2**30:.1f}: {ranks} x "
            f"{weights:,} weights and a batch of {share:,}. Give smaller networks, --image-size or --batch-size."
        )


def _without_initialiser(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Tracing the initialisers would take as long as the rest of the build."""
    if callable(options["initial_value"]) and options["shape"] is not None and options["dtype"]:
        options["initial_value"] = tf.raw_ops.Placeholder(dtype=options["dtype"], shape=options["shape"])
    return create(**options)


def _elements(variable: keras.Variable) -> int:
    return math.prod(variable.shape)


def _activations(model: Model) -> int:
    """Activations per sample in one pass through every network. Backprop keeps each weighted layer's output."""
    made = (
        getattr(layer, "output", None)
        for layer in layers_of(model.networks).values()
        if layer.weights and not isinstance(layer, keras.Model)
    )
    return sum(math.prod(side or 1 for side in x.shape[1:]) for x in made if isinstance(x, keras.KerasTensor))
