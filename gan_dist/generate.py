"""Draw pictures from a run's averaged weights. Image i has the seed --seed + i, and depends on nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gan_dist import cli, console
from gan_dist.files import check_writable
from gan_dist.inference.options import RunOptions
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Amount, Count, Seed, declare


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    out: str = "generated"
    """The folder for seed-000000.png and so on."""
    count: Count = 16
    """How many pictures."""
    seed: Seed = 0
    """The seed of the first."""
    label: str | None = declare(None, aliases=("--class",))
    """For a conditional run: a class, by name or number. Default: each in turn."""
    truncation: Amount = 1.0
    """Below 1, more typical and less varied pictures."""
    grid: bool = False
    """Also write them all on one sheet, grid.png."""
    interpolate: bool = False
    """Also write interpolation.gif, which glides from each picture to the next."""
    frames: Count = 12
    """Frames of that animation from one picture to the next."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "generate", argv, ["run"])
    out = Path(options.out).expanduser()
    check_writable(out, options.out)
    run = options.load()
    import numpy as np

    from gan_dist.inference.interpolation import interpolate
    from gan_dist.output import pictures

    seeds, kept = range(options.seed, options.seed + options.count), []
    with console.progress("drawing", options.count, brief=True) as report:
        for done, seed in enumerate(seeds, start=1):
            image = run.draw(seed, options.label, options.truncation)
            pictures.save_png(out / f"seed-{seed:06d}.png", image)
            kept += [image] * options.grid
            report(done, "")
    if options.grid:
        pictures.save_png(out / "grid.png", pictures.square_grid(np.array(kept)))
    if options.interpolate:
        frames = interpolate(run, seeds, options.frames, options.label, options.truncation)
        pictures.save_gif(out / "interpolation.gif", frames, 60)
    console.say(f"Wrote {options.count} pictures of step {run.step} to {out}")


if __name__ == "__main__":
    cli.run(main)
