"""The least memory that a run needs, from the shapes of its networks, before anything is decoded or allocated."""

import math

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
"""Each is a call in the step's graph."""
_COPIES_A_RANK = 5
"""A weight, its two moments, and its gradient before and after the exchange."""
_COPIES_TO_SAVE = 6


def planned_ranks(settings: Settings, cluster: Cluster) -> int:
    """Above 1 in a dry run of --workers, where this process stands for all."""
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
        with tf.Graph().as_default():  # in which variables have shapes and no values
            model = build_model(
                model_class, completed(model_class, draft.with_defaults(**grey), 2, cluster.accelerated), 2
            )
            weights = sum(
                _elements(v) for layer in (*model.networks.values(), *model.state.values()) for v in layer.weights
            )
            trained = sum(_elements(v) for network in model.networks.values() for v in network.trainable_weights)
            activations, draws = _activations(model), draws_of(model)
    except Exception:  # it needs the data or eager execution; if it is at fault, building it for training says so
        return
    pixels = sum(math.prod(domain.stored_shape) for domain in model.data_spec.domains)
    a_rank = 2 * draws * share * pixels  # one batch is read while another is used
    if not cluster.accelerated:  # a device that runs out says so itself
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


def _elements(variable: keras.Variable) -> int:
    return math.prod(variable.shape)


def _activations(model: Model) -> int:
    """A sample's, in one pass through every network. The backward pass needs what each layer with weights has made."""
    made = (
        getattr(layer, "output", None)
        for layer in layers_of(model.networks).values()
        if layer.weights and not isinstance(layer, keras.Model)
    )
    return sum(math.prod(side or 1 for side in x.shape[1:]) for x in made if isinstance(x, keras.KerasTensor))
