"""Show the principal directions of a run's latent space, a row each. `generate --edit` moves along them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gan_dist import cli, console, ownership
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.inference.options import RunOptions, files_of
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Bounds, Seed, Truncation, declare

_STOPS = (-1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1)


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    out: str = "directions.png"
    """The sheet: a .png file, or a folder for directions.png."""
    count: Annotated[int, Bounds(1, 128)] = 8
    """How many directions, in order of their variance."""
    reach: Annotated[float, Bounds(0.01, 100)] = 3.0
    """How far each row goes both ways, in standard deviations."""
    seed: Seed = 0
    """The seed of the image in the middle."""
    latents: str | None = None
    """A file with the latent of that image instead, such as one from `project`."""
    label: str | None = declare(None, aliases=("--class",))
    """For a conditional run: a class, by name or number."""
    truncation: Truncation = 1.0
    """The truncation trick: below 1, the image is more typical."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "directions", argv, ["run"])
    out = Path(options.out).expanduser()
    out = out if out.suffix.lower() == ".png" else out / "directions.png"
    check_writable(out.parent, options.out)
    ownership.claim([out], "directions")
    run = options.load()
    from gan_dist.inference import directions, latents
    from gan_dist.output.pictures import save_png

    run.check_outside_data(out.parent)
    chosen = [run.of_seed(options.seed, options.label, options.truncation)]
    if options.latents:
        files = files_of([options.latents])
        chosen = [one for path in files for one in latents.read(run, path, options.label, options.truncation)]
    if len(chosen) > 1:
        raise UsageError(f"{options.latents} holds {len(chosen)} latents, and the sheet shows one image.")
    sheet = directions.sheet(run, run.settled(chosen[0]), options.count, [options.reach * stop for stop in _STOPS])
    save_png(out, sheet, Software=ownership.mark("directions"))
    console.say(f"Wrote {out}. `gan-dist generate --edit 0:+2.0` moves images along its first row.")


if __name__ == "__main__":
    cli.run(main)
