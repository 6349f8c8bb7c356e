"""Labels in a file beside the images: a table as in Hugging Face's image folders, or StyleGAN's list."""

import csv
import io
import json
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree
from gan_dist.errors import UsageError

INDEX = "dataset.json"
NAMES = ("metadata.csv", "metadata.jsonl")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that begins with one of these, unless an apostrophe stands before it."""
_COLUMNS = {"filename", "label"}


def is_table(name: str) -> bool:
    return name.lower().endswith(NAMES) and posixpath.basename(name).lower() in NAMES


def as_cell(label: str) -> str:
    """The label as a table may hold it. A number, or a sign by itself, is no formula."""
    label = label.encode(errors="backslashreplace").decode()
    return f"'{label}" if _is_formula(label) else label


def _is_formula(text: str) -> bool:
    return len(text) > 1 and text.lstrip("'").startswith(FORMULA_STARTS) and not re.fullmatch(r"[-+][0-9.]+", text)


def read(tree: Tree, entry: Entry) -> dict[str, int | str] | None:
    """Each image's label, by its name in the tree. None without file_name and label columns, as in a caption table."""
    where, labels, has_columns = tree.describe(entry), dict[str, int | str](), False
    for line, found in _rows(tree, entry):
        row = {_letters(column): value for column, value in found.items()}
        has_columns |= row.keys() >= _COLUMNS
        path, label = str(row.get("filename") or ""), row.get("label")
        if isinstance(label, list | dict):
            raise UsageError(f"Line {line} of {where} has the label {label}. Give one number or word an image.")
        is_escaped = isinstance(label, str) and label.startswith("'") and _is_formula(label[1:])
        _add(labels, path, str(label)[1:] if is_escaped else label, entry, where)
    return labels if has_columns else None


class Index(NamedTuple):
    labels: dict[str, Any]
    classes: list[str]


def read_index(tree: Tree, entry: Entry) -> Index | None:
    """StyleGAN's {"labels": [[path, label], ...] or null}. None for another tool's file of that name."""
    where, labels = tree.describe(entry), dict[str, Any]()
    with tree.stream(entry) as file:
        content = file.read()
    try:
        index = json.loads(content, object_pairs_hook=tuple)  # as pairs, so that a repeated name shows
    except (ValueError, RecursionError) as error:
        if b"labels" not in content:
            return None
        raise UsageError(f"{where} is not valid JSON ({error}). Repair or remove it.") from None
    if not isinstance(index, tuple) or "labels" not in (index := dict(index)):
        return None
    rows = index["labels"] or ()
    are_pairs = isinstance(rows, list | tuple) and all(isinstance(x, list | tuple) and len(x) == 2 for x in rows)
    if not (are_pairs and all(isinstance(path, str) and "." in path for path, _ in rows)):
        return None
    for path, label in rows:
        is_one_hot = isinstance(label, list) and label.count(1) == 1 and label.count(0) == len(label) - 1 > 0
        label = label.index(1) if is_one_hot else label[0] if isinstance(label, list) and len(label) == 1 else label
        is_no_class = isinstance(label, tuple) or (isinstance(label, float) and not label.is_integer())
        _add(labels, path, [label] if is_no_class else label, entry, where)
    classes = index.get("classes")
    return Index(labels, list(map(str, classes)) if isinstance(classes, list) else [])


def _add(labels: dict[str, Any], path: str, label: Any, entry: Entry, where: str) -> None:
    path, text = path.strip().replace("\\", "/"), unicodedata.normalize("NFC", str(label).strip())
    if not path or label is None or not text:
        return
    name = posixpath.normpath(posixpath.join(posixpath.dirname(entry.name), unicodedata.normalize("NFC", path)))
    whole = text.removesuffix(".0")  # pandas writes 3.0 in a column that has a gap
    value = label if isinstance(label, list) else int(whole) if whole.removeprefix("-").isdecimal() else text
    own = urllib.parse.unquote(path.partition("/seed-")[0])
    if own.strip() == text and str(value) != own:  # a class of `generate --per-class` keeps its spelling, as in 007
        value = own
    if labels.setdefault(name, value) != value:
        raise UsageError(f"{where} gives {path} two labels, {labels[name]} and {value}. Remove one.")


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
