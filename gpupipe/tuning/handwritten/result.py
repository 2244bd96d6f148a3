"""What the tuner found in a hand-written dataset, as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpupipe.errors import printable
from gpupipe.tuning.handwritten.diagnosis import CHANGING_THE_DATA
from gpupipe.tuning.result import Mistake, TuneResult, aligned, details_of, wrapped


@dataclass(kw_only=True, repr=False)
class DatasetResult(TuneResult):
    edits: list[tuple[str, str]] = field(default_factory=list)  # where, and the code to paste
    first_epoch_only: set[str] = field(default_factory=set)  # the stages before a cache

    def as_json(self) -> dict[str, Any]:
        edits = [{"where": where, "code": code} for where, code in self.edits]
        return super().as_json() | {"edits": edits}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        yield verdict(self.mistakes)
        if (rate := self.images_per_second) is None:
            yield "Its speed wasn't measured."
        elif len(details_of(self).trials) < 2:
            yield f"As it stands, it gives {rate:,.0f} images a second."
        elif (speedup := self.speedup or 1) > 1:
            yield f"{speedup:.1f} times as fast with the edits below: {rate:,.0f} images a second."
        elif self.edits:
            yield f"The edits below speed up the first epoch. Later ones give {rate:,.0f} a second."
        else:
            yield f"No other setting was surely faster, at {rate:,.0f} images a second."
        yield from listed(self.mistakes)
        if self.stages:
            rows = (
                [name, f"{rate:,.0f}", self._remark(name)] for name, rate in self.stages.items()
            )
            yield from aligned([["Stage alone", "Images a second", ""], *rows])
        if self.edits:
            yield from ("", "These edits keep the same elements in the same order:")
            yield from (f"  {where}: {code}" for where, code in self.edits)
        details = details_of(self)
        interrupted = ["Interrupted: this is what was found so far."] * self.interrupted
        report = [f"Report: {details.report}"] * bool(details.report)
        if notes := [*details.notes, *interrupted]:
            yield from ("", *wrapped(*notes))
        yield from report

    def _remark(self, name: str) -> str:
        if name == self.bottleneck:
            return "the bottleneck"
        return "first epoch only" * (name in self.first_epoch_only)


def verdict(mistakes: Sequence[Mistake]) -> str:
    wrong = sum(mistake.kind in CHANGING_THE_DATA for mistake in mistakes)
    if not wrong:
        return "No mistake that changes the data was found."
    return "1 mistake changes the data." if wrong == 1 else f"{wrong} mistakes change the data."


def listed(mistakes: Sequence[Mistake]) -> Iterator[str]:
    """A remedy stays on one line, so that its code can be copied."""
    for mistake in sorted(mistakes, key=lambda each: each.kind not in CHANGING_THE_DATA):
        yield from ("", f"{mistake.where}: {mistake.kind}")
        yield from wrapped(f"  {mistake.problem}")
        yield f"  {mistake.remedy}"
