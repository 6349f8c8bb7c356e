"""The README.md of an exported run, in the form that Hugging Face shows as a model card."""

import json
import re
from collections.abc import Collection

from gan_dist import __version__
from gan_dist.run_storage.checkpoint import Record
from gan_dist.settings.files import format_config
from gan_dist.settings.schema import flag

SEAL = "<!-- Written by gan-dist export."
_COMMANDS = {
    "generate": "gan-dist generate RUN --count 16 --out images",
    "translate": "gan-dist translate RUN inputs --out translated",
    "reconstruct": "gan-dist reconstruct RUN inputs --out reconstructed",
}


def text(record: Record, abilities: Collection[str], is_conditional: bool, has_code: bool, sample: str | None) -> str:
    """Whatever a user has named stands in a code block, where it cannot be taken for markup."""
    generates = "generate" in abilities
    commands = [command for ability, command in _COMMANDS.items() if ability in abilities]
    commands += ["gan-dist generate RUN --per-class 100 --out labelled"] * (generates and is_conditional)
    commands.append("gan-dist train --init-from RUN --data my-images --out runs/fine-tuned")
    parts = [
        "---\nlibrary_name: gan_dist\n"
        f"pipeline_tag: {'unconditional-image-generation' if generates else 'image-to-image'}\ntags:\n- gan\n---",
        f"# {'An image generator' if generates else 'An image-to-image model'} for gan_dist",
        f"These are the weights of step {record.step:,}, exported by gan_dist {__version__}.",
        f"![Samples]({sample})" if sample else "There are no samples, since they would show the inputs.",
        "## Use it",
        "`RUN` is this folder, or `hf://OWNER/NAME` once it is on Hugging Face."
        + " The model is Python code, so read `model.py` and `modules` before you give `--trust-code`." * has_code,
        _block("sh", "\n".join(command + " --trust-code" * has_code for command in commands)),
        *(["## Classes", _block("json", _json(record.classes))] if is_conditional else []),
        "## Scores",
        *_scores(record),
        "## Settings",
        *_withheld(record),
        _block("toml", format_config(record.settings).partition("\n")[2].rstrip()),
    ]
    return "\n\n".join(parts) + "\n\n"


def _scores(record: Record) -> list[str]:
    if not record.score:
        return ["This checkpoint was not scored in training. `gan-dist evaluate RUN --data IMAGES` scores it."]
    rows = "".join(
        f"\n| {name} | {value:.4g} |"
        for name, value in record.score.items()
        if name != "protocol" and name.isidentifier()
    )
    return [
        f"| metric | value |\n| --- | --- |{rows}",
        "Compare them only with scores of the same protocol:",
        _block("json", _json(record.score["protocol"])),
    ]


def _withheld(record: Record) -> list[str]:
    flags = ", ".join(f"`{flag(name)}`" for name in record.withheld or () if name.isidentifier())
    return [f"These held paths, which are left out: {flags}."] if flags else []


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=1 if isinstance(value, dict) else None)


def _block(language: str, content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content}\n{fence}"
