"""Hooks for mkdocs: the README as home page, and doctests shown as code."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

README = Path(__file__).parents[1] / "README.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README as the home page."""
    text = README.read_text(encoding="utf-8")
    # Files outside docs/ are no part of the site, so a link to one becomes plain text.
    text = re.sub(r"\[([^\]]+)\]\((?!docs/|https?:|#)[^)]+\)", r"\1", text)
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))
    return files


class FencedDoctests(griffe.Extension):
    """Fence the doctest that ends a docstring, which Markdown would take for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?ms)^>>> .*", fenced, obj.docstring.value)
