"""How a program observes its run: through its own callbacks, and in a notebook through a progress bar and samples."""

import html
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gan_dist import console
from gan_dist.errors import UsageError

if TYPE_CHECKING:
    from gan_dist.inference.run import Run
    from gan_dist.run_storage.checkpoint import Checkpoint

_RESERVED = ("step", "images", "seconds", "images_per_second")


class Callback:
    """Subclass this, and pass an instance to `fit`. An exception in a callback becomes a warning."""

    _wants_stop = False

    def on_log(self, step: int, values: dict[str, float]) -> None:
        """Called with each line of metrics.jsonl."""

    def on_sample(self, step: int, path: Path) -> None:
        """Called with the path of each sample grid."""

    def on_measure(self, step: int, run: "Run") -> Mapping[str, float] | None:
        """Called with the EMA networks at each step that has samples. The result is added to that step's log line."""
        return None

    def request_stop(self) -> None:
        """Have all ranks save and pause, within the next few steps."""
        self._wants_stop = True


class UserCallbacks:
    """Hands events, which are plain JSON, to callbacks."""

    def __init__(self, callbacks: Sequence[Callback] = (), model_class: Any = None) -> None:
        self._callbacks, self._failed, self._model_class = list(callbacks), set[int](), model_class
        self._view = _NotebookView() if console.in_notebook() else None
        self._callbacks += [self._view] if self._view else []
        self._stopping = False
        self.measures = any(map(_measures, callbacks))
        """Whether any callback defines `on_measure`."""

    def tell(self, event: dict[str, Any]) -> None:
        if "steps" in event and self._view:
            self._view.pace = console.Pace(event["steps"], event["minutes"])
        if "values" in event:
            self._each(lambda callback: callback.on_log(event["step"], dict(event["values"])))
        elif "sample" in event:
            step, path = event["step"], Path(event["sample"])
            self._each(lambda callback: callback.on_sample(step, path) if hasattr(callback, "on_sample") else None)

    def measure(self, checkpoint: "Checkpoint") -> dict[str, float]:
        """Gather the values of the callbacks' `on_measure`. `checkpoint` need not be on the disk."""
        from gan_dist.inference.run import Run
        from gan_dist.inference.trained import Trained
        from gan_dist.protocol import registry, trust
        from gan_dist.run_storage.folder import RunFolder

        if self._model_class is None:
            model, folder = checkpoint.record.settings["model"], RunFolder.around(checkpoint.path)
            model = trust.named(Path(model), folder) if registry.is_file(model) else model  # the file that the job runs
            self._model_class = registry.find(model)
        run, values = Run(Trained(checkpoint, self._model_class, "auto")), dict[str, float]()

        def ask(callback: Callback) -> None:
            own = (callback.on_measure(run.step, run) if _measures(callback) else None) or {}
            if taken := own.keys() & _RESERVED:
                raise UsageError(f"the log has a value of its own named {min(taken)}.")
            values.update({str(name): float(value) for name, value in own.items() if math.isfinite(value)})

        self._each(ask)
        return values

    def wants_stop(self) -> bool:
        """Whether a callback has asked to stop. Its request is cleared, so that it can be reused in another run."""
        for callback in self._callbacks:
            if getattr(callback, "_wants_stop", False):
                callback._wants_stop, self._stopping = False, True
        return self._stopping

    def _each(self, call: Callable[[Callback], object]) -> None:
        for index, callback in enumerate(self._callbacks):
            try:
                call(callback)
            except Exception as error:
                if index not in self._failed:
                    self._failed.add(index)
                    console.warn_of(f"the callback {type(callback).__name__}", error)


def _measures(callback: Callback) -> bool:
    return getattr(type(callback), "on_measure", Callback.on_measure) is not Callback.on_measure


class _NotebookView(Callback):
    def __init__(self) -> None:
        self.pace, self._handles = console.Pace(0), dict[str, Any]()

    def on_log(self, step: int, values: dict[str, float]) -> None:
        text = f"{step}/{self.pace.total}  {self.pace.left(step)}  {console.rate_and_losses(values)}"
        bar = f'<progress value="{step}" max="{self.pace.total}"></progress> <code>{html.escape(text)}</code>'
        self._show("progress", {"text/html": bar, "text/plain": text})

    def on_sample(self, step: int, path: Path) -> None:
        self._show("samples", {"image/png": path.read_bytes(), "text/plain": str(path)})

    def _show(self, name: str, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if name in self._handles:
            self._handles[name].update(bundle, raw=True)
        else:
            self._handles[name] = display(bundle, raw=True, display_id=True)
