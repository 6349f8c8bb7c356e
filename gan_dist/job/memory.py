"""A lower bound on a run's memory, from the shapes of its networks, before anything is decoded or allocated."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from gan_dist.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.protocol.building import build_model, completed
from gan_dist.protocol.model import Model, draws_of
from gan_dist.protocol.variables import layers_of
from gan_dist.runtime import hardware
from gan_dist.runtime.launcher import detect
from gan_dist.settings.training import PairedSettings, Settings

MOST_PASSES = 4096
"""The limit on gradient accumulation passes, each of which is a call in the step's graph."""
_COPIES_A_RANK = 5
"""A weight, Adam's two moments, and its gradient before and after the all-reduce."""
_COPIES_TO_SAVE = 6


def planned_ranks(settings: Settings, cluster: Cluster) -> int:
    """How many ranks this process stands for: all of them in a dry run of --workers, and otherwise 1."""
    return settings.workers or 1 if cluster.size == 1 else 1


def check_memory(model_class: type[Model], draft: Settings, cluster: Cluster, planned: int) -> None:
    """Refuse what cannot fit on this host. `planned` is how many ranks this process stands for."""
    assert draft.group_size
    share = math.ceil(draft.batch_size // draft.group_size / (cluster.workers * planned)) * draft.group_size
    held = min(share, draft.group_size if draft.bitwise else draft.micro_batch or share)
    if share / held > MOST_PASSES:
        raise UsageError(
            f"A worker would take its {share:,} samples in more than {MOST_PASSES} passes of {held}. "
            "Give a smaller --batch-size, or more workers."
        )
    grey = dict(channels=1, input_channels=1) if isinstance(draft, PairedSettings) else dict(channels=1)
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
            activations, draws = _activations(model), draws_of(model)
    except Exception:  # the model needs data or eager execution; a real fault shows when it is built for training
        return
    pixels = sum(math.prod(domain.stored_shape) for domain in model.data_spec.domains)
    a_rank = 2 * draws * share * pixels  # one batch is read while another is used
    if not cluster.accelerated:  # an accelerator reports its own out-of-memory error
        a_rank += 4 * (weights + (_COPIES_A_RANK - 1) * trained)
        a_rank += held * activations * (4 if draft.precision == "float32" else 2)
    ranks = detect().local_size * planned
    needed, there = ranks * a_rank + 4 * _COPIES_TO_SAVE * trained * cluster.is_chief, hardware.memory()
    if needed > there:
        raise UsageError(
            f"This needs at least {needed / 2**30:,.1f} GiB, and the machine has {there / 2**30:.1f}: {ranks} x "
            f"{weights:,} weights and {held:,} samples at once. Give smaller networks or a smaller --image-size, "
            "or a smaller --batch-size or --micro-batch."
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
