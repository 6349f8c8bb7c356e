"""Settings as TOML."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from gan_dist.errors import UsageError
from gan_dist.ownership import has_text
from gan_dist.settings import migration

_RUN_MARK = "# The settings of this gan_dist run."
_TO_BYTES = {0x10FF00 + byte: 0xDC00 + byte for byte in range(128, 256)}
"""TOML cannot hold the bytes of a path that are not UTF-8, so private-use characters stand for them."""


class RunConfig(dict[str, Any]):
    """The settings from a file that a run wrote. It may be from an earlier release."""


def read_config(path: str | Path) -> dict[str, Any]:
    """The file's keys, spelt with underscores, however an editor encoded it."""
    try:
        raw = Path(path).expanduser().read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        table = tomllib.loads(migration.of_config_text(text))
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"The settings file {path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"The settings file {path} is not valid TOML: {error}. Lines look like: batch_size = 64, data = 'photos'."
        ) from None
    values: dict[str, Any] = RunConfig() if _RUN_MARK in text else {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise UsageError(f"The settings file {path} has a table [{key}]. Put every key at the top level.")
        if name in values:
            raise UsageError(f"The settings file {path} gives {name} twice. Remove one.")
        values[name] = value.translate(_TO_BYTES) if isinstance(value, str) else value
    return values


def is_run_config(path: Path) -> bool:
    return path.is_file() and has_text(path, _RUN_MARK)


def format_config(values: Mapping[str, Any]) -> str:
    table = tomli_w.dumps({name: value for name, value in values.items() if value is not None})
    table = table.translate({byte: f"\\U{private:08X}" for private, byte in _TO_BYTES.items()})
    return f"{_RUN_MARK} Pass this file as --config to repeat it.\n{table}"
