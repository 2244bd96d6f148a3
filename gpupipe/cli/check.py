"""gpupipe check"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gpupipe.cli import options
from gpupipe.cli.inputs import open_input, summary
from gpupipe.cli.layout import Layout
from gpupipe.cli.output import (
    BAD_DATA,
    FINE,
    Block,
    Outcome,
    counted,
    line,
    table,
    with_flags,
    working,
)

if TYPE_CHECKING:
    from gpupipe.tools.check import CheckReport

_MOST_ROWS, _MOST_BAD, _MOST_ALIKE = 20, 200, 5


def check(
    target: options.RequiredTarget,
    image: options.Image = None,
    label: options.Label = None,
    masks: options.Masks = None,
    root: options.Root = None,
    shape: options.Shape = None,
    arg: options.Arguments = None,
    as_json: options.Json = False,
) -> Outcome:
    """Read every sample, and list the bad ones.

    Also counts classes, sizes, formats and byte-identical duplicates. Exits with 1 if any sample
    is bad. For a hand-written dataset, it names the mistakes, and exits with 1 if one changes the
    data.
    """
    pipeline = open_input(target, Layout(image, label, masks, root, shape, arg))
    if isinstance(pipeline, dict):
        from gpupipe.cli import handwritten

        return handwritten.check(pipeline)
    from gpupipe.pipeline import recipe_of
    from gpupipe.tools.check import check as read_everything

    with working("Reading") as update:
        report = read_everything(
            recipe_of(pipeline), lambda done, total: update(done, total, f"Read {done:,}")
        )
    blocks = [line("Source:", summary(pipeline)), *_contents(report), *_faults(report)]
    data = {"source": summary(pipeline), **report.as_json()}
    return Outcome(data, blocks, BAD_DATA if report.bad else FINE)


def _contents(report: CheckReport) -> Iterator[Block]:
    if spread := report.size_spread():
        sizes = [f"{name} {height} × {width}" for name, (height, width) in spread.items()]
        same = "all {} × {}".format(*spread["median"])
        yield line(
            "Sizes:", f"{', '.join(sizes) if len(report.sizes) > 1 else same} (height × width)"
        )
    if values := sorted(report.mask_values):
        listed = ", ".join(map(str, values[:_MOST_ROWS]))
        yield line("Mask values:", listed + f", … {values[-1]}" * (len(values) > _MOST_ROWS))
    yield from _counts("Format", "Samples", dict(report.formats.most_common()))
    yield from _counts("Class", "Samples", report.classes)
    yield from _counts("Box class", "Boxes", report.boxes or {})


def _counts(what: str, unit: str, counts: Mapping[str, int]) -> Iterator[Block]:
    """A long list shows its two ends, since the rare classes matter as much as the common."""
    rows = [(name, f"{count:,}") for name, count in counts.items()]
    if len(rows) > _MOST_ROWS:
        rows.sort(key=lambda row: -counts[row[0]])
        half = _MOST_ROWS // 2
        rows[half:-half] = [(f"… {len(rows) - _MOST_ROWS:,} more", "")]
    if rows:
        yield from ("", table((what, unit), rows, right=[1]))


def _faults(report: CheckReport) -> Iterator[Block]:
    if groups := report.duplicates:
        yield from ("", line(f"{counted(len(groups), 'group')} of identical images", "", "yellow"))
        for group in sorted(groups, key=lambda group: not group["labels_differ"])[:_MOST_ROWS]:
            paths = group["paths"]
            names = " = ".join(paths[:3]) + f" and {len(paths) - 3:,} more" * (len(paths) > 3)
            yield line("", f"  {names}{' (their labels differ)' * group['labels_differ']}")
        yield from _rest(len(groups) - _MOST_ROWS)
    yield ""
    alike: dict[str, list[dict[str, Any]]] = {}
    for bad in report.bad:  # what is quoted, and any number, is a sample's own
        alike.setdefault(re.sub(r"b?['\"].*|\d+", "", bad["reason"]), []).append(bad)
    lines = []
    for same in alike.values():
        more = f", and {len(same) - 1:,} more like it" * (len(same) > _MOST_ALIKE)
        named = same[:1] if more else same
        lines += [line(f"{bad['path']}{more}:", with_flags(bad["reason"]), "red") for bad in named]
    yield from lines[:_MOST_BAD]
    yield from _rest(len(lines) - _MOST_BAD)
    verdict = f"{len(report.bad):,} bad." if report.bad else "none bad."
    style = "bold red" if report.bad else "bold green"
    yield line(f"{counted(report.samples, 'sample')}, {verdict}", "", style)


def _rest(count: int) -> list[Block]:
    return [f"… and {count:,} more, which --json lists."] if count > 0 else []
