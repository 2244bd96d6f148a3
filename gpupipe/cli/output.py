"""What a command gives back, and the pieces that show it. Users' text is never read as markup."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from gpupipe.errors import printable

FINE, BAD_DATA, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

Block = str | Text | Table


@dataclass(frozen=True)
class Outcome:
    """A command's result, both for programs and for people."""

    data: dict[str, Any]
    blocks: Sequence[Block]
    code: int = FINE


def show(blocks: Iterable[Block], console: Console = stdout) -> None:
    for block in blocks:
        if isinstance(block, str):
            block = "\n".join(map(printable, block.split("\n")))
        # The terminal wraps lines, so that a path or a command can be copied whole.
        console.print(block, soft_wrap=not isinstance(block, Table))


def line(label: str, text: str = "", style: str = "bold") -> Text:
    return Text.assemble((printable(label), style), " " * bool(label and text), printable(text))


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()
) -> Table:
    """A plain table, with the columns numbered in `right` aligned for numbers."""
    result = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for number, heading in enumerate(headings):
        result.add_column(heading, justify="right" if number in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def start_tensorflow() -> None:
    """Import it without the notices that it prints before it has read its log level."""
    with working("Starting TensorFlow"), open(os.devnull, "wb") as nowhere:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3" or "tensorflow" in sys.modules:
            return
        own = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
        finally:
            os.dup2(own, 2)
            os.close(own)


def with_flags(advice: str) -> str:
    """The library names Python's arguments, so add the flag for one that has it."""
    found = re.search(r"\b(image|label|root|shape|mask|ram_budget|step_ms)s?=(?!None)", advice)
    if found is None:
        return advice
    flag = {"mask": "masks"}.get(found[1], found[1]).replace("_", "-")
    sides = re.match(r"\(((?:\d+, )+\d+)\)", advice[found.end() :])
    value = f" {sides[1].replace(', ', 'x')}" if sides else ""
    return f"{advice} On the command line, {found[0]} is --{flag}{value}."


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@contextlib.contextmanager
def working(what: str) -> Iterator[Callable[..., None]]:
    """Show progress on a terminal. Yields `update(done, total, what=None)`."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(24)
    progress = Progress(*columns, TimeElapsedColumn(), console=stderr, transient=True)
    task = progress.add_task(what, total=None)

    def update(done: float, total: float | None, what: str | None = None) -> None:
        progress.update(task, completed=done, total=total, description=what and printable(what))

    with progress if stderr.is_terminal else contextlib.nullcontext():
        yield update
