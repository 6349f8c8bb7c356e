"""Refuse a --backup that lies in the wrong place, or that holds another run than the command describes."""

import json
from pathlib import Path

from gan_dist import urls
from gan_dist.data import domains
from gan_dist.data.storage.places import locate
from gan_dist.errors import UsageError
from gan_dist.job.request import Request
from gan_dist.job.resolve import Resolution
from gan_dist.run_storage.backup.restoring import Restoration
from gan_dist.run_storage.folder import RunFolder
from gan_dist.settings.layers import without_secrets
from gan_dist.settings.schema import Resume, annotations, declarations
from gan_dist.settings.training import LengthSettings, OutputSettings


def check_apart(url: str, folder: RunFolder) -> None:
    if not urls.is_url(place := locate(url)):
        backup, out = Path(place).resolve(), folder.path.resolve()
        if backup.is_relative_to(out) or out.is_relative_to(backup):
            raise UsageError(f"--backup {url} and --out {folder.path} overlap. Give a backup in another place.")


def name_run(restoration: Restoration, request: Request, run: Resolution) -> None:
    """Before its first checkpoint, a run is known by the given settings, but for its length and its output."""
    domains.check_outside(run.model_class, run.settings, restoration.url, "--backup")
    file, flags = request.layers(schema := run.model_class.Settings)
    idle = {name for name, d in declarations(schema).items() if d.resume in (Resume.MACHINE, Resume.UNSTORED)}
    idle |= {*annotations(LengthSettings), *annotations(OutputSettings)}
    given = {name: value for name, value in without_secrets(file | flags).items() if name not in idle}
    restoration.name_run(json.dumps(given, sort_keys=True, default=str))
