"""Draw pictures from a run's averaged weights. Image i has the seed --seed + i, and depends on nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gan_dist import cli, console, ownership
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.inference.options import RunOptions
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Samples, Seed, Truncation, declare

_MOST_PIXELS = 300_000_000


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    out: str = "generated"
    """The folder for seed-000000.png and so on."""
    count: Samples = 16
    """How many pictures."""
    seed: Seed = 0
    """The seed of the first."""
    label: str | None = declare(None, aliases=("--class",))
    """For a conditional run: a class, by name or number. Default: each in turn."""
    truncation: Truncation = 1.0
    """Below 1, more typical and less varied pictures."""
    grid: bool = False
    """Also write them all on one sheet, grid.png."""
    interpolate: bool = False
    """Also write interpolation.gif, which glides from each picture to the next."""
    mix: bool = False
    """For a model with styles: also write mixing.png, which crosses the first pictures with the next ones."""
    frames: Samples = 12
    """Frames of that animation from one picture to the next."""
    native: bool = False
    """For a run on data of more than 8 bits: write the pictures in that data's type and unit."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "generate", argv, ["run"])
    out = Path(options.out).expanduser()
    check_writable(out, options.out)
    run = options.load()
    import numpy as np

    from gan_dist.data.coding import PLAIN
    from gan_dist.inference.folders import written_as
    from gan_dist.inference.interpolation import interpolate, mix
    from gan_dist.output import pictures

    seeds = range(options.seed, options.seed + options.count)
    pixels = max(48, *run.model.data_spec.shape) ** 2 * options.count
    if pixels * max(options.grid, options.frames * options.interpolate) > _MOST_PIXELS:
        raise UsageError(
            f"A grid or an animation has at most {_MOST_PIXELS:,} pixels. Give a smaller --count or --frames."
        )
    run.check_outside_data(out)
    written, mark, kept = written_as(run.coding, options.native), ownership.mark("generate"), list[np.ndarray]()
    files = {f"seed-{seed:06d}{pictures.native_suffix(written)}": seed for seed in seeds}

    def draw(name: str) -> np.ndarray:
        return run.draw(files[name], options.label, options.truncation)

    def show(name: str) -> np.ndarray:
        return run.shown(draw(name)) if name in files else pictures.square_grid(np.array(kept or [*map(show, files)]))

    # Earlier releases left no mark, and nothing is lost with a picture that is about to be drawn again.
    names = [*files, *["grid.png"] * options.grid]
    ownership.claim((out / name for name in names), "generate", lambda path: pictures.shows(path, show(path.name)))
    ownership.claim([out / "interpolation.gif"] * options.interpolate + [out / "mixing.png"] * options.mix, "generate")
    if options.mix:
        pictures.save_png(out / "mixing.png", mix(run, seeds, options.label, options.truncation), Software=mark)
    with console.progress("drawing", len(files), brief=True) as report:
        for done, name in enumerate(files, start=1):
            shown = run.shown(levels := draw(name))
            pictures.save_native(out / name, shown if written == PLAIN else levels, written, Software=mark)
            kept += [shown] * options.grid
            report(done, "")
    if options.grid:
        pictures.save_png(out / "grid.png", show("grid.png"), Software=mark)
    if options.interpolate:
        frames = interpolate(run, seeds, options.frames, options.label, options.truncation)
        pictures.save_gif(out / "interpolation.gif", frames, 60, mark)
    console.say(f"Wrote {options.count} pictures of step {run.step} to {out}")


if __name__ == "__main__":
    cli.run(main)
