"""Find the latent that draws each image, and write NAME.npz with what it draws, NAME.png. A rerun skips what is done.

Images are cropped and resized as the training data was. `generate --latents NAME.npz` draws the result again.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gan_dist import cli, console, ownership
from gan_dist.hub import BACKBONE
from gan_dist.inference.options import PictureOptions
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Samples, declare

if TYPE_CHECKING:
    import numpy as np

    from gan_dist.inference.folders import Task


@dataclass(frozen=True, kw_only=True)
class Options(PictureOptions):
    steps: Samples = 1000
    """Optimisation steps for each image."""
    batch_size: Samples | None = None
    """Images that are searched together, in chunks that fit the memory. Default: 16, and fewer above 128 pixels."""
    per_layer: bool = True
    """For a model with styles: project into W+, a w for each layer, which fits better. --no-per-layer stays in W."""
    label: str | None = declare(None, aliases=("--class",))
    """For a conditional run: the images' class. Default: for each, that of the nearest of some random images."""
    crop: str | None = None
    """center, pad, stretch, face or a number of pixels. Default: as in training."""
    backbone: str = BACKBONE
    """The ResNet whose features are compared besides the pixels: a name on Hugging Face, a file, or none."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, "project", argv, ["run", "input"])
    run = options.load()
    import numpy as np

    from gan_dist.data.images import crop
    from gan_dist.data.images.decode import LeftOut
    from gan_dist.inference import latents
    from gan_dist.inference.folders import Results, fitted, written_as
    from gan_dist.inference.projection import Projector

    run.require("generate")
    rule, domain, mark = options.crop or run.settings.crop, run.model.data_spec.domains[-1], ownership.mark("project")
    crop.check_rule(rule)
    source = options.inputs(run, -1, rule, written := written_as(run.coding, options.native))
    search = (options.backbone, options.steps, options.per_layer, options.label)
    projector = Projector(run, *search)
    recipe = f"project {rule} {search} {run.checkpoint.checksum}"
    results = Results(source, Path(options.out).expanduser(), recipe, written)

    def targets() -> Iterator[tuple["Task", "np.ndarray"]]:
        for task in results.due(lambda path: path.with_suffix(".npz").exists()):
            with results.trying(task.number):
                if (file := task.path.with_suffix(".npz")).exists() and not ownership.has_text(file, mark):
                    raise LeftOut(f"{file} is in the way, and `project` did not write it. Move it, or change --out")
                yield task, run.coding.to_floats(fitted(source, domain, task.number), domain.channels)

    size, due, ratios = options.batch_size or projector.batch_size, targets(), []
    with console.progress("steps", len(source) * options.steps) as report:
        while batch := list(itertools.islice(due, size)):
            images = np.array([image for _, image in batch])
            found = projector(images, lambda step: report(results.done * options.steps + step * len(batch), ""))
            for (task, image), latent in zip(batch, found, strict=True):
                latents.save(run, task.path.with_suffix(".npz"), latent, mark)
                results.save(task, levels := run.draw(latent))
                error = np.mean((run.coding.to_floats(levels, domain.channels) - image) ** 2)
                ratios.append(10 * np.log10(4 / max(error, 1e-10)))
    if ratios:
        console.say(f"PSNR against the images: {np.median(ratios):.1f} dB in the median, {min(ratios):.1f} at worst.")
    return results.sum_up()


if __name__ == "__main__":
    cli.run(main)
