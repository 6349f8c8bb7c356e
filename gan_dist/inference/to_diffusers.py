"""Export an autoencoder as a folder that diffusers loads."""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

from gan_dist import ownership
from gan_dist.errors import UsageError
from gan_dist.files import check_writable, replacing, write_text
from gan_dist.inference.built_in import as_built_in
from gan_dist.inference.trained import Trained
from gan_dist.run_storage.published import autoencoders
from gan_dist.runtime.chunked import block_of

_MOST_PIXELS, _LEAST_IMAGES = 2**22, 16
_PUBLISHED = (
    "0.18215 (Stable Diffusion 1 and 2), 0.13025 (SDXL), 1.5305 with a shift of 0.0609 (SD3), "
    "and 0.3611 with a shift of 0.1159 (FLUX.1)"
)


def export_folder(run: Trained, out: Path, scaling_factor: float | None, shift_factor: float | None) -> str:
    """Returns a sentence about the scaling factor."""
    plain = as_built_in(run, "a2b")
    s = plain.model.settings
    if s.model != "autoencoder":
        raise UsageError("--format diffusers is for --model autoencoder. PyTorch's tools can take --format onnx.")
    has_two_widths = s.inner_channels not in (0, s.latent_channels)
    if s.attention_levels or (has_two_widths if s.latent == "kl" else not s.inner_channels):
        raise UsageError(
            "diffusers has no autoencoder with these --attention-levels or --inner-channels. Use --format run."
        )
    check_writable(out, str(out))
    ownership.claim([out / autoencoders.WEIGHTS, out / autoencoders.CONFIG], "export")
    scaling, shift, how = _scaling(plain, scaling_factor, shift_factor)
    state, config = autoencoders.for_diffusers(s, run.checkpoint.tensors, scaling, shift)
    with replacing(out / autoencoders.WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.numpy.save(state, {"format": "pt", "comment": ownership.mark("export")}))
    write_text(out / autoencoders.CONFIG, json.dumps(config | {"_comment": ownership.mark("export")}, indent=2) + "\n")
    return f"Its scaling factor is {scaling:.5g}, {how}."


def _scaling(run: Trained, given: float | None, given_shift: float | None) -> tuple[float, float | None, str]:
    s = run.model.settings
    is_new, has_shift = run.step > 0 and not s.freeze_encoder, s.shift_factor is not None or not s.inner_channels
    if given_shift is not None and not given:
        raise UsageError("--shift-factor needs --scaling-factor as well.")
    if given:
        shift = s.shift_factor if given_shift is None and not is_new else given_shift
        if has_shift and shift is None:
            raise UsageError(f"The pipelines of this kind of autoencoder need --shift-factor too: {_PUBLISHED}.")
        return given, shift, "as given"
    if s.scaling_factor and not is_new:
        return s.scaling_factor, s.shift_factor, "as its encoder had"
    if not (is_new and run.knows_its_data):
        raise UsageError(
            "This encoder's scaling factor is not known here. Give --scaling-factor. For an encoder of your own, an "
            f"export of the run that trained it measures that. Published ones have {_PUBLISHED}."
        )
    dataset, shape = run.training_data()[0].forgiving(), run.model.data_spec.shape
    chosen = dataset.spread(max(_LEAST_IMAGES, _MOST_PIXELS // math.prod(shape[:2])))
    blocks = np.array_split(chosen, math.ceil(len(chosen) / block_of(run.compiled.pixels)))
    encode = run.compiled.chunked(run.model.latent_maps)  # type: ignore[attr-defined]
    with run.placed():
        latents = np.concatenate([encode(dataset.floats(block, shape)) for block in blocks])
    shift = float(latents.mean()) if has_shift else None
    return 1 / float(latents.std()), shift, f"measured on {len(chosen):,} training images"
