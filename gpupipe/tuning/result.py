"""What the tuner found, as data and as text."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gpupipe.base import machine
from gpupipe.errors import printable
from gpupipe.plan.settings import AUTOTUNE
from gpupipe.tuning.advice import DOING, WORTH_DOING, Advice
from gpupipe.tuning.buffers import BufferStudy

Grid = list[list[str]]  # the first row is the heading

_LOOKS_FASTER = 1.05


@dataclass(frozen=True)
class Measured:
    """One candidate."""

    settings: dict[str, Any]
    images_per_second: float | None  # None if it couldn't run
    runs: tuple[float, ...]
    memory_bytes: int
    failure: str | None = None
    varies: str | None = None  # the one setting in which it differs from the trial `varied_from`
    varied_from: int | None = None

    def error(self, noise: float) -> float:
        """The standard error of the rate, given one run's relative `noise`."""
        return statistics.mean(self.runs) * noise / len(self.runs) ** 0.5


@dataclass(frozen=True)
class Mistake:
    """Something wrong in a hand-written dataset. `where` is such as "train.py:14"."""

    kind: str
    where: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.where}: {self.kind}: {self.problem}\n  Remedy: {self.remedy}"


@dataclass(kw_only=True, repr=False)
class TuneResult:
    """What `autotune` found. Print it for a summary.

    Attributes:
        best: The chosen settings, by their names in `options`, `shuffle_buffer`, and `cache`, which
            the profile turns on, or None. -1 is tf.data's AUTOTUNE.
        images_per_second: The rate with those settings. None if nothing was measured.
        bottleneck: The slowest stage with those settings: `"read"`, `"decode"`, `"map"`,
            `"transfer"`, `"augment"` or `"model"`. None if the stages weren't all timed.
        stages: Images a second of each stage alone.
        profile: The path of the saved profile, or None.
        interrupted: Whether Ctrl-C ended the search. Nothing is saved then.
        dataset: For a hand-written dataset, the same elements in the same order with the tuned
            parallelism and prefetch. `best`, `bottleneck` and `stages` then name its own stages,
            such as `"map at train.py:14"`. None for a pipeline.
        mistakes: A hand-written dataset's, each with `kind`, `where`, `problem` and `remedy`.

    Example:
        print(result.bottleneck, result.best)
    """

    best: dict[str, Any]
    images_per_second: float | None = None
    bottleneck: str | None = None
    stages: dict[str, float] = field(default_factory=dict)
    profile: str | None = None
    interrupted: bool = False
    dataset: Any = None
    mistakes: list[Mistake] = field(default_factory=list)
    _details: Details

    @property
    def speedup(self) -> float | None:
        """The tuned rate over the untuned one. None unless both were measured.

        Example:
            print(result.speedup)
        """
        untuned, rate = self._details.baseline_rate, self.images_per_second
        return rate / untuned if rate and untuned else None

    def as_json(self) -> dict[str, Any]:
        """All of it as JSON-ready data, as `gpupipe autotune --json` prints it.

        Example:
            for advice in result.as_json()["advice"]:
                print(advice["text"])

        Notes:
            - `autotune_images_per_second` is the defaults' rate, and `noise` one run's relative
              standard deviation. `bottleneck_before` is the slowest stage before tuning.
            - `trials` has each candidate's `settings`, `images_per_second` (null after a
              `failure`), `runs` and `memory_bytes`.
            - `shuffle` has the `verdict`, and `buffers` with `size`, `stall_seconds`,
              `memory_bytes`, `mixing` and `fits`. It is null with no `shuffle()`.
            - Each `advice` has its `text`, and the `line` to add, `images_per_second` and
              `memory_bytes` of its change. `notes` are sentences.
            - `memory_bytes` is what the chosen settings hold when every buffer is full, and
              `ram_budget` the limit. `seconds` and `startup_seconds` say how long it took, and
              `profile` and `report` which files were written.
        """
        details, study = self._details, self._details.study
        return {
            "target": details.target,
            "device": details.device,
            "best": dict(self.best),
            "images_per_second": self.images_per_second,
            "autotune_images_per_second": details.baseline_rate,
            "speedup": self.speedup,
            "noise": details.noise,
            "trials": [asdict(trial) | {"runs": list(trial.runs)} for trial in details.trials],
            "bottleneck": self.bottleneck,
            "bottleneck_before": details.bottleneck_before,
            "stages": dict(self.stages),
            "shuffle": None
            if study is None
            else {
                "buffers": [asdict(buffer) for buffer in study.buffers],
                "exact_is_possible": study.exact_is_possible,
                "exact_is_used": study.exact_is_used,
                "verdict": study.verdict,
            },
            "memory_bytes": details.memory_bytes,
            "ram_budget": details.ram_budget,
            "advice": [asdict(advice) for advice in details.advice],
            "mistakes": [asdict(mistake) for mistake in self.mistakes],
            "notes": list(details.notes),
            "seconds": details.seconds,
            "startup_seconds": details.startup_seconds,
            "interrupted": self.interrupted,
            "profile": self.profile,
            "report": details.report,
        }

    def __str__(self) -> str:
        return "\n".join(map(printable, _lines(self)))

    __repr__ = __str__


@dataclass(kw_only=True)
class Details:
    target: str
    device: str
    ram_budget: int = 0
    memory_bytes: int | None = None
    trials: list[Measured] = field(default_factory=list)  # the default settings come first
    noise: float | None = None
    bottleneck_before: str | None = None
    study: BufferStudy | None = None
    advice: list[Advice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    startup_seconds: float = 0.0
    report: str | None = None

    @property
    def baseline_rate(self) -> float | None:
        return self.trials[0].images_per_second if self.trials else None


def details_of(result: TuneResult) -> Details:
    return result._details  # noqa: SLF001


def show_value(value: Any) -> str:
    return {AUTOTUNE: "AUTOTUNE", None: "none"}.get(value, str(value))


def show_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={show_value(v)}" for k, v in settings.items() if v is not None)


def best_settings(result: TuneResult) -> str:
    """An exact shuffle has no use for the buffer's size."""
    study = details_of(result).study
    unused = {"shuffle_buffer": None} if study is not None and study.exact_is_used else {}
    return show_settings(result.best | unused)


def headline(result: TuneResult) -> str:
    """The verdict: how much faster, and why."""
    details, rate = details_of(result), result.images_per_second
    if rate is None:
        return "Nothing was measured."
    plain, ours = details.trials[0], f"{rate:,.0f} images a second"
    changes = {k: v for k, v in result.best.items() if v != plain.settings[k]}
    if result.speedup is None:
        return f"{ours}. The default settings were passed over: the run {plain.failure}."
    if changes:
        why = "keeping decoded samples in memory" if "cache" in changes else show_settings(changes)
        return f"{result.speedup:.1f} times as fast, by {why}: {ours}."
    limit = f": {DOING[result.bottleneck].lower()} is the limit" if result.bottleneck else ""
    gains = [
        (a.images_per_second / rate, a.line)
        for a in details.advice
        if a.line and a.images_per_second
    ]
    # A cache comes before an echo, which adds no new images.
    gains.sort(key=lambda gain: (gain[1].startswith(".echo"), -gain[0]))
    for gain, line in gains:
        if gain > WORTH_DOING:
            return f"{gain:.1f} times as fast if you add {line}{limit}, at {ours}."
    if len(details.trials) < 2:
        return f"There was no time to try other settings{limit}, at {ours}."
    return f"No faster than the default settings{limit}, at {ours}."


def noise_note(details: Details) -> str:
    return "" if details.noise is None else f"One run varies by about {details.noise:.0%}."


def diagnosis(result: TuneResult) -> str:
    before = details_of(result).bottleneck_before
    moved = f" (before tuning: {before})" if before != result.bottleneck else ""
    return f"Bottleneck: {result.bottleneck}{moved}" if result.bottleneck else ""


def memory_use(details: Details) -> str:
    if details.memory_bytes is None:
        return ""
    used, budget = map(machine.format_bytes, (details.memory_bytes, details.ram_budget))
    return f"Buffers and caches hold about {used} of memory when full, within a budget of {budget}."


def outcome(result: TuneResult) -> str:
    if result.interrupted:
        return "Interrupted: these are the best settings so far, and nothing was saved."
    return f"Saved to {result.profile}" if result.profile else "Nothing was saved."


def buffer_table(study: BufferStudy) -> Grid:
    rows = [["Shuffle buffer", "Stall an epoch", "Memory", "Mixing", ""]]
    for buffer in study.buffers:
        chosen = buffer.size == study.chosen.size and not study.exact_is_used
        rows.append(
            [
                f"{buffer.size:,}",
                f"{'' if buffer.stall_is_measured else '~'}{buffer.stall_seconds:,.2f} s",
                machine.format_bytes(buffer.memory_bytes),
                "unknown" if buffer.mixing is None else f"{buffer.mixing:.0%}",
                ", ".join(["chosen"] * chosen + ["too large"] * (not buffer.fits)),
            ]
        )
    if study.exact_is_possible:
        rows.append(["exact", "none", "none", "100%", "in use" * study.exact_is_used])
    return rows


def trial_table(result: TuneResult) -> Grid:
    trials = details_of(result).trials
    rows = [["Change from the defaults", "Images a second", "Runs", "Memory", ""]]
    for trial in trials:
        changes = {k: v for k, v in trial.settings.items() if v != trials[0].settings[k]}
        rows.append(
            [
                show_settings(changes) or "none",
                "" if trial.images_per_second is None else f"{trial.images_per_second:,.0f}",
                str(len(trial.runs)),
                machine.format_bytes(trial.memory_bytes),
                trial.failure or _remark(trial, result),
            ]
        )
    return rows


def _remark(trial: Measured, result: TuneResult) -> str:
    if trial.settings == result.best:
        return "chosen"
    if (trial.images_per_second or 0) < _LOOKS_FASTER * (result.images_per_second or 0):
        return ""
    return "no time to confirm it" if len(trial.runs) < 2 else "its lead is within the noise"


def _lines(result: TuneResult) -> Iterator[str]:
    details = details_of(result)
    yield headline(result)
    yield f"{details.target} on {details.device}"
    best = f"Best: {best_settings(result)}" * bool(result.best)
    yield from wrapped(best, memory_use(details), noise_note(details))
    if details.trials:
        yield from aligned(trial_table(result))
    if result.stages:
        rates = ([name, f"{rate:,.0f}", ""] for name, rate in result.stages.items())
        yield from aligned([["Stage alone", "Images a second", ""], *rates])
        yield from wrapped(diagnosis(result), *(advice.text for advice in details.advice))
    if details.study is not None:
        yield from aligned(buffer_table(details.study))
        yield from wrapped(details.study.verdict)
    yield ""
    yield from wrapped(*details.notes)
    yield outcome(result)
    if details.report:
        yield f"Report: {details.report}"


def wrapped(*paragraphs: str) -> Iterator[str]:
    for paragraph in paragraphs:
        yield from textwrap.wrap(paragraph, 80, subsequent_indent="  ", break_on_hyphens=False)


def aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """Numbers stand to the right, between a name and a remark."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield ""
    for name, *numbers, remark in table:
        cells = (number.rjust(width) for number, width in zip(numbers, widths[1:], strict=False))
        yield "  ".join(["", name.ljust(widths[0]), *cells, remark]).rstrip()
