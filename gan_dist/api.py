"""The public functions of the library."""

import os
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from gan_dist import console
from gan_dist.data.sources.arrays import inline
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.supervision import signals, spawning
from gan_dist.distributed.supervision.failure import end_job_on_uncaught_errors
from gan_dist.errors import Failure, UsageError, explained
from gan_dist.inference.run import Run
from gan_dist.inference.trained import open_trained
from gan_dist.job import launch, relay
from gan_dist.job.request import Request
from gan_dist.job.user_callbacks import Callback, UserCallbacks
from gan_dist.protocol import registry
from gan_dist.protocol.model import Model
from gan_dist.settings.flags import as_flags
from gan_dist.settings.schema import declarations
from gan_dist.settings.training import PairedSettings


@explained()
def fit(
    model: str | os.PathLike[str] | type[Model] | None = None, *, callbacks: Sequence[Callback] = (), **settings: Any
) -> Path:
    """Train a model as `gan-dist train` does, and return the run folder.

    The keywords are that command's flags, with underscores. `data` may also be an array, with the labels given as
    `labels` or as `data=(images, labels)`. A mistake in the settings or the input raises `UsageError`. After a stop
    signal, the run is saved and `SystemExit` is raised, or in a notebook `KeyboardInterrupt`.
    """
    model_class = model if isinstance(model, type) else None
    if model_class and not issubclass(model_class, Model):
        raise TypeError(f"model must be a name, a file or a subclass of gan_dist.Model, not {model!r}")
    settings["model"] = registry.CLASS_PREFIX + model_class.__name__ if model_class else model
    given = {name: value for name, value in settings.items() if value is not None}
    if inline.is_inline(given.get("data")) and "labels" in given:
        given["data"] = (given["data"], given.pop("labels"))
    data = [name for name, declared in declarations(PairedSettings).items() if declared.names_data]
    given |= {name: inline.stored(given[name]) for name in data if inline.is_inline(given.get(name))}
    if not all(hasattr(callback, "on_log") for callback in callbacks):
        raise TypeError(f"callbacks must be instances of gan_dist.Callback, not {callbacks!r}")
    try:
        return _fit(given, model_class, UserCallbacks(callbacks, model_class))
    except SystemExit:
        if console.in_notebook():
            raise KeyboardInterrupt("The run is saved, and the same call resumes it.") from None
        raise


def _fit(given: dict[str, Any], model_class: type[Model] | None, user_callbacks: UserCallbacks) -> Path:
    stop = threading.Event()
    request = Request(lambda schema, strict: given, model_class)
    with signals.deferred(stop, *signals.WARNING):
        if not (workers := request.ranks_to_start()):
            return launch.train(request, stop, user_callbacks)
        with tempfile.TemporaryDirectory() as scratch:
            listener, env = relay.Listener(Path(scratch), user_callbacks), {relay.FOLDER: scratch}
            status = spawning.train_locally(workers, as_flags(given), stop, listener.poll, listener.output, **env)
    if status == signals.REQUEUE_STATUS:
        raise SystemExit(status)
    if status:
        raise (UsageError if status == UsageError.status else Failure)(
            "The workers have stopped; their message is above."
        )
    return Path(request.general()["out"]).expanduser()


@explained()
def load(
    run: str | os.PathLike[str],
    *,
    checkpoint: str | int = "last",
    model: type[Model] | None = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    trust_code: bool = False,
) -> Run:
    """Open a trained model from a run folder, a backup's URL, a checkpoint file, or a published .pkl or .pth.

    `checkpoint` is "last", "best" or a step. Pass `model` only if the run was trained by giving `fit` a class.
    `trust_code` executes the model's Python code in a run that you have not trained on this machine.
    """
    return Run(open_trained(os.fspath(run), checkpoint, model, device, trust_code))


def current_rank() -> int:
    """This process's rank in the job, from 0. The first call joins the job, so make it before using TensorFlow."""
    return _cluster().rank


def current_cluster_size() -> int:
    """The number of processes (ranks) in the job."""
    return _cluster().size


def broadcast_variables(variables: Iterable[Any], root_rank: int = 0) -> None:
    """Give these Keras or TensorFlow variables, on every rank, the values that they have on `root_rank`."""
    cluster = _cluster()
    if not 0 <= root_rank < cluster.size:
        raise ValueError(f"root_rank must be from 0 to {cluster.size - 1}, not {root_rank}")
    cluster.broadcast_variables(variables, root_rank)


def _cluster() -> Cluster:
    end_job_on_uncaught_errors()
    return join.current()
