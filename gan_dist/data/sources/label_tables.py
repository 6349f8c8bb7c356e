"""Labels in a table beside the images, as in Hugging Face's image folders."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError

NAMES = ("metadata.csv", "metadata.jsonl")
_COLUMNS = {"filename", "label"}


def is_table(name: str) -> bool:
    return name.lower().endswith(NAMES) and posixpath.basename(name).lower() in NAMES


def read(tree: Tree, entry: Entry) -> dict[str, int | str] | None:
    """Each image's label, by its name in the tree. None without file_name and label columns, as in a caption table."""
    where, labels, has_columns = tree.describe(entry), dict[str, int | str](), False
    for line, found in _rows(tree, entry):
        row = {_letters(column): value for column, value in found.items()}
        has_columns |= row.keys() >= _COLUMNS
        path, label = str(row.get("filename") or "").strip().replace("\\", "/"), row.get("label")
        if isinstance(label, list | dict):
            raise UsageError(f"Line {line} of {where} has the label {label}. Give one number or word an image.")
        if not path or label is None or not (text := unicodedata.normalize("NFC", str(label).strip())):
            continue
        name = posixpath.normpath(posixpath.join(posixpath.dirname(entry.name), unicodedata.normalize("NFC", path)))
        # pandas writes 3.0 in a column that has a gap.
        value = int(whole) if (whole := text.removesuffix(".0")).removeprefix("-").isdecimal() else text
        if labels.setdefault(name, value) != value:
            raise UsageError(f"{where} gives {path} two labels, {labels[name]} and {value}. Remove one.")
    return labels if has_columns else None


def _letters(column: Any) -> str:
    return re.sub(r"[\s_-]", "", str(column).lower())


def _rows(tree: Tree, entry: Entry) -> Iterator[tuple[int, dict[Any, Any]]]:
    where, number = tree.describe(entry), 0
    try:
        with io.TextIOWrapper(tree.stream(entry), "utf-8-sig", newline="") as file:
            if entry.name.lower().endswith(".jsonl"):
                for number, line in enumerate(file, start=1):
                    if line.strip():
                        yield number, dict(json.loads(line))
                return
            for first, header in enumerate(file, start=1):  # a title may stand above the header row
                # A spreadsheet separates with semicolons where the comma is the decimal mark.
                delimiter = max(",;\t", key=header.count)
                columns = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])
                if set(map(_letters, columns)) >= _COLUMNS:
                    rows = csv.DictReader(file, columns, delimiter=delimiter, skipinitialspace=True, strict=True)
                    for row in rows:
                        yield (number := rows.line_num + first), row
    except UnicodeDecodeError:
        raise UsageError(f"{where} is not UTF-8. Save it as UTF-8, which a spreadsheet calls CSV UTF-8.") from None
    except (csv.Error, ValueError, TypeError) as error:
        raise UsageError(f"{where} cannot be read near line {max(number, 1)} ({error}). Repair or remove it.") from None
