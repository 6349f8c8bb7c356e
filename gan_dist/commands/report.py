"""Write one self-contained HTML page about one or more runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gan_dist import cli, console
from gan_dist.errors import UsageError
from gan_dist.files import check_writable
from gan_dist.inference.options import TrustOptions
from gan_dist.runtime.quiet import import_tensorflow
from gan_dist.settings.flags import parse
from gan_dist.urls import is_url


@dataclass(frozen=True, kw_only=True)
class Options(TrustOptions):
    runs: tuple[str, ...]
    """Run folders, the URLs of backups, or hf://OWNER/NAME."""
    out: str | None = None
    """The page. Default: report.html, in the run if it is one folder, and otherwise here."""
    table: str | None = None
    """Also write the table of results to this .csv or .json file, with a row for runs that differ only in --seed."""
    nearest: bool = False
    """Add training images: the closest to generated ones, and those in the sample grids of a translator."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, "report", argv, ["runs"])
    import_tensorflow(lean=True)
    from gan_dist.inference.reporting import view
    from gan_dist.output.comparison import Comparison, claim_table, write_table
    from gan_dist.output.page import claim_page, write_report

    home = options.runs[0] if len(options.runs) == 1 and not is_url(options.runs[0]) else ""
    out = Path(options.out or Path(home, "report.html")).expanduser()
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Give a file, such as {out / 'report.html'}.")
    claim_page(out)
    if table := options.table and Path(options.table).expanduser():
        claim_table(table)
    views = [view(run, options.nearest, options.trust_code) for run in options.runs]
    check_writable(out.parent, str(out))
    write_report(out, views)
    if table:
        write_table(table, Comparison(views))
    console.say(f"Wrote {out} and {table}" if table else f"Wrote {out}")


if __name__ == "__main__":
    cli.run(main)
