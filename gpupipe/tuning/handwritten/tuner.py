"""One run of the tuner on a hand-written dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.errors import DataError, gist
from gpupipe.tuning.consumers import Consume
from gpupipe.tuning.handwritten.costs import Costs, costly_work
from gpupipe.tuning.handwritten.diagnosis import diagnose
from gpupipe.tuning.handwritten.knobs import Knob, is_open, knobs_of, prefetch_knob
from gpupipe.tuning.handwritten.result import DatasetResult
from gpupipe.tuning.handwritten.running import first_elements, quick, rows_in
from gpupipe.tuning.handwritten.stages import KEEPING, Dataset, Edit, Stage, state_kept
from gpupipe.tuning.measure import steady_rate
from gpupipe.tuning.result import Details, Measured, Mistake
from gpupipe.tuning.running import Limits, OutOfTime
from gpupipe.tuning.search import Search

Turned = dict[Knob, int]

_WORTH_NAMING = 1.15  # times as fast
_REPLAYED = 64  # samples, in place of a full cache


def tune_dataset(
    held: Mapping[str, Dataset], step: Consume | None, deadline: float, only_timing: float = 0
) -> DatasetResult:
    """With `only_timing`, it is timed as it stands for about that many seconds."""
    start = time.perf_counter()
    name, dataset = next(iter(held.items()))
    found = diagnose(held, Limits(deadline))
    details = Details(target=f"dataset{name}", device="CPU", notes=found.notes)
    result = DatasetResult(best={}, dataset=dataset, mistakes=found.mistakes, _details=details)
    if found.can_run:
        tuner = _Tuner(found.last, step, Limits(deadline), result, details)
        try:
            with state_kept([dataset]):
                tuner.time_as_it_is(only_timing) if only_timing else tuner.run()
        except OutOfTime:
            details.notes.append("There was no time to measure everything. Allow a longer budget.")
        except KeyboardInterrupt:
            result.interrupted = True
        except tf.errors.OpError as error:
            reason = f"the dataset raised an error: {gist(error)}"
            raise DataError(found.last.where, reason) from error
        tuner.finish()
    details.seconds = time.perf_counter() - start
    return result


class _Tuner:
    def __init__(
        self, last: Stage, step: Consume | None, limits: Limits, result: DatasetResult, to: Details
    ) -> None:
        self._last, self._step, self._limits = last, step, limits
        self._result, self._details = result, to
        self._window = float(np.clip(limits.left() / 50, 0.2, 1.5))
        self._timed = Costs.worth_timing(last)
        each = float(np.clip(limits.left() / 10 / max(len(self._timed), 1), 0.08, 0.4))
        self._costs = Costs(each, limits)
        self._serial: dict[Stage, float] = {}
        self._turned: Turned = {}
        self._timed_with: set[tuple[Stage, int | None]] = set()
        # Replaying a few samples would starve what selects among them.
        self._replayed = [
            keeper
            for keeper in last.upstream
            if keeper.kind in KEEPING
            and all(
                each.can_be_remade and each.kind not in ("filter", "skip")
                for each in last.upstream
                if keeper in each.upstream[:-1]
            )
        ]
        self._cached = {each for keeper in self._replayed for each in keeper.upstream}
        self._replays: dict[Stage, Dataset] = {}

    def time_as_it_is(self, seconds: float) -> None:
        self._window = seconds / 2
        self._result.images_per_second = self._rate(self._for_timing(self._last, {}), self._last)
        self._time_stages()
        self._time_as_tuned()

    def _time_stages(self) -> None:
        for stage in self._timed:
            is_parallel = stage.kind == "map" and stage["num_parallel_calls"]
            one = {"num_parallel_calls": 1} if is_parallel else {}
            self._serial[stage] = self._costs.of(stage, **one)
            self._result.stages[stage.name] = 1 / max(self._serial[stage], 1e-9)

    def run(self) -> None:
        result = self._result
        if self._step is not None:
            self._time_the_model(self._step)
        self._time_stages()
        steady = {s: cost for s, cost in self._serial.items() if s not in self._cached}
        first = {s: cost for s, cost in self._serial.items() if s in self._cached}
        knobs = [*knobs_of(self._last, steady, self._costs), prefetch_knob(self._last)]
        self._search(self._last, knobs, 0.4 if first else 0.7)
        self._time_as_tuned()
        if first:
            self._details.notes.append(
                "The rate is that of the epochs after the first, when the cache is full."
            )
            keeper = self._replayed[-1]
            self._search(keeper.inputs[0], [*knobs_of(self._last, first, self._costs)], 0.7)
            self._time_as_tuned()
        is_waited_for = result.stages.get("model", np.inf) > 1.1 * (result.images_per_second or 0)
        if is_waited_for:
            result.mistakes += costly_work(self._last, steady, self._costs)

    def _time_the_model(self, step: Consume) -> None:
        (element,) = first_elements(self._last, 1, self._limits)
        self._limits.within(lambda: step(_as_batch(element)))  # which traces it
        again = Dataset.from_tensors(element).repeat()
        self._result.stages["model"] = self._rate(again, self._last)

    def _time_as_tuned(self) -> None:
        calls = {knob.stage: value for knob, value in self._turned.items()}
        for stage in self._serial:
            value = calls.get(stage, stage["num_parallel_calls"])
            if stage.kind == "map" and value != 1 and (stage, value) not in self._timed_with:
                cost = self._costs.as_it_runs(stage, value)
                self._result.stages[stage.name] = 1 / cost
                self._timed_with.add((stage, value))

    def _search(self, end: Stage, knobs: list[Knob], share: float) -> None:
        safe = {f"knob{n}": knob for n, knob in enumerate(knobs) if not knob.caveat}
        settings: Any = dataclasses.make_dataclass("Settings", list(safe), frozen=True)
        until = time.perf_counter() + share * self._limits.left()

        def turned(each: Any) -> Turned:
            return {k: v for name, k in safe.items() if (v := getattr(each, name)) != k.now}

        def measure(each: Any) -> float:
            if until - time.perf_counter() < self._window and search.trials:
                raise OutOfTime
            return self._rate(self._for_timing(end, turned(each)), end)

        def cost(each: Any) -> tuple[int, int]:
            return len(turned(each)), sum(map(abs, turned(each).values()))

        baseline = settings(*(knob.now for knob in safe.values()))
        search = Search(baseline, measure, cost, lambda: until - time.perf_counter())
        try:
            search.run({name: knob.values for name, knob in safe.items()})
        finally:
            best = search.best()
            chosen = turned(best.speed) if best else {}
            self._turned |= chosen
            if best is not None and end is self._last:
                self._result.images_per_second, self._details.noise = best.rate, search.noise
                self._details.trials = [
                    Measured(_named(turned(t.speed)), t.rate, tuple(t.rates), 0)
                    for t in search.trials
                ]
        if best is None:
            raise OutOfTime
        if (gain := best.rate / search.baseline.rate) >= _WORTH_NAMING:
            named = (knob for knob in chosen if knob.now in (None, 1))
            self._result.mistakes += [
                _slow(k, chosen[k], gain, len(chosen), end is self._last) for k in named
            ]
        for knob in (each for each in knobs if each.caveat):
            self._try_as_advice(end, chosen, knob)

    def _try_as_advice(self, end: Stage, chosen: Turned, knob: Knob) -> None:
        changed = {**chosen, knob: knob.values[0]}
        gains = []
        for _ in range(2):
            rates = [self._rate(self._for_timing(end, each), end) for each in (changed, chosen)]
            gains.append(rates[0] / rates[1])
            if gains[-1] < _WORTH_NAMING:
                return
        gain = statistics.geometric_mean(gains)
        self._result.mistakes.append(_slow(knob, knob.values[0], gain, 1, end is self._last))

    def _for_timing(self, end: Stage, turned: Turned) -> Dataset:
        def edit(stage: Stage, inputs: list[Dataset]) -> Dataset | None:
            if stage not in self._replayed:
                return quick(stage, inputs)
            if stage not in self._replays:
                few = inputs[0].take(2 if stage.is_batched else _REPLAYED).cache()
                self._limits.within(lambda: list(few))
                self._replays[stage] = few.repeat()
            return self._replays[stage]

        # An epoch's end stalls the stream, which a small dataset would do all the time.
        return _with(end, turned, edit).repeat()

    def _rate(self, dataset: Dataset, like: Stage) -> float:
        step = self._step if like is self._last else None
        full = like.batch_size if step else None  # a step takes as long for a short batch

        def samples() -> Iterator[range]:
            for element in dataset:
                if step is not None:
                    step(_as_batch(element))
                yield range(full or rows_in(element, like.is_batched))

        return self._limits.within(
            lambda: steady_rate(self._limits.watched(samples()), self._window)
        )

    def _with_its_own_epochs(self, stage: Stage, inputs: list[Dataset]) -> Dataset | None:
        """A shuffle that both datasets shared would count the epochs of both."""
        if stage.kind == "shuffle" and stage.is_seeded and is_open(stage, self._last):
            return stage.over(inputs)
        return None

    def finish(self) -> None:
        result = self._result
        result.best = _named(self._turned)
        result.edits = [(k.stage.where, k.edit(value)) for k, value in self._turned.items()]
        result.dataset = _with(self._last, self._turned, self._with_its_own_epochs, may_write=True)
        if len(self._serial) == len(self._timed):
            cached = {stage.name for stage in self._cached}
            result.first_epoch_only = cached & result.stages.keys()
            steady = {k: rate for k, rate in result.stages.items() if k not in cached}
            with contextlib.suppress(ValueError):
                result.bottleneck = min(steady or result.stages, key=result.stages.__getitem__)


def _with(end: Stage, turned: Turned, others: Edit, may_write: bool = False) -> Dataset:
    own = {knob.stage: knob for knob in turned if knob.now is not None or knob.name != "prefetch"}

    def edit(stage: Stage, inputs: list[Dataset]) -> Dataset | None:
        knob = own.get(stage)
        return others(stage, inputs) if knob is None else knob.turned(inputs, turned[knob])

    dataset = end.copy(edit, may_write)
    for knob in turned.keys() - own.values():
        dataset = dataset.prefetch(turned[knob])
    return dataset


def _named(turned: Turned) -> dict[str, Any]:
    return {knob.name: value for knob, value in turned.items()}


def _slow(knob: Knob, value: int, gain: float, changes: int, is_every_epoch: bool) -> Mistake:
    stage = knob.stage
    if knob.setting == "prefetch":
        kind, problem = "no-prefetch", "Too little is prepared while a batch is being used."
    elif stage.kind == "map":
        kind, problem = "serial-map", "This map takes one element at a time."
    else:
        kind, problem = "serial-read", "This reads one file at a time."
    what = "The dataset" if is_every_epoch else "The first epoch"
    how = "this and the other edits" if changes > 1 else "this edit"
    return Mistake(
        kind,
        stage.where,
        f"{problem} {what} was {gain:.1f} times as fast with {how}.",
        f"Use `{knob.edit(value)}`. {knob.caveat}".strip(),
    )


def _as_batch(element: Any) -> dict[str, Any]:
    """As Keras reads an element: the inputs, and then the targets."""
    if isinstance(element, tuple):
        return dict(zip(("image", "label"), element, strict=False))
    return element if isinstance(element, dict) and "image" in element else {"image": element}
