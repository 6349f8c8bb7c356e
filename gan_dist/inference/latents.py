"""Latents, and the files that hold them: .npy, .npz as StyleGAN2's official projector writes them, and .pt."""

import contextlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.files import replacing
from gan_dist.inference.trained import Latent, Trained
from gan_dist.pickles import files
from gan_dist.pickles.unwrapping import unwrap

_STYLE_KEYS = ("w", "dlatents")


def read(
    run: Trained, path: Path, label: int | str | None, truncation: float, space: str | None = None
) -> list[Latent]:
    """`space` is z or w, for a file that does not say."""
    try:
        loaded = _tensors(path) if files.holds_weights(path) else np.load(path, allow_pickle=False)
        if isinstance(loaded, np.lib.npyio.NpzFile):
            with contextlib.closing(loaded):
                loaded = dict(loaded)
    except Exception:  # a damaged pickle can raise any exception
        raise UsageError(f"{path} is not a whole .npy, .npz or .pt file of numbers.") from None
    return of_arrays(run, loaded, label, truncation, str(path), space)


def _tensors(path: Path) -> dict[str, np.ndarray]:
    """rosinality's projector saves the `latent` of each image beside its noise maps."""
    tensors = unwrap(path).tensors
    if projected := [np.atleast_2d(x) for name, x in tensors.items() if name.endswith(".latent")]:
        tensors = {"w": np.stack(projected)}
    return {name: x.astype(np.float32) if x.dtype.kind == "V" else x for name, x in tensors.items()}


def of_arrays(
    run: Trained, given: Any, label: int | str | None, truncation: float, origin: str, space: str | None = None
) -> list[Latent]:
    """Latents from an array, or from arrays by name. If no label is given, the rows cycle through the classes."""
    run.require("generate")
    named = dict(given) if isinstance(given, Mapping) else {"": given}
    labels, stored_truncation = named.pop("label", None), _numbers(named.pop("truncation", 1), origin)
    keys = [key for key in (*_STYLE_KEYS, "z") if key in named] or list(named)
    if not keys or (len(keys) > 1 and keys[0] not in _STYLE_KEYS):
        raise UsageError(f"{origin} holds {', '.join(named) or 'no latents'}. Save them under the key z or w.")
    key = "z" if "z" in keys and not run.style_shape else keys[0]
    array = _numbers(named[key], origin)
    is_one_image = space == "w" and array.shape == run.style_shape
    vectors = _vectors(run, array[None] if is_one_image else array, space or key, origin)
    if vectors.ndim == 3:
        if label is not None or truncation != 1:
            console.warn_once("--class and --truncation apply to seeds and to z. A w is drawn as it is.")
        return [Latent(styles) for styles in vectors]
    labels = np.ravel(labels).tolist() if label is None and run.model.conditional else [label]
    if len(labels) not in (1, len(vectors)):
        raise UsageError(f"{origin} holds {len(vectors)} latents and {len(labels)} labels.")
    truncation *= float(stored_truncation.flat[0])
    return [Latent(z, run.class_of(row, labels[row % len(labels)]), truncation) for row, z in enumerate(vectors)]


def _numbers(given: Any, origin: str) -> np.ndarray:
    with contextlib.suppress(ValueError), np.errstate(over="ignore"):
        array = np.asarray(given)
        if array.dtype.kind in "fiu" and array.size and np.isfinite(array := array.astype(np.float32)).all():
            return array
    raise UsageError(f"{origin} must hold finite numbers, at least one latent of them.")


def _vectors(run: Trained, array: np.ndarray, key: str, origin: str) -> np.ndarray:
    """[count, length] of z, or [count, layers, length] of styles."""
    length, (layers, width) = run.model.latent_size, run.style_shape or (0, 0)
    rows = np.atleast_2d(array)
    if rows.shape[1:] == (length, 1, 1):  # as PyTorch's DCGAN takes them
        rows = rows[:, :, 0, 0]
    fits_z = key not in _STYLE_KEYS and rows.shape[1:] == (length,)
    fits_w = key != "z" and bool(layers) and rows.shape[1:] in ((width,), (1, width), (layers, width))
    if fits_w and rows.shape == (layers, width) and not (fits_z and _are_like_z(rows)):
        raise UsageError(
            f"{origin} has the shape {list(rows.shape)}, which may be {layers} latents or one w for each layer. Save "
            f"it as [{layers}, 1, {width}] for many w. Or give --space w for one image, or --space z."
        )
    if fits_z and not (fits_w and _are_near_the_mean_style(run, rows)):
        return rows
    if fits_w:
        return np.broadcast_to(rows.reshape(len(rows), -1, width), (len(rows), layers, width))
    styles = f", or w as [count, {width}] or [count, {layers}, {width}]" if layers else ", and it has no w"
    raise UsageError(
        f"{origin} holds {key or 'an array'} of the shape {list(array.shape)}. This run takes z as [count, {length}]"
        f"{styles}."
    )


def _are_like_z(rows: np.ndarray) -> bool:
    """Whether they have the size of z and are independent. The styles of one image are often much alike."""
    power = np.mean(rows**2)
    return bool(0.4 < power < 1.6 and np.mean(rows.mean(axis=0) ** 2) < 0.6 * power)


def _are_near_the_mean_style(run: Trained, rows: np.ndarray) -> bool:
    """The cosine of a z with any fixed vector is about 1 / sqrt(length)."""
    mean = run.typical(64).vectors.mean(axis=0)
    cosines = rows @ mean / (np.linalg.norm(rows, axis=1) * np.linalg.norm(mean) + 1e-12)
    return bool(np.median(cosines) > 5 / np.sqrt(len(mean)))


def as_arrays(run: Trained, latents: Sequence[Latent]) -> dict[str, np.ndarray]:
    """The latents as arrays by name. They must be all z or all styles, with the same truncation."""
    arrays = {"w" if latents[0].is_styles else "z": np.array([latent.vector for latent in latents], np.float32)}
    if run.model.conditional and "z" in arrays:
        arrays["label"] = np.array([latent.label for latent in latents], np.int32)
    if latents[0].truncation != 1:
        arrays["truncation"] = np.array(latents[0].truncation, np.float32)
    return arrays


def save(run: Trained, path: Path, latent: Latent, mark: str) -> None:
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = mark.encode()
        for key, array in as_arrays(run, [latent]).items():
            with archive.open(f"{key}.npy", "w") as file:
                np.save(file, array)
