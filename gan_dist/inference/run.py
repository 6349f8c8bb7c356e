"""The public class for using a trained model."""

import html
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from PIL import Image

from gan_dist.data.images.coding import PLAIN, Coding, Mask
from gan_dist.data.images.decode import Unreadable, flatten, parse_colour, to_8_bits, to_array, to_image
from gan_dist.data.images.values import Values
from gan_dist.data.sources.arrays import inline
from gan_dist.data.spec import Domain
from gan_dist.errors import UsageError
from gan_dist.hub import BACKBONE
from gan_dist.inference.directions import edited
from gan_dist.inference.latents import as_arrays, of_arrays, read
from gan_dist.inference.options import files_of
from gan_dist.inference.projection import Projector
from gan_dist.inference.scoring import evaluate_run
from gan_dist.inference.trained import Latent, Trained
from gan_dist.output.page import embedded
from gan_dist.output.pictures import MOST_SAMPLE_PIXELS, square_grid
from gan_dist.protocol import registry
from gan_dist.run_storage.folder import RunFolder
from gan_dist.runtime.keras_config import stock_keras
from gan_dist.settings.schema import Samples, Seed, Truncation


class Run:
    """A trained model with its EMA weights, in float32, as `gan_dist.load` returns it. Images are uint8 arrays.

    A run trained on data of more than 8 bits also accepts images in that data's unit, and returns them in it with
    `native`. Masks are passed and returned as class numbers, or as colours if the training masks had no numbers.
    """

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self.step: int = trained.step
        self.classes: list[str] = trained.classes
        self.settings: Any = trained.settings
        self.networks: dict[str, keras.Layer] = trained.networks

    def generate(
        self,
        count: int = 1,
        *,
        seed: int | Sequence[int] | np.ndarray = 0,
        label: int | str | None = None,
        truncation: float = 1.0,
        native: bool = False,
        latents: Any = None,
        edit: Mapping[int, float] | None = None,
    ) -> np.ndarray:
        """Generate images [count, height, width, channels]. Image i depends only on the seed `seed` + i.

        `seed` may also be a list of seeds. `latents` replaces `count` and `seed`: it is an array of z or w, a dict from
        the methods `latents` or `project`, or a file. `edit` moves the latents along principal directions: {3: 2.0}
        moves two standard deviations along direction 3.
        """
        chosen = self._chosen(count, seed, label, truncation, latents)
        if edit:
            chosen = edited(self._trained, list(self._trained.settle(chosen)), edit)
        return _returned(np.array(list(self._trained.draw_all(chosen))), self._trained.coding, native)

    def latents(
        self,
        count: int = 1,
        *,
        seed: int | Sequence[int] | np.ndarray = 0,
        label: int | str | None = None,
        truncation: float = 1.0,
    ) -> dict[str, np.ndarray]:
        """The latents that `generate` uses with these arguments.

        The dict has "w" [count, layers, length] if the model has styles, or else "z".
        """
        return as_arrays(self._trained, list(self._trained.settle(self._chosen(count, seed, label, truncation))))

    def project(
        self,
        images: Sequence[np.ndarray] | np.ndarray,
        *,
        steps: int = 1000,
        label: int | str | None = None,
        per_layer: bool = True,
        backbone: str = BACKBONE,
    ) -> dict[str, np.ndarray]:
        """Find latents that generate these images, as `gan-dist project` does.

        The images must have the run's size. Returns a dict that `generate` accepts as `latents`.
        """
        _check(steps, Samples, "steps")
        domain = self._trained.model.data_spec.domains[-1]
        levels = [self._levels(image, domain) for image in images]
        if {one.shape[:2] for one in levels} != {domain.shape[:2]}:
            raise UsageError(f"Give a list of images of {domain.width}x{domain.height}, or use `gan-dist project`.")
        targets = np.array([domain.coding.to_floats(one, domain.channels) for one in levels])
        projector = Projector(self._trained, backbone, steps, per_layer, label)
        batches = np.split(targets, range(projector.batch_size, len(targets), projector.batch_size))
        return as_arrays(self._trained, [latent for batch in batches for latent in projector(batch)])

    def _chosen(
        self, count: int, seed: Any, label: int | str | None, truncation: float, latents: Any = None
    ) -> list[Latent]:
        _check(count, Samples, "count")
        _check(truncation, Truncation, "truncation")
        if latents is not None:
            if count != 1 or np.ndim(seed) or seed:
                raise UsageError("latents takes the place of count and seed. Leave those out.")
            if isinstance(latents, str | os.PathLike):
                return [one for path in files_of([latents]) for one in read(self._trained, path, label, truncation)]
            return of_arrays(self._trained, latents, label, truncation, "latents")
        seeds = list(seed) if np.ndim(seed) else range(seed, seed + count)
        if not seeds or count not in (1, len(seeds)) or not all(isinstance(one, int | np.integer) for one in seeds):
            raise UsageError("A list of seeds holds whole numbers, one for each image. Leave out count.")
        for one in (min(seeds), max(seeds)) if np.ndim(seed) else [seed]:
            _check(one, Seed, "seed")
        return self._trained.of_seeds(list(map(int, seeds)), label, truncation)

    def translate(
        self,
        image: np.ndarray,
        direction: str | None = None,
        *,
        own_statistics: bool | None = None,
        native: bool = False,
    ) -> np.ndarray:
        """Translate one image, [height, width] or [height, width, channels], of any size.

        `direction` is "a2b" or "b2a". It defaults to a2b, or to the direction learnt from pairs or held in a .pth file.
        With `own_statistics`, batch norm uses the image's statistics in place of the running ones. That is the
        default for published weights. An upscaler also takes uint16 and grey with alpha, and returns what it was given.
        """
        self._trained.require("translate")
        if self._trained.keeps_kind:
            image = np.atleast_3d(image)
            if image.dtype not in (np.uint8, np.uint16) or image.ndim != 3 or image.shape[2] > 4 or not image.size:
                raise UsageError(
                    f"An image is uint8 or uint16 [height, width, 1 to 4], not {image.dtype} {list(image.shape)}."
                )
            return self._trained.translate(image, direction, own_statistics)
        given, made = self._trained.model.data_spec.sides(self._trained.direction(direction))
        levels = self._trained.translate(self._levels(image, given), direction, own_statistics)
        return _returned(levels, made.coding, native)

    def reconstruct(self, image: np.ndarray, *, native: bool = False) -> np.ndarray:
        """Encode one image, and generate it again from its latent. Only an autoencoder takes any size."""
        levels = self._trained.reconstruct(self._levels(image, self._trained.model.data_spec.domains[-1]))
        return _returned(levels, self._trained.coding, native)

    def evaluate(self, data: Any = None, **options: Any) -> dict[str, Any]:
        """Score the run against real images, and return the dict that `gan-dist evaluate --json` prints.

        `data` is a path or an array, by default the training data. The keywords are the command's flags.
        """
        options["data"] = inline.stored(data) if inline.is_inline(data) else data
        with stock_keras():
            return evaluate_run(self._trained, {name: x for name, x in options.items() if x is not None}).as_json()

    def _levels(self, image: np.ndarray, domain: Domain) -> np.ndarray:
        image, background, is_plain = (
            np.atleast_3d(image),
            parse_colour(self.settings.background),
            domain.coding == PLAIN,
        )
        has_numbers = image.dtype == np.uint8 if is_plain else image.dtype.kind in "buif" and np.isfinite(image).all()
        if not has_numbers or image.ndim != 3 or image.shape[2] not in (1, 3, 4) or not image.size:
            kind = "uint8" if is_plain else "finite numbers"
            raise UsageError(f"An image is {kind} [height, width, 1, 3 or 4], not {image.dtype} {list(image.shape)}.")
        if is_plain:
            return to_array(flatten(to_image(image), background, domain.has_alpha).image)
        if not self.settings.clip_values:
            domain.coding.check_range(Values.of_array(image), "This image")
        try:
            return domain.coding.of_values(Values.of_array(image), background)
        except Unreadable as problem:
            raise UsageError(f"This image does not fit the run: {problem}.") from None

    def __repr__(self) -> str:
        height, width, channels = self._trained.model.data_spec.shape
        return f"<Run of {registry.short_name(self.settings.model)}, {width}x{height}x{channels}, at step {self.step}>"

    def _repr_html_(self) -> str:
        sample = RunFolder.around(self._trained.checkpoint.path).sample_path(self.step)
        picture = ""
        if sample.exists():
            picture = embedded(Image.open(sample))
        elif "generate" in self._trained.model.abilities:
            drawn = self._trained.draw_all(map(self._trained.of_seed, range(16)))
            picture = embedded(
                to_image(square_grid(np.array(list(map(self._trained.shown, drawn))), MOST_SAMPLE_PIXELS))
            )
        caption = f"<p>{html.escape(repr(self)[1:-1])}</p>"
        return f'{caption}<img alt="samples" src="{picture}">' if picture else caption


def _check(value: Any, kind: Any, name: str) -> None:
    typing.get_args(kind)[1].check(value, name)


def _returned(levels: np.ndarray, coding: Coding, native: bool) -> np.ndarray:
    return coding.to_native(levels) if native or isinstance(coding, Mask) else to_8_bits(levels)
