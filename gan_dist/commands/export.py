"""Write a run's generator so that it runs without gan_dist, or a small run to share, with a card for either."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from gan_dist import cli, console
from gan_dist.inference.options import RunOptions
from gan_dist.settings.flags import parse
from gan_dist.settings.schema import Amount, Bounds, flag


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    format: Literal["keras", "savedmodel", "onnx", "tensorlayer", "torch", "diffusers", "run"] = "keras"
    """run: a small run folder to share, which every command opens and --init-from takes.
    torch: safetensors for the official StyleGAN2, CycleGAN or pix2pix, and of an upscaler that or a .pth, for spandrel.
    diffusers: an autoencoder. tensorlayer: a CycleGAN of that preset."""
    out: str
    """A file for keras, onnx and torch, a folder for the others."""
    direction: Literal["a2b", "b2a"] | None = None
    """Which of a CycleGAN's generators. Default: a2b."""
    scaling_factor: Amount | None = None
    """For diffusers. Default: that of the source if the encoder is unchanged, or else measured on the training data."""
    shift_factor: Annotated[float, Bounds(-1e30, 1e30)] | None = None
    """For diffusers, with --scaling-factor: what a pipeline subtracts from the latents first."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "export", argv, ["run"])
    run, out = options.load(), Path(options.out).expanduser()
    if options.format == "run":
        from gan_dist.inference.sharing import export_run

        run.check_outside_data(out)
        withheld = ", ".join(map(flag, export_run(run, out)))
        console.say(f"Wrote step {run.step} to {out}" + f", without the paths of {withheld}" * bool(withheld) + ".")
        console.say(f"Read its README.md, and then share it: hf upload OWNER/NAME {shlex.quote(str(out))} .")
    elif options.format == "diffusers":
        from gan_dist.inference.to_diffusers import export_folder

        about = export_folder(run, out, options.scaling_factor, options.shift_factor)
        console.say(f"Wrote {out}, of step {run.step}. {about}")
    elif options.format == "tensorlayer":
        from gan_dist.inference.tensorlayer import export_weights

        console.say(f"Wrote {', '.join(export_weights(run, out))} of step {run.step} to {out}")
    elif options.format == "torch":
        from gan_dist.inference.built_in import as_built_in
        from gan_dist.run_storage.published.writing import write_state_dict

        direction = run.direction(options.direction)
        plain = as_built_in(run, direction)
        network = write_state_dict(
            run.checkpoint, plain.settings, run.model.data_spec.domains[0].channels, direction, out
        )
        console.say(f"Wrote {out}, of step {run.step}. It is the state dict of {network}")
    else:
        from gan_dist.inference.exporting import export

        card, difference = export(run, options.format, out, run.direction(options.direction))
        console.say(
            f"Wrote {out} and {card}. Reloaded without gan_dist, it matches step {run.step} within {difference:.1g}."
        )


if __name__ == "__main__":
    cli.run(main)
