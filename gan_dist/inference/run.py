"""A trained model, as the library's users see it."""

import html
import typing
from typing import Any

import keras
import numpy as np
from PIL import Image

from gan_dist.data.arrays import inline
from gan_dist.data.decode import to_image
from gan_dist.inference.scoring import evaluate_run
from gan_dist.inference.trained import Trained
from gan_dist.output.folder import RunFolder
from gan_dist.output.pictures import square_grid
from gan_dist.output.report import embedded
from gan_dist.protocol import registry
from gan_dist.runtime.keras_config import stock_keras
from gan_dist.settings.schema import Samples, Seed, Truncation


class Run:
    """The averaged weights of a run, in float32. `gan_dist.load` makes one. Images are uint8."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self.step: int = trained.step
        self.classes: list[str] = trained.classes
        self.settings: Any = trained.settings
        self.networks: dict[str, keras.Layer] = trained.networks

    def generate(
        self, count: int = 1, *, seed: int = 0, label: int | str | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """[count, height, width, channels]. Image i has the seed `seed` + i, and depends on nothing else."""
        for name, value, kind in (
            ("count", count, Samples),
            ("seed", seed, Seed),
            ("truncation", truncation, Truncation),
        ):
            typing.get_args(kind)[1].check(value, name)
        return np.array([self._trained.draw(one, label, truncation) for one in range(seed, seed + count)])

    def translate(self, image: np.ndarray, direction: str | None = None, *, own_statistics: bool = False) -> np.ndarray:
        """One image [height, width] or [height, width, channels] of any size: a2b, or as learnt from pairs.

        With `own_statistics`, batch norm uses the image's statistics in place of the running ones.
        """
        return self._trained.translate(image, direction, own_statistics)

    def reconstruct(self, image: np.ndarray) -> np.ndarray:
        """One image of the run's size, encoded and drawn again."""
        return self._trained.reconstruct(image)

    def evaluate(self, data: Any = None, **options: Any) -> dict[str, Any]:
        """What `gan-dist evaluate --json` prints. `data` may be an array too, and the keywords are the flags."""
        options["data"] = inline.stored(data) if inline.is_inline(data) else data
        with stock_keras():
            return evaluate_run(self._trained, {name: x for name, x in options.items() if x is not None}).as_json()

    def __repr__(self) -> str:
        height, width, channels = self._trained.model.data_spec.shape
        return f"<Run of {registry.short_name(self.settings.model)}, {width}x{height}x{channels}, at step {self.step}>"

    def _repr_html_(self) -> str:
        sample = RunFolder.around(self._trained.checkpoint.path).sample_path(self.step)
        picture = ""
        if sample.exists():
            picture = embedded(Image.open(sample))
        elif "generate" in self._trained.model.abilities:
            picture = embedded(to_image(square_grid(self.generate(16))))
        return f"<p>{html.escape(repr(self)[1:-1])}</p>" + f'<img alt="samples" src="{picture}">' * bool(picture)
