"""State dicts of latent diffusion's autoencoders, under their original names or those of diffusers."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from gan_dist.pickles.unwrapping import Unwrapped
from gan_dist.run_storage.published.layout import Slot, Tensors, Unfit, Weights, conv, give, permuted, take
from gan_dist.run_storage.published.translators import left_out_if_unfit, read_patch_gan

CONFIG, WEIGHTS = "config.json", "diffusion_pytorch_model.safetensors"
_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.embedding.")
_CODES, _USUAL_SCALING = "quantize.embedding.weight", 0.18215
_ROLES = {"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0", "norm": "group_norm"}
_PLAIN = {".down.": ".down_blocks.", ".block.": ".resnets.", "sample.": "samplers.0.", "nin_short": "conv_short"}
_PLAIN |= {".norm_out": ".conv_norm_out"}
_OLDER_ROLES = {"query": "q", "key": "k", "value": "v", "proj_attn": "proj_out"}


def file_in(folder: Path) -> Path | None:
    """The weights in a folder of diffusers: that of an autoencoder, or of a whole pipeline."""
    names = (WEIGHTS, "diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors")
    return next(filter(Path.is_file, (own / name for own in (folder, folder / "vae") for name in names)), None)


def found_in(file: Unwrapped) -> list[str]:
    return [x for x in file.prefixes(r"encoder\.conv_in\.weight") if f"{x}decoder.conv_in.weight" in file.tensors]


def read(file: Unwrapped, path: Path, for_training: bool) -> Weights:
    prefixes = found_in(file)
    prefix, *others = [x for x in prefixes if x.endswith(("first_stage_model.", "vae."))] or prefixes
    if others:
        raise Unfit(f"holds several autoencoders, under {prefix!r} and {others[0]!r}. Save one of them by itself.")
    state = _in_original_names(file.under(prefix, *_PARTS).tensors)
    settings = _shape_of(state) | _of_config(path.with_name(CONFIG) if path.name.startswith("diffusion_py") else None)
    if (factor := file.tensors.get("scale_factor")) is not None and factor.size == 1:
        settings["scaling_factor"] = float(factor.item())
    taken = {name[1:]: value for name, value in take(state, _slots(SimpleNamespace(**settings)), "").items()}
    if (codes := taken.get("codebook/learnt")) is not None:
        even = np.full(len(codes), 1 / len(codes), np.float32)
        taken |= {"codebook/moved": np.zeros_like(codes), "codebook/shares": even, "codebook/last_shares": even}
    tensors = {f"{kind}/{name}": value for kind in ("network", "ema") for name, value in taken.items()}
    weights = Weights(settings | dict(model="autoencoder", gan_weight=0.0), tensors)
    if for_training and (state := file.under(f"{prefix}loss.discriminator.").tensors):
        with left_out_if_unfit(f"The discriminator in {path}"):
            own = _discriminator(state, settings["channels"])
            return Weights(weights.settings | own.settings, tensors | own.tensors)
    return weights


def for_diffusers(
    s: Any, tensors: Mapping[str, np.ndarray], scaling: float, shift: float | None
) -> tuple[Tensors, Any]:
    """The state dict of the EMA, and the content of config.json."""
    own = {name.removeprefix("ema"): value for name, value in tensors.items() if name.startswith("ema/")}
    if s.latent == "vq":
        own["/codebook/learnt"] = own["/codebook/learnt"] + own["/codebook/moved"]
    state, levels = {}, len(s.multipliers)
    for name, value in give(own, _slots(s), "").items():
        is_matrix = ".attn" in name and value.ndim == 4
        state[_in_diffusers(name, levels)] = np.ascontiguousarray(value[..., 0, 0] if is_matrix else value)
    config = dict(in_channels=s.channels, out_channels=s.channels, act_fn="silu", layers_per_block=s.blocks)
    config |= dict(down_block_types=["DownEncoderBlock2D"] * levels, up_block_types=["UpDecoderBlock2D"] * levels)
    config |= dict(block_out_channels=[s.width * x for x in s.multipliers], norm_num_groups=s.norm_groups)
    config |= dict(latent_channels=s.inner_channels or s.latent_channels, mid_block_add_attention=s.middle_attention)
    config |= dict(sample_size=s.sample_size or max(256, *s.height_and_width), scaling_factor=scaling)
    if s.latent == "vq":
        config |= dict(num_vq_embeddings=s.codes, vq_embed_dim=s.latent_channels)
        return state, {"_class_name": "VQModel"} | config
    config |= dict.fromkeys(["use_quant_conv", "use_post_quant_conv"], bool(s.inner_channels))
    return state, {"_class_name": "AutoencoderKL", "shift_factor": shift} | config


def _of_config(path: Path | None) -> dict[str, Any]:
    """A bare file does not say its scaling factor."""
    if not (path and path.is_file()):
        return {"image_size": 256}
    config = json.loads(path.read_bytes())
    for key, usual in (("act_fn", "silu"), ("norm_type", "group"), ("latents_mean", None), ("latents_std", None)):
        if config.get(key, usual) != usual:
            raise Unfit(f"is of an architecture that we lack: its {key} is {config[key]!r:.40}.")
    found = dict(scaling_factor=config.get("scaling_factor", _USUAL_SCALING), shift_factor=config.get("shift_factor"))
    found |= {"sample_size": size} if isinstance(size := config.get("sample_size"), int) else {}
    return found | dict(norm_groups=config.get("norm_num_groups", 32), image_size=256)


def _shape_of(state: Tensors) -> dict[str, Any]:
    width, channels = state["encoder.conv_in.weight"].shape[:2]
    levels = sum(bool(re.fullmatch(r"encoder\.down\.\d+\.block\.0\.conv1\.weight", name)) for name in state)
    widths = [len(state[f"encoder.down.{level}.block.0.conv1.weight"]) for level in range(levels)]
    inner, after = state["decoder.conv_in.weight"].shape[1], state.get("post_quant_conv.weight")
    shape = dict(channels=channels, width=width, multipliers=tuple(own // width for own in widths), norm_groups=32)
    shape["blocks"] = sum(bool(re.fullmatch(r"encoder\.down\.0\.block\.\d+\.conv1\.weight", name)) for name in state)
    shape["attention_levels"] = tuple(at for at in range(levels) if f"encoder.down.{at}.attn.0.q.weight" in state)
    shape["middle_attention"] = "encoder.mid.attn_1.q.weight" in state
    shape["latent_channels"], shape["inner_channels"] = (inner, 0) if after is None else (after.shape[1], inner)
    return shape | (dict(latent="vq", codes=len(state[_CODES])) if _CODES in state else dict(latent="kl"))


def _slots(s: Any) -> Iterator[Slot]:
    widths, parts = [s.width * multiplier for multiplier in s.multipliers], 2 if s.latent == "kl" else 1
    inner = s.inner_channels or s.latent_channels
    yield from conv("encoder.conv_in", s.channels, s.width, "encoder/conv_in")
    yield from conv("decoder.conv_in", inner, widths[-1], "decoder/conv_in")
    for level, width in enumerate(widths):
        down, up = f"encoder.down.{level}", f"decoder.up.{level}"
        yield from _level(s, down, level, [s.width, *widths][level], s.blocks)
        yield from _level(s, up, level, widths[min(level + 1, len(widths) - 1)], s.blocks + 1)
        if level < len(widths) - 1:
            yield from conv(f"{down}.downsample.conv", width, width, f"encoder/level{level}_down")
        if level:
            yield from conv(f"{up}.upsample.conv", width, width, f"decoder/level{level}_up", form=permuted(2, 3, 0, 1))
    for half, inputs, outputs in (("encoder", widths[-1], parts * inner), ("decoder", widths[0], s.channels)):
        for index in (0, 1):
            yield from _block(f"{half}.mid.block_{index + 1}", f"{half}/middle_block{index}", widths[-1], widths[-1])
        if s.middle_attention:
            yield from _attention(f"{half}.mid.attn_1", f"{half}/middle_attention", widths[-1])
        yield from _norm(f"{half}.norm_out", f"{half}/norm_out", inputs)
        yield from conv(f"{half}.conv_out", inputs, outputs, f"{half}/conv_out")
    if s.inner_channels:
        yield from conv("quant_conv", parts * inner, parts * s.latent_channels, "encoder/quant_conv", 1)
        yield from conv("post_quant_conv", s.latent_channels, inner, "decoder/post_quant_conv", 1)
    if s.latent == "vq":
        yield Slot(_CODES, "codebook/learnt", (s.codes, s.latent_channels))


def _level(s: Any, theirs: str, level: int, inputs: int, blocks: int) -> Iterator[Slot]:
    ours, width = f"{theirs.partition('.')[0]}/level{level}", s.width * s.multipliers[level]
    for index in range(blocks):
        yield from _block(f"{theirs}.block.{index}", f"{ours}_block{index}", width if index else inputs, width)
        if level in s.attention_levels:
            yield from _attention(f"{theirs}.attn.{index}", f"{ours}_attention{index}", width)


def _block(theirs: str, ours: str, inputs: int, outputs: int) -> Iterator[Slot]:
    for number, width in ((1, inputs), (2, outputs)):
        yield from _norm(f"{theirs}.norm{number}", f"{ours}_norm{number}", width)
        yield from conv(f"{theirs}.conv{number}", width, outputs, f"{ours}_conv{number}")
    if inputs != outputs:
        yield from conv(f"{theirs}.nin_shortcut", inputs, outputs, f"{ours}_shortcut", 1)


def _attention(theirs: str, ours: str, width: int) -> Iterator[Slot]:
    yield from _norm(f"{theirs}.norm", f"{ours}_norm", width)
    for role in ("q", "k", "v", "proj_out"):
        yield from conv(f"{theirs}.{role}", width, width, f"{ours}_{role.removeprefix('proj_')}", 1)


def _norm(theirs: str, ours: str, width: int) -> list[Slot]:
    return [Slot(f"{theirs}.weight", f"{ours}/gamma", (width,)), Slot(f"{theirs}.bias", f"{ours}/beta", (width,))]


def _in_diffusers(name: str, levels: int) -> str:
    """diffusers counts the decoder's levels from the coarsest."""
    name = re.sub(r"\.up\.(\d+)", lambda match: f".up_blocks.{levels - 1 - int(match[1])}", name)
    name = re.sub(r"\.mid\.block_(\d)", lambda match: f".mid_block.resnets.{int(match[1]) - 1}", name)
    name = re.sub(r"\.mid\.attn_1\.(\w+)", lambda match: f".mid_block.attentions.0.{_ROLES[match[1]]}", name)
    for old, new in _PLAIN.items():
        name = name.replace(old, new)
    return name


def _in_original_names(state: Tensors) -> Tensors:
    levels = sum(bool(re.fullmatch(r"encoder\.down_blocks\.\d+\.resnets\.0\.conv1\.weight", name)) for name in state)
    roles, renamed = {new: old for old, new in _ROLES.items()} | _OLDER_ROLES, {}
    for name, value in state.items() if levels else ():
        name = re.sub(r"\.up_blocks\.(\d+)", lambda match: f".up.{levels - 1 - int(match[1])}", name)
        name = re.sub(r"\.mid_block\.resnets\.(\d)", lambda match: f".mid.block_{int(match[1]) + 1}", name)
        name = re.sub(r"\.mid_block\.attentions\.0\.(.+)(?=\.)", lambda x: f".mid.attn_1.{roles.get(x[1], x[1])}", name)
        for new, old in _PLAIN.items():
            name = name.replace(old, new)
        renamed[name] = value[..., None, None] if ".attn" in name and value.ndim == 2 else value
    return renamed or state


def _discriminator(state: Tensors, channels: int) -> Weights:
    state = {name.replace("main.", "model.", 1): value for name, value in state.items()}
    return read_patch_gan(state, channels, "batch", "network/discriminator", {})
