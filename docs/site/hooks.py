"""MkDocs hooks for what the manual has outside docs/: the README, the changelog, and linked source files."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
_LINK_OUTSIDE = re.compile(r"\]\(\.\./((?:examples|launch)/[^)]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = re.sub(r'(\]\(|src=")docs/', r"\1", (ROOT / "README.md").read_text())
    linked = {name for page in files.documentation_pages() for name in _LINK_OUTSIDE.findall(page.content_string)}
    for name in sorted(linked):
        if (ROOT / name).is_file():  # otherwise MkDocs reports the link
            files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "CHANGELOG.md", abs_src_path=str(ROOT / "CHANGELOG.md")))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return _LINK_OUTSIDE.sub(r"](\1)", markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Keep a flag on one line, where a browser would break it at its hyphens."""
    return re.sub(r"<code>(?=--[\w-]+</code>)", '<code style="white-space: nowrap">', html)
