"""Draw images from a run's EMA generator. An image depends on its seed or its latent, not on the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from gan_dist import cli, console, ownership
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.inference.options import RunOptions, files_of, parse_seeds
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Bounds, Samples, Seed, Truncation, declare, flag

if TYPE_CHECKING:
    from gan_dist.inference.trained import Latent, Trained

_MOST_PIXELS = 300_000_000
_GIF_FRAME_MILLISECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    out: str = "generated"
    """The folder for seed-000000.png and so on."""
    count: Samples | None = None
    """How many images. Default: 16."""
    seed: Seed | None = None
    """The seed of the first image. Default: 0."""
    seeds: str | None = None
    """Draw these seeds instead, in this order, as in 3,17,40-42."""
    latents: tuple[str, ...] = ()
    """Draw the z or w in these .npy, .npz or .pt files, or in folders of them, as latent-NAME.png."""
    space: Literal["z", "w"] | None = None
    """What the latents are. Default: by their key, their shape and their values."""
    edit: tuple[str, ...] = ()
    """Move along principal directions by N standard deviations, as in 3:+2.0,0:-1. `directions` shows them."""
    label: str | None = declare(None, aliases=("--class",))
    """For a conditional run: a class, by name or number. Default: each in turn."""
    per_class: Samples | None = None
    """For a conditional run: write a labelled set, with this many images in a folder for each class, and
    metadata.csv. Under a launcher the ranks share the work, and a rerun finishes it."""
    truncation: Truncation = 1.0
    """The truncation trick: below 1, images are more typical and less varied."""
    save_latents: bool = False
    """Beside each image, write the .npz file from which --latents draws it again."""
    grid: bool = False
    """Also write them all on one sheet, grid.png."""
    mix: bool = False
    """Style mixing: also write mixing.png, which crosses the styles of the first images with those of the next."""
    interpolate: bool = False
    """Also write interpolation.gif, a looping latent walk through the images."""
    video: str | None = None
    """Write that loop to this .mp4, .mov, .mkv or .webm file instead. It needs the video extra."""
    frames: Samples = 12
    """Frames of the loop from one image to the next."""
    fps: Annotated[float, Bounds(0.1, 240)] = 24.0
    """The video's frames per second."""
    native: bool = False
    """For a run on data of more than 8 bits: write the images in that data's type and unit."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "generate", argv, ["run"])
    from gan_dist.output import video

    out, clip = Path(options.out).expanduser(), Path(options.video).expanduser() if options.video else None
    check_writable(out, options.out)
    if options.per_class:
        _write_labelled_set(options, out, options.per_class)
        return
    if clip:
        video.check_target(clip, "generate")
    seeds, files = _seeds(options), files_of(options.latents)
    run = options.load()
    from gan_dist.data.images.decode import to_image
    from gan_dist.inference import directions, interpolation
    from gan_dist.inference.drawings import Drawings
    from gan_dist.output import pictures

    run.check_outside_data(out)
    if options.mix:
        run.require("style")
    edits, is_gif = directions.parse_edits(options.edit), options.interpolate and not clip
    held_per_latent = options.frames if is_gif else int(options.grid)
    _check_pixels(run, len(seeds) * held_per_latent)  # now, since a million latents take minutes to make
    names, chosen = _named_latents(run, options, seeds, files)
    _check_pixels(run, len(chosen) * held_per_latent)
    keys: list[Latent] = []
    if is_gif or clip or options.mix:
        if len(chosen) == 1 and not seeds:
            raise UsageError("A loop or a mixture needs two latents at least. Give more, or some --seeds as well.")
        successor = [run.of_seed(seeds[0] + 1, options.label, options.truncation)] if len(chosen) == 1 else []
        keys = directions.edited(run, list(run.settle(chosen + successor)), edits)
    if edits:
        chosen = directions.edited(run, list(run.settle(chosen)), edits)

    mark, sheets = ownership.mark("generate"), {"interpolation.gif": is_gif, "mixing.png": options.mix}
    ownership.claim((out / name for name, wanted in sheets.items() if wanted), "generate")
    Drawings(run, out, names, chosen, options.native).write(options.grid, options.save_latents)
    if options.mix:
        pictures.save_png(out / "mixing.png", interpolation.mix(run, keys), Software=mark)
    frames = console.counted("frames", interpolation.interpolate(run, keys, options.frames), len(keys) * options.frames)
    if is_gif:
        pictures.save_gif(out / "interpolation.gif", list(map(to_image, frames)), _GIF_FRAME_MILLISECONDS, mark)
    if clip:
        console.say(f"Wrote {video.save_video(clip, frames, options.fps, mark)} frames to {clip}")
    console.say(f"Wrote {len(set(names))} images of step {run.step} to {out}")


def _write_labelled_set(options: Options, out: Path, per_class: int) -> None:
    for name in ("count", "seeds", "latents", "edit", "label", "save_latents", "grid", "mix", "interpolate", "video"):
        if getattr(options, name) != getattr(Options, name):
            raise UsageError(
                f"--per-class cannot go with {'--class' if name == 'label' else flag(name)}. Leave one out."
            )
    import_tensorflow(lean=True)
    from gan_dist.distributed.cluster import join
    from gan_dist.inference.labelled_set import LabelledSet

    def prepared() -> LabelledSet:
        (run := options.open()).check_outside_data(out)
        return LabelledSet(run, out, per_class, options.seed or 0, options.truncation, options.native)

    cluster = join.join(device=options.device)
    cluster.together(prepared).write(cluster)


def _check_pixels(run: "Trained", pictures: int) -> None:
    if pictures * max(48, *run.model.data_spec.shape) ** 2 > _MOST_PIXELS:
        raise UsageError(
            f"A grid or an animation has at most {_MOST_PIXELS:,} pixels. Give a smaller --count or --frames, "
            "or write a --video."
        )


def _seeds(options: Options) -> Sequence[int]:
    if options.seeds is None and not options.latents:
        return range(options.seed or 0, (options.seed or 0) + (options.count or 16))
    if options.seed is not None or options.count is not None:
        raise UsageError("--seeds and --latents take the place of --seed and --count. Leave those out.")
    return [] if options.seeds is None else parse_seeds(options.seeds)


def _named_latents(
    run: "Trained", options: Options, seeds: Sequence[int], files: Sequence[Path]
) -> tuple[list[str], list["Latent"]]:
    """Two latents have one name only if they are the same."""
    from gan_dist.inference.latents import read

    names = [f"seed-{seed:06d}" for seed in seeds]
    chosen = run.of_seeds(seeds, options.label, options.truncation)
    owners: dict[str, tuple[Path, int]] = {}
    for path in files:
        found = read(run, path, options.label, options.truncation, options.space)
        for row in range(len(found)):
            name = f"latent-{path.stem}" + (f"-{row:06d}" if len(found) > 1 else "")
            copies = (name if number == 1 else f"{name}-{number}" for number in range(1, len(owners) + 2))
            names.append(next(n for n in copies if owners.setdefault(n.casefold(), (path, row)) == (path, row)))
        chosen += found
    return names, chosen


if __name__ == "__main__":
    cli.run(main)
