"""Export a small run folder to pass on: weights, settings without paths, samples and a model card."""

import dataclasses
import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist import hub
from gan_dist.errors import UsageError
from gan_dist.files import check_writable, write_text, writing
from gan_dist.inference.trained import Trained
from gan_dist.output import model_card, pictures
from gan_dist.protocol import registry
from gan_dist.protocol.model import grid_columns, seeded_labels
from gan_dist.protocol.variables import shared_state
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.checkpoint import Record
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.published.opening import Published, open_weights
from gan_dist.settings.layers import storable
from gan_dist.settings.schema import declarations
from gan_dist.settings.sharing import is_path

_CARD, _PROBES, _ROWS = "README.md", 2, 4


def export_run(run: Trained, out: Path) -> list[str]:
    """Returns the names of the settings that were withheld."""
    check_writable(out, str(out))
    replaced = _earlier_export(RunFolder(out))
    record = _record(run)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as scratch:
            _write(run, record, RunFolder(scratch))
            for path in replaced:
                path.unlink()
            for path in _files(Path(scratch)):
                (place := out / path.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
                path.replace(place)
    return record.withheld or []


def _earlier_export(folder: RunFolder) -> list[Path]:
    """Its files, if the folder holds nothing else and none of them has been changed."""
    files, card = _files(folder.path), folder.path / _CARD
    if files and not (card.is_file() and card.read_bytes().endswith(_seal(folder.path).encode())):
        raise UsageError(f"--out {folder.path} holds other files, or an export that has been edited. Give a new path.")
    return files


def _seal(folder: Path) -> str:
    """The card's last line, with a digest of all the rest."""
    digest = hashlib.sha256()
    for path in _files(folder):
        content = path.read_bytes()
        digest.update(content.partition(model_card.SEAL.encode())[0] if path == folder / _CARD else content)
    return f"{model_card.SEAL} {digest.hexdigest()[:16]} -->\n"


def _files(folder: Path) -> list[Path]:
    """Without hidden ones, such as those of git, and Python's compiled files, which hold paths."""
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if not path.is_dir())
    return [folder / path for path in found if not any(part.startswith((".", "__pycache__")) for part in path.parts)]


def _record(run: Trained) -> Record:
    record, settings = run.checkpoint.record, storable(run.settings)
    defaults = {field.name: field.default for field in dataclasses.fields(run.settings)}
    private = [name for name, value in settings.items() if name != "model" and _is_private(name, value)]
    withheld = [name for name in private if settings[name] != defaults[name]]
    for name in withheld:  # where the networks depend on a file, its default would fine-tune others in silence
        is_needed = declarations(type(run.settings))[name].inherit != "never" and isinstance(settings[name], str)
        settings[name] = f"the-original-{name}" if is_needed else defaults[name]
    settings["model"] = Path(settings["model"]).name
    withheld = sorted({*withheld, *(record.withheld or ())})
    return dataclasses.replace(record, settings=settings, lineage={}, scores_since_best=0, withheld=withheld)


def _is_private(name: str, value: Any) -> bool:
    is_public = name == "backbone" and isinstance(value, str) and hub.is_repository(value) and not os.path.exists(value)
    return not is_public and (is_path(name, value) or (name == "tpu" and value))


def _write(run: Trained, record: Record, folder: RunFolder) -> None:
    source, origin = run.checkpoint, RunFolder.around(run.checkpoint.path)
    if isinstance(source, Published):  # its discriminator has not been read yet
        source = open_weights(source.path, for_training=True)
    wanted = shared_state(run.model)
    tensors = {k: v for k, v in source.tensors.items() if k.startswith(("network/", "ema/")) or k in wanted}
    checkpoint.save(folder.checkpoint_path(record.step), record, tensors)
    folder.write_config(record.settings)
    has_code = registry.is_file(run.settings.model)
    if has_code:
        shutil.copyfile(origin.model_file if origin.model_file.is_file() else run.settings.model, folder.model_file)
        for path in _files(origin.modules):
            (copy := folder.modules / path.relative_to(origin.modules)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    if record.withheld:
        _check(run, folder.checkpoint_path(record.step))
    sample = _write_samples(run, folder) if "generate" in run.model.abilities else None
    card = model_card.text(record, run.model.abilities, run.model.conditional, has_code, sample)
    write_text(folder.path / _CARD, card)
    write_text(folder.path / _CARD, card + _seal(folder.path))


def _check(run: Trained, path: Path) -> None:
    """A model of the user's own may draw differently without a setting that looks like a path."""
    saved = checkpoint.load(path)
    try:
        is_same = np.array_equal(_probe(Trained(saved, type(run.model), run.device)), _probe(run))
    except (UsageError, OSError):
        is_same = False
    if not is_same:
        raise UsageError(
            f"This run does not draw the same without its paths: {', '.join(saved.record.withheld or ())}. "
            "Use --format savedmodel or onnx."
        )


def _probe(run: Trained) -> np.ndarray:
    model, seeds = run.model, range(_PROBES)
    with run.placed():
        if "generate" in model.abilities:
            return run.compiled.generate(model.seeded_latents(seeds), seeded_labels(model, seeds))
        images = np.random.default_rng(0).uniform(-1, 1, (_PROBES, *model.data_spec.domains[0].shape))
        return run.compiled.convert(images.astype(np.float32), run.direction(None)) if model.abilities else images


def _write_samples(run: Trained, folder: RunFolder) -> str:
    """Returns their path in the folder. A translator gets none, since they would show the user's own images."""
    latents = run.of_seeds(range(_ROWS * grid_columns(run.model)))
    images = np.array([run.shown(levels) for levels in run.draw_all(latents)])
    sheet, path = pictures.grid(np.split(images, _ROWS), pictures.MOST_SAMPLE_PIXELS), folder.sample_path(run.step)
    pictures.save_png(path, sheet, None, **{pictures.SHAREABLE: "1"})
    return path.relative_to(folder.path).as_posix()
