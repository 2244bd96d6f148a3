"""Sphinx's settings for `make docs`. The site's root is the repository's, so links work in both."""

from __future__ import annotations

import re
from typing import Any

project = html_title = "gpupipe"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/guides/*.md", "docs/reference/*.md"]
myst_heading_anchors = 3
smartquotes = False
html_theme = "furo"
html_show_copyright = html_copy_source = html_use_index = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]


def setup(app: Any) -> None:
    app.connect("source-read", _add_menu)


def _add_menu(_: Any, page: str, source: list[str]) -> None:
    """The menu is the README's table of pages, and below that the reference's list."""
    if page == "README":
        parts = re.findall(r"^\| (\w+) \| (\[.*)", source[0], re.MULTILINE)
    elif page == "docs/reference/README":
        parts = [("", "".join(re.findall(r"^- .*", source[0], re.MULTILINE)))]
    else:
        return
    for caption, links in parts:
        pages = re.findall(r"\[(.*?)\]\((.*?)\.md\)", links)
        lines = [":hidden:", *[f":caption: {caption}"] * bool(caption), ""]
        lines += [f"{title} <{path}>" for title, path in pages]
        source[0] += "\n```{toctree}\n" + "\n".join(lines) + "\n```\n"
