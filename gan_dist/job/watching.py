"""What a program sees of its run: its own callbacks, and in a notebook the progress and the samples."""

import html
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gan_dist import console

EVENTS = "GAN_DIST_EVENTS"
"""In the environment of ranks that `fit` has started: the file through which rank 0 tells it what happens."""


class Callback:
    """Subclass this, and pass it to `fit`. An exception in it is a warning."""

    def on_log(self, step: int, values: dict[str, float]) -> None:
        """With each line of metrics.jsonl."""

    def on_sample(self, step: int, path: Path) -> None:
        """With the file of each sample grid."""


class Audience:
    """Hands events, which are plain JSON, to callbacks."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks, self._failed = list(callbacks), set[int]()
        self._view = _NotebookView() if console.in_notebook() else None
        self._callbacks += [self._view] if self._view else []

    def tell(self, event: dict[str, Any]) -> None:
        if "steps" in event and self._view:
            self._view.pace = console.Pace(event["steps"], event["minutes"])
        for index, callback in enumerate(self._callbacks):
            try:
                if "values" in event:
                    callback.on_log(event["step"], dict(event["values"]))
                elif "sample" in event and hasattr(callback, "on_sample"):
                    callback.on_sample(event["step"], Path(event["sample"]))
            except Exception as error:
                if index not in self._failed:
                    self._failed.add(index)
                    console.warn_of(f"the callback {type(callback).__name__}", error)


class Relay(Audience):
    """For rank 0, when the callbacks are in the process that started it."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def tell(self, event: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            print(json.dumps(event), file=file)


class Follower:
    """The other end of a `Relay`. A notebook shows only what its own process prints, so there it passes that on too."""

    def __init__(self, folder: Path, audience: Audience) -> None:
        self.events, self.output = folder / "events", folder / "output" if console.in_notebook() else None
        self._audience, self._read = audience, dict[Path, int]()

    def poll(self) -> None:
        for line in self._new_lines(self.output) if self.output else ():
            sys.stdout.write("" if line.startswith("training [") else line)
        for line in self._new_lines(self.events):
            self._audience.tell(json.loads(line))

    def _new_lines(self, path: Path) -> list[str]:
        if not path.exists():
            return []
        with path.open("rb") as file:
            file.seek(start := self._read.get(path, 0))
            whole = b"".join(line for line in file if line.endswith(b"\n"))
        self._read[path] = start + len(whole)
        return whole.decode(errors="replace").splitlines(keepends=True)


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
