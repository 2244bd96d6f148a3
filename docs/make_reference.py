"""Write docs/reference from the docstrings: python -m docs.make_reference"""

from __future__ import annotations

import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpupipe as gp
from gpupipe.compat import tfa_image

FOLDER = Path(__file__).parent / "reference"
# Each page's title, and the modules whose public names it holds. The first that fits counts.
PAGES = {
    "sources": ("Sources", ("readers", "tools.sample")),
    "pipeline": ("Pipeline", ("pipeline", "decoding")),
    "loader": ("Loader", ("loader", "errors")),
    "transforms": ("Transforms", ("device", "transforms", "base.draws")),
    "training": ("Training", ("training",)),
    "tuning": ("Tuning and comparing", ("tuning", "tools")),
    "tfa-image": ("tfa_image", ("compat",)),
}
_NOT_MADE_BY_USERS = ("Pipeline", "Loader", "Draws", "Comparison", "TuneResult", "DataError")
_SECTIONS = re.compile(r"^(Args|Attributes|Returns|Example|Notes):\n", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    name: str  # as users write it, such as "gp.Rotate" or "Pipeline.batch"
    value: Any

    @property
    def is_member(self) -> bool:
        return not self.name.startswith(("gp.", "tfa_image."))

    @functools.cached_property
    def sections(self) -> dict[str, str]:
        """The docstring's parts by their headings. The opening's is empty."""
        parts = ["", *_SECTIONS.split(inspect.cleandoc(self.value.__doc__) + "\n")]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return {heading: textwrap.dedent(text).strip() for heading, text in pairs}

    @property
    def signature(self) -> inspect.Signature | None:
        """Without types, which the docstring gives in words. None if users don't call it."""
        name = self.name.partition(".")[2]
        if not callable(self.value) or name in (*_NOT_MADE_BY_USERS, "PipelineWarning"):
            return None
        called = self.value.__init__ if inspect.isclass(self.value) else self.value
        given = () if called is object.__init__ else inspect.signature(called).parameters.values()
        shown = (each for each in given if each.name not in ("self", "unknown"))
        return inspect.Signature([each.replace(annotation=each.empty) for each in shown])


def entries() -> Iterator[Entry]:
    """Every public name, each class followed by the members that it documents."""
    for prefix, module in ("gp", gp), ("tfa_image", tfa_image):
        for name in sorted(module.__all__, key=lambda name: _place(getattr(module, name))):
            yield Entry(f"{prefix}.{name}", value := getattr(module, name))
            for member, own in vars(value).items() if inspect.isclass(value) else ():
                is_public = member[0] != "_" or member in ("__call__", "__len__")
                is_code = isinstance(own, property | functools.cached_property)
                if is_public and (is_code or inspect.isfunction(own)) and own.__doc__:
                    yield Entry(f"{name}.{member}", own)


def pages() -> dict[Path, str]:
    texts = {
        page: f"# {title}\n\n<!-- Made by `make docs`. Edit the docstrings, not this file. -->\n\n"
        "The examples use [these names](README.md).\n"
        for page, (title, _) in PAGES.items()
    }
    for entry in entries():
        if not entry.is_member:
            module = entry.value.__module__.removeprefix("gpupipe.")
            page = next(page for page, (_, own) in PAGES.items() if module.startswith(own))
        texts[page] += "\n" + _markdown(entry)
    return {FOLDER / f"{page}.md": text for page, text in texts.items()}


def _place(value: Any) -> tuple[int, str]:
    """Pages list the names in the order of their modules in `PAGES`, and then by the alphabet."""
    modules = [f"gpupipe.{module}" for _, own in PAGES.values() for module in own]
    rank = next(n for n, module in enumerate(modules) if value.__module__.startswith(module))
    return rank, value.__name__.lower()


def _markdown(entry: Entry) -> str:
    parts = [f"{'###' if entry.is_member else '##'} `{entry.name.partition('.')[2]}`"]
    if (signature := entry.signature) is not None:
        call = f"{entry.name}{signature}"
        call = textwrap.fill(call, 76, subsequent_indent="    ", break_long_words=False)
        parts.append(f"```py\n{call}\n```")
    for heading, text in entry.sections.items():
        if heading == "Example":
            parts += ["**Example**", f"```py\n{text}\n```"]
            continue
        if heading in ("Args", "Attributes"):
            text = re.sub(r"^(\S[^:]*):", _named_item, text, flags=re.MULTILINE)
            text = text.replace("\n    ", "\n  ")
        text = re.sub(r"docs/([\w/-]+\.md)", _link, text)
        parts += [f"**{heading.replace('Args', 'Arguments')}**", text] if heading else [text]
    return "\n\n".join(parts) + "\n"


def _named_item(names: re.Match[str]) -> str:
    return "- " + ", ".join(f"`{name.strip()}`" for name in names[1].split(",")) + ":"


def _link(path: re.Match[str]) -> str:
    title = (FOLDER.parent / path[1]).read_text("utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{title}](../{path[1]})"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
