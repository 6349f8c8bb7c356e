"""Write docs/reference from the code: every flag with its help, and the public API with its docstrings."""

import argparse
import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gan_dist
from gan_dist import cli
from gan_dist.distributed.supervision.elastic import ElasticSettings
from gan_dist.protocol import registry
from gan_dist.settings.flags import Parser
from gan_dist.settings.layers import preset_values
from gan_dist.settings.schema import annotations

DOCS = Path(__file__).parents[1]
_NOTICE = "<!-- Generated from the code by `make reference`. Edit the docstrings, not this file. -->"
_POSITIONAL = ("run", "runs", "subject", "path", "folder", "input")


def commands_page() -> Iterator[str]:
    yield "# Commands and flags"
    yield "To look up a flag, search this page, or ask the command:"
    yield "```sh\ngan-dist train --model stylegan2 --help\n```"
    yield (
        "Each command also runs as `python -m gan_dist.NAME`. A flag without a value has an opposite, such as "
        "`--no-flip`. The flags of `train` are also the keys of `--config`, and the keywords of `gan_dist.fit`."
    )
    for name, purpose in cli.COMMANDS.items():
        module = importlib.import_module(f"gan_dist.{name.replace('-', '_')}")
        yield f"## {name}"
        if name == "train":
            yield from _train()
            continue
        schema = ElasticSettings if name == "elastic" else module.Options
        positional = [field for field in _POSITIONAL if field in annotations(schema)]
        yield f"`{' '.join(['gan-dist', name, *map(str.upper, positional)])}`: {purpose}."
        yield _table(Parser(name, None, schema, positional)._actions[1:])


def _train() -> Iterator[str]:
    yield "Every model takes these. A model's preset may have other defaults."
    shared = _flags(gan_dist.Settings)
    for group in Parser("train", None, gan_dist.Settings)._action_groups:
        if actions := [action for action in group._group_actions if action.dest != "help"]:
            yield f"### {str(group.title).capitalize()}"
            yield _table(actions)
    models = {name: registry.find(name) for name in registry.built_in()}
    for base in (
        gan_dist.PairedSettings,
        gan_dist.RestorationSettings,
        gan_dist.AugmentSettings,
        gan_dist.AdversarialSettings,
    ):
        users = [name for name, model in models.items() if issubclass(model.Settings, base)]
        own = {name: action for name, action in _flags(base).items() if name not in shared}
        shared |= own
        yield f"### For {', '.join(users)}"
        yield _table(own.values())
    for name, model in models.items():
        flags = _flags(model.Settings, preset_values(model.Settings, model.presets, "default"))
        yield f"### Only for {name}"
        yield f"Presets: {', '.join(f'`{preset}`' for preset in model.presets)}. The defaults are those of the first."
        yield _table(action for field, action in flags.items() if field in inspect.get_annotations(model.Settings))


def _flags(schema: type, defaults: dict[str, Any] | None = None) -> dict[str, argparse.Action]:
    return {action.dest: action for action in Parser("train", None, schema, defaults=defaults)._actions[1:]}


def _table(actions: Iterable[argparse.Action]) -> str:
    rows = ["| flag | meaning |", "| --- | --- |"]
    for action in actions:
        names = [name for name in action.option_strings if not name.startswith("--no-")] or [str(action.metavar)]
        meaning = re.sub(r"(?<![`\w-])(--[a-z][a-z0-9-]*)", r"`\1`", str(action.help).replace("%%", "%"))
        if "|" in str(action.metavar):
            meaning += f" One of `{str(action.metavar).replace('|', '`, `')}`."
        rows.append(f"| {', '.join(f'`{name}`' for name in names)} | {meaning} |")
    return "\n".join(rows)


def python_page() -> Iterator[str]:
    yield "# Python reference"
    yield (
        "The signatures and docstrings of the public API. [The library](../api.md) shows how to use it, and the fields "
        "of the settings classes are [the flags of `train`](commands.md#train)."
    )
    promised = (DOCS / "api.md").read_text() + (DOCS / "research.md").read_text()
    for module in (gan_dist, gan_dist.nn, gan_dist.optimizers, gan_dist.callbacks):
        yield f"## {module.__name__}"
        for name in module.__all__:
            item = getattr(module, name)
            yield f"### {name}"
            yield from _described(name, item)
            for member_name, member in vars(item).items() if inspect.isclass(item) else ():
                is_method = inspect.isfunction(member) or isinstance(member, classmethod)
                is_public = not member_name.startswith("_") and re.search(rf"[`.]{member_name}\(", promised)
                if is_method and is_public and member.__doc__:
                    yield from _described(f"{name}.{member_name}", getattr(item, member_name))


def _described(name: str, item: Any) -> Iterator[str]:
    is_made_for_the_user = name in ("Run", "Model", "AdversarialModel", "Callback", "UsageError")
    if not (is_made_for_the_user or name.endswith("Settings")):
        yield f"```python\n{name}{_signature(item)}\n```"
    doc = inspect.cleandoc(item.__doc__ or "")
    if doc and not (dataclasses.is_dataclass(item) and doc.startswith(f"{name}(")):
        yield doc
    if inspect.isclass(item) and _is_ours(item.__init__) and item.__init__.__doc__:
        yield inspect.cleandoc(item.__init__.__doc__)


def _is_ours(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("gan_dist.")


def _signature(item: Any) -> str:
    """Without annotations, whose text differs between versions of Python and NumPy."""
    found = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    parameters = [p.replace(annotation=p.empty) for name, p in found.items() if name != "self"]
    return re.sub(r"=<[^>]*>", "=...", str(inspect.Signature(parameters)))


def pages() -> dict[Path, str]:
    return {
        DOCS / "reference" / name: "\n\n".join([_NOTICE, *parts]) + "\n"
        for name, parts in (("commands.md", commands_page()), ("python.md", python_page()))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
