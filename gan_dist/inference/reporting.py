"""Collect what the HTML report shows of a run."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence

import numpy as np

from gan_dist import console, urls
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset, identity_of
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import Failure, UsageError
from gan_dist.hub import local_path
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.health import diagnose
from gan_dist.inference.samples import generated_and_real, has_targets
from gan_dist.inference.trained import open_trained
from gan_dist.metrics import fidelity
from gan_dist.metrics.copying import Search
from gan_dist.metrics.scorer import Images
from gan_dist.output import pictures
from gan_dist.output.comparison import RunView
from gan_dist.protocol.model import grid_columns, takes_pictures
from gan_dist.protocol.trust import Untrusted
from gan_dist.run_storage.backup.fetching import fetch_logs
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.logs import read_metrics, read_protocols
from gan_dist.settings.files import read_config
from gan_dist.settings.layers import without_secrets
from gan_dist.urls import is_url

_TESTED_FOR_COPYING, _MOST_PAIRS, _MOST_UNRESIZED = 500, 200, 32


def view(path: str, with_nearest: bool = False, trust_code: bool = False) -> RunView:
    """Load a run for the report. Curves and samples need only the folder, and the rest a checkpoint and the data."""
    folder = fetch_logs(path) if is_url(path) and not urls.is_hub(path) else RunFolder(local_path(path))
    if not (folder.metrics.exists() or folder.checkpoints()):
        raise UsageError(f"{path} is not a run. Give the folder that `train --out` wrote, such as runs/dcgan.")
    compiled = None
    try:
        run = open_trained(path, trust_code=trust_code)
        compiled = run.compiled
        if not run.knows_its_data:
            raise UsageError("Its weights were imported or exported.")
        datasets = run.training_data()
        if not run.checkpoint.record.data.matches(identity_of(datasets)):
            raise UsageError("The data is not what this run was trained on.")
    except Untrusted:
        raise
    except Failure as error:  # its words may hold paths, so they are not for the page
        console.warn(f"The report cannot compare {path} with its training data. {error}")
        found = describe(folder, compiled, [], with_nearest)
        found.caption = "The nearest training images cannot be shown." if with_nearest else ""
    else:
        found = describe(folder, compiled, datasets, with_nearest)
    return dataclasses.replace(found, name=urls.public(path)) if is_url(path) else found


def describe(
    folder: RunFolder, compiled: CompiledModel | None, datasets: Sequence[Dataset], with_nearest: bool = False
) -> RunView:
    """Build a run's part of the report. Only `with_nearest` adds images of the training data."""
    settings = {}
    with contextlib.suppress(UsageError):
        settings = without_secrets(read_config(folder.config))
    view = RunView(
        str(folder.path), settings, read_metrics(folder.metrics), pictures.thinned(folder.samples(), 24), None, ""
    )
    view.protocols = read_protocols(folder.scores)
    if view.samples and not with_nearest:
        only_generates = bool(compiled and not takes_pictures(compiled.model))
        parts = {step: pictures.shareable_part(grid, only_generates) for step, grid in view.samples.items()}
        view.samples = {step: part for step, part in parts.items() if part}
        view.withholds_samples = not view.samples
    if compiled and datasets and compiled.model.abilities:
        model = compiled.model
        datasets = [dataset.forgiving() for dataset in datasets]
        view.warnings = diagnose(compiled, datasets, view.metrics)
        if has_targets(model):
            view.neighbours, view.caption = _pairs(compiled, with_nearest)
        elif with_nearest:
            view.neighbours, view.caption = _closest(compiled, datasets)
    return view


def _closest(compiled: CompiledModel, datasets: Sequence[Dataset]) -> tuple[np.ndarray, str]:
    shape = compiled.model.data_spec.shape
    fake, real = generated_and_real(compiled, datasets, _TESTED_FOR_COPYING, seed=0, most_real=sys.maxsize)
    copies = Search(fake, Cluster()).among(datasets[-1], shape)
    order = np.argsort(copies.ratios, kind="stable")
    firsts = np.sort(np.unique(copies.nearest[order], return_index=True)[1])  # each training image once
    shown = order[firsts[: grid_columns(compiled.model)]]
    rows = [
        np.concatenate([side.read(range(index, index + 1)) for index in indices])
        for side, indices in ((fake, shown), (real, copies.nearest[shown]))
    ]
    return pictures.grid(rows, pictures.MOST_SAMPLE_PIXELS), (
        f"Top row: the closest of {fake.count:,} generated images. Below each: its nearest among {real.count:,} "
        f"training images. Near copies, also when mirrored or shifted: {copies.share:.1%} of the generated images."
    )


def _pairs(compiled: CompiledModel, with_training_pairs: bool) -> tuple[np.ndarray | None, str]:
    model, shown = compiled.model, grid_columns(compiled.model)
    what = "pairs" if model.paired else "images"
    most, what = (
        (_MOST_UNRESIZED, f"{what}, a patch of each") if model.settings.crop == "patch" else (_MOST_PAIRS, what)
    )
    datasets, is_held_out = domains.held_out_pairs(model, model.data_spec, model.settings, most, domains.VAL_FIRST)
    inputs = Images.of(datasets[0], most, model.data_spec.domains[0].shape)
    fake, real = generated_and_real(compiled, datasets, most, seed=0)
    blocks = [range(start, min(start + shown, fake.count)) for start in range(0, fake.count, shown)]
    found = fidelity.means(np.concatenate([fidelity.measure(fake.read(rows), real.read(rows)) for rows in blocks]))
    figures = (
        f"On {fake.count} {'held-out' if is_held_out else 'training'} {what}: "
        f"L1 {found['l1']:.4f}, PSNR {found['psnr']:.2f} dB, SSIM {found['ssim']:.3f}."
    )
    if not (is_held_out or with_training_pairs):
        return None, figures
    sheet = pictures.grid([side.read(blocks[0]) for side in (inputs, fake, real)], pictures.MOST_SAMPLE_PIXELS)
    return sheet, f"Input, output and target. {figures}"
