"""Finding the best settings from few, noisy measurements. Nothing here knows how they are made."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpupipe.plan.settings import Speed
from gpupipe.tuning.running import OutOfTime

Axes = Mapping[str, Sequence[Any]]  # each setting's values, the most promising first
Cost = tuple[int, int]  # bytes, threads

# How many standard errors make a difference worth a second look, likely, and sure.
_HINT, _LIKELY, _SURE = 1.0, 2.0, 2.75
_LEAST_GAIN = 0.03
_WIDEST_TIE = 0.04
_ASSUMED_NOISE = 0.1  # counts as one more repeat, since two runs may agree by luck
_EXPLORING = 0.65  # of the time
_FINALISTS, _ROUNDS = 3, 6


class Unusable(Exception):
    """Raised by a measurement whose settings can't run, with the reason."""


@dataclass(eq=False)
class Contender:
    speed: Speed
    cost: Cost
    varies: tuple[str, Speed] | None = None  # the setting that it changes, and from which others
    rates: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def usable(self) -> bool:
        return bool(self.rates) and self.failure is None

    @property
    def rate(self) -> float:
        return statistics.geometric_mean(self.rates)


class Search:
    """One setting at a time from the baseline, then the best few in turns."""

    def __init__(
        self,
        baseline: Speed,
        measure: Callable[[Speed], float],
        cost: Callable[[Speed], Cost],
        time_left: Callable[[], float],
    ) -> None:
        self._measure, self._cost, self._time_left = measure, cost, time_left
        self._trials: dict[Speed, Contender] = {}
        self._leader = self.baseline = self._trial(baseline)
        self._finalists: list[Contender] = []
        self._tried_all = True
        self.is_finished = False  # whether there was time for all that it meant to try

    @property
    def trials(self) -> list[Contender]:
        return [trial for trial in self._trials.values() if trial.rates or trial.failure]

    @property
    def noise(self) -> float:
        """The relative standard deviation of one measurement."""
        repeated = [(t.rates, t.rate) for t in self.trials if len(t.rates) > 1]
        squares = sum(math.log(rate / mean) ** 2 for rates, mean in repeated for rate in rates)
        freedom = sum(len(rates) - 1 for rates, _ in repeated)
        return math.sqrt((squares + _ASSUMED_NOISE**2) / (freedom + 1))

    def best(self) -> Contender | None:
        """The baseline, unless something surely beats it. Then the cheapest of those that tie."""
        field = [t for t in self._finalists or self.trials if t.usable]
        if self.baseline.usable:
            # With one run, the noise is only assumed.
            margins = {t: _SURE if len(t.rates) > 1 else 2 * _SURE for t in field}
            field = [t for t in field if self._beats(t, self.baseline, margins[t])]
            field = field or [self.baseline]
        if not field:
            return None
        fastest = max(field, key=lambda trial: trial.rate)
        return min((t for t in field if self._ties(t, fastest)), key=lambda trial: trial.cost)

    def try_once(self, axes: Axes) -> None:
        """Give each setting's first value a trial, so that a short budget leaves none out."""
        for name, values in axes.items():
            for trial in self._sweep(name, values[:1], reserve=0):
                if not self._leader.usable or self._beats(trial, self._leader, 2 * _SURE):
                    self._leader = trial

    def run(self, axes: Axes) -> None:
        reserve = self._time_left() * (1 - _EXPLORING)
        with contextlib.suppress(OutOfTime):
            if not self.baseline.rates:
                self.repeat(self.baseline)
            self._explore(axes, reserve)
            self._final()
            self.is_finished = self._tried_all

    def repeat(self, trial: Contender) -> None:
        if trial.failure is None:
            try:
                trial.rates.append(self._measure(trial.speed))
            except Unusable as error:
                trial.failure = str(error)

    def start_from(self, speed: Speed) -> None:
        """Explore from other settings, for a baseline that can't run."""
        self._leader = self._trial(speed)
        self.repeat(self._leader)

    def _trial(self, speed: Speed, varies: tuple[str, Speed] | None = None) -> Contender:
        return self._trials.setdefault(speed, Contender(speed, self._cost(speed), varies))

    def _explore(self, axes: Axes, reserve: float) -> None:
        waiting, paid_off, former = list(axes), list[str](), set[Contender]()
        while waiting:
            tried = self._sweep(name := waiting.pop(0), axes[name], reserve)
            tried = [
                trial for trial in tried if trial not in former
            ]  # so that the search can't circle
            if tried and self._displaces(rival := max(tried, key=lambda trial: trial.rate)):
                former.add(self._leader)
                self._leader = self._roomiest(rival, tried)
                # A gain moves the bottleneck, most likely back to a setting that helped before.
                again = dict.fromkeys([*paid_off, *waiting, *axes])
                waiting = [other for other in again if other != name]
                paid_off.append(name)

    def _roomiest(self, winner: Contender, tried: list[Contender]) -> Contender:
        """Of values that tie, the most generous, so that it can't limit the next setting tried."""
        if not self._leader.usable:
            return winner
        clear = (t for t in tried if t.usable and self._beats(t, self._leader, _SURE))
        level = (trial for trial in clear if not self._beats(winner, trial, _LIKELY))
        return max([winner, *level], key=lambda trial: trial.cost)

    def _sweep(self, name: str, values: Sequence[Any], reserve: float) -> list[Contender]:
        leader = self._leader
        tried: list[Contender] = []
        for value in values:
            trial = self._trial(replace(leader.speed, **{name: value}), (name, leader.speed))
            if trial is leader or self._is_hopeless(name, value, tried):
                continue
            if not trial.rates and self._time_left() > reserve:
                with contextlib.suppress(OutOfTime):  # a slow compile, say: others may still fit
                    self.repeat(trial)
            self._tried_all &= bool(trial.rates or trial.failure)
            tried.append(trial)
        return [trial for trial in tried if trial.usable]

    def _is_hopeless(self, name: str, value: Any, tried: list[Contender]) -> bool:
        """Whether `value` lies beyond a count that is known to be too small or too large."""
        counts = {
            count: trial
            for trial in (self._leader, *tried)
            if trial.usable and _is_count(count := getattr(trial.speed, name))
        }
        if not _is_count(value) or not counts:
            return False
        top = max(counts, key=lambda count: counts[count].rate)
        return any(
            (value < count < top or top < count < value) and self._beats(counts[top], trial, _SURE)
            for count, trial in counts.items()
        )

    def _displaces(self, rival: Contender) -> bool:
        leader = self._leader
        if not leader.usable or self._beats(rival, leader, 2 * _SURE):
            return True
        if self._beats(rival, leader, _HINT) and len(rival.rates) == 1:
            self.repeat(leader)
            self.repeat(rival)
        return rival.usable and (not leader.usable or self._beats(rival, leader, _LIKELY))

    def _final(self) -> None:
        ranked = sorted((t for t in self.trials if t.usable), key=lambda trial: -trial.rate)
        if not ranked:
            return
        close = [trial for trial in ranked if not self._beats(ranked[0], trial, _HINT)]
        chosen = [self._leader, ranked[0], min(close, key=lambda trial: trial.cost), *ranked]
        rivals = [t for t in dict.fromkeys(chosen) if t.usable and t is not self.baseline]
        racing = self._finalists = [self.baseline, *rivals[:_FINALISTS]]
        for _ in range(_ROUNDS):
            racing = self._survivors(racing)
            if len(racing) == 1 and len(racing[0].rates) > 1:
                return
            for trial in racing:
                self.repeat(trial)
            racing = racing[::-1]  # so that a drift in the machine's speed favours nobody

    def _survivors(self, racing: list[Contender]) -> list[Contender]:
        racing = [trial for trial in racing if trial.usable]
        return [
            t
            for t in racing
            if not any(
                self._beats(rival, t, 2 * _LIKELY if t is self.baseline else _LIKELY)
                for rival in racing
            )
        ]

    def _lead(self, one: Contender, other: Contender) -> tuple[float, float]:
        """The log of their ratio and its standard error, from the runs nearest in time."""
        runs = min(len(one.rates), len(other.rates))
        runs -= runs > 2  # the first run is what got a candidate noticed, so it tends to flatter
        means = [statistics.geometric_mean(trial.rates[-runs:]) for trial in (one, other)]
        return math.log(means[0] / means[1]), self.noise * math.sqrt(2 / runs)

    def _beats(self, one: Contender, other: Contender, errors: float) -> bool:
        lead, error = self._lead(one, other)
        return lead > max(errors * error, _LEAST_GAIN)

    def _ties(self, one: Contender, fastest: Contender) -> bool:
        _, error = self._lead(fastest, one)
        return math.log(fastest.rate / one.rate) <= min(max(error, _LEAST_GAIN), _WIDEST_TIE)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value > 0
