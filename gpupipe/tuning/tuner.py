"""One run of the tuner: its phases in order, each within its share of the budget."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import machine
from gpupipe.base.bridge import without
from gpupipe.device import placement
from gpupipe.host.memory import Footprint, room_to_keep
from gpupipe.plan import settings
from gpupipe.plan.cache import Cache
from gpupipe.plan.settings import Speed
from gpupipe.tuning import advice, buffers, space
from gpupipe.tuning.result import Details, Measured, TuneResult
from gpupipe.tuning.rig import Rig
from gpupipe.tuning.running import Limits, OutOfTime
from gpupipe.tuning.search import Contender, Search, Unusable
from gpupipe.tuning.stages import SETTINGS_OF, StageTimer, device_name, slowest

Progress = Callable[[float, str], None]

FIRST_LOOK_SECONDS = 5  # a smaller budget is overrun, if that is what it takes to name a bottleneck
_ALWAYS_TRIED = ("cache", "read_threads", "num_parallel_calls", "prefetch")
_LEANEST: dict[str, Any] = {"prefetch": 1, "device_prefetch": 1}


class Tuner:
    """Making one is start-up: it traces and compiles. `result` holds whatever `run` got to."""

    def __init__(self, rig: Rig, ram_budget: int | None, build_seconds: float) -> None:
        self._rig, self._build_seconds = rig, build_seconds
        self._recipe, self._plan = rig.built.recipe, rig.plan
        self.given = {name for name, origin in rig.built.origins.items() if origin == "given"}
        self._baseline = rig.built.speed
        self._timer = StageTimer(rig)
        rig.route(self._baseline)
        self._footprint = Footprint.estimated(rig.built.host)
        held, free = self._footprint.parts(self._baseline)["cache"], machine.free_memory()
        self._ram_budget = min(ram_budget or held + free // 2, held + free)
        self._budget = self._window = 0.0  # seconds in all, and those timed in one run
        # A buffer that the study may shrink must not rule out the baseline before it does.
        self._buffer = self._baseline.shuffle_buffer if "shuffle_buffer" in self.given else 1
        self._study: buffers.BufferStudy | None = None
        self._stages: dict[str, float] = {}
        self._timed_with: dict[str, Speed] = {}
        self._longest_timing = 0.0
        self._bottleneck_before: str | None = None
        self._costliest: advice.Advice | None = None
        self._gains: dict[advice.Remedy, float | None] = {}
        self._search = Search(self._baseline, self._measure, self._cost, lambda: rig.limits.left())
        self._start = time.perf_counter()
        self._on_progress: Progress | None = None

    def run(
        self, budget: float, on_progress: Progress | None, first_look: float = FIRST_LOOK_SECONDS
    ) -> None:
        self._budget, self._window = budget, float(np.clip(budget / 60, 0.25, 3))
        self._start, self._on_progress = time.perf_counter(), on_progress
        with contextlib.suppress(OutOfTime):
            self._until(max(self._budget, first_look))
            self._first_look()
            self._study_buffers()
            axes = self._axes()
            self._until(self._budget)
            self._search.try_once({k: v for k, v in axes.items() if k in _ALWAYS_TRIED})
            self._until(self._budget - self._time_for_diagnosis())
            self._search.run(axes)
            self._until(self._budget)
            self._diagnose()

    @property
    def timed_seconds(self) -> float:
        return self._window * sum(len(trial.rates) for trial in self._search.trials)

    @property
    def was_hurried(self) -> bool:
        return not self._search.is_finished

    def _until(self, seconds: float) -> None:
        self._rig.limits = Limits(self._start + seconds, self._ram_budget)

    def _tell(self, doing: str) -> None:
        if self._on_progress is not None:
            self._on_progress(min((time.perf_counter() - self._start) / self._budget, 1), doing)

    def _first_look(self) -> None:
        search = self._search
        search.repeat(search.baseline)
        if search.baseline.failure is not None:
            free = {name: value for name, value in _LEANEST.items() if name not in self.given}
            search.start_from(replace(self._baseline, **free))
        if search.best() is None:
            raise MemoryError(
                f"Even with the leanest settings, the pipeline {search.trials[-1].failure}. "
                "Raise ram_budget, or use smaller batches or a smaller shuffle buffer."
            )
        for name in self._timer.names:
            self._time_stage(name, self._baseline)
        if self._rig.keeps(self._baseline):
            self._time_cached(self._baseline)
        self._bottleneck_before = slowest(self._stages)
        self._footprint = replace(self._footprint, payload=self._timer.reads.sample_bytes)

    def _time_stage(self, name: str, speed: Speed, seconds: float | None = None) -> None:
        self._tell(f"Timing {name} alone")
        start = time.perf_counter()
        self._stages[name] = self._timer.rate(name, speed, seconds or 0.6 * self._window)
        self._timed_with[name] = speed
        if seconds is None:
            self._longest_timing = max(self._longest_timing, time.perf_counter() - start)

    def _time_cached(self, speed: Speed) -> None:
        self._tell("Timing the cache alone")
        self._stages = self._timer.once_cached(self._stages, speed, 0.6 * self._window)
        self._timed_with |= dict.fromkeys(("read", "decode"), speed)

    def _outdated(self, speed: Speed) -> list[str]:
        """The stages that were timed with other settings, the slowest first."""
        return [
            name
            for name in sorted(self._stages, key=self._stages.__getitem__)
            if any(vars(speed)[k] != vars(self._timed_with[name])[k] for k in SETTINGS_OF[name])
            and not (self._rig.keeps(speed) and name in ("read", "decode"))
        ]

    def _study_buffers(self) -> None:
        plan = self._plan
        if plan.recipe.shuffle_kind is None:
            return
        classes = buffers.arriving_classes(plan, self._timer.reads)
        if classes is None and plan.rows is None and not plan.source.endless:
            self._time_stage("read", self._baseline, self._budget / 5)
            classes = buffers.arriving_classes(plan, self._timer.reads)
        self._tell("Weighing shuffle buffers")
        best = self._search.best()
        assert best is not None
        others, _ = self._footprint.cost(replace(best.speed, shuffle_buffer=None))
        self._study = buffers.study_buffers(
            plan,
            classes,
            sample_bytes=self._footprint.buffered_sample,
            room=self._ram_budget - others,
            seeks=self._recipe.can_shuffle_exactly,
            given=self._baseline.shuffle_buffer if "shuffle_buffer" in self.given else None,
            default=self._baseline.shuffle_buffer or 1,
        )
        self._buffer = self._study.chosen.size
        for trial in self._search.trials:
            trial.cost = self._cost(trial.speed)

    def _axes(self) -> dict[str, list[Any]]:
        rig = self._rig
        engine = rig.built.augmenter.engine_name
        on_gpu = placement.find_device(self._baseline.device) != placement.HOST
        spare_gpu = on_gpu and rig.step is not None and "image" in rig.built.host.batch_spec
        axes = space.axes(self._plan, self._stages, machine.cores(), engine, spare_gpu)
        if self._footprint.all_decoded > self._room(by_profile=True):
            axes.pop("cache", None)
        return {name: values for name, values in axes.items() if name not in self.given}

    def _room(self, by_profile: bool) -> int:
        """The bytes that a cache would get at the next `build`."""
        buffers = self._footprint.beside_cache(replace(self._baseline, cache="memory"))
        budget = self._ram_budget if by_profile else self._baseline.ram_budget
        return room_to_keep(Cache(self._plan.size, by_profile), buffers, budget)

    @property
    def cache_pays(self) -> bool:
        """Whether `cache("auto")` was tried as a remedy, and was worth it."""
        best, gains = self._search.best(), self._gains.items()
        rate = next((rate for each, rate in gains if each.line == '.cache("auto")'), None)
        return bool(best and rate and rate > advice.WORTH_DOING * best.rate)

    def _cost(self, speed: Speed) -> tuple[int, int]:
        return self._footprint.cost(replace(speed, shuffle_buffer=self._buffer))

    def _measure(self, speed: Speed) -> float:
        if (needed := self._cost(speed)[0]) > self._ram_budget:
            needs, budget = map(machine.format_bytes, (needed, self._ram_budget))
            raise Unusable(f"needs {needs}, over the budget of {budget}")
        compiles = not self._rig.is_compiled(speed)
        if self._rig.limits.left() < self._window + self._build_seconds / 2 * compiles:
            raise OutOfTime
        self._tell(f"Trying candidates ({len(self._search.trials)} so far)")
        try:
            return self._rig.rate(speed, self._window)
        except MemoryError:
            raise Unusable("ran out of host memory") from None
        except tf.errors.ResourceExhaustedError:
            raise Unusable("ran out of device memory") from None
        except RuntimeError:
            if not compiles:
                raise
            raise Unusable("its engine failed the trial run") from None

    def _remedy_seconds(self) -> float:
        """About what trying one takes: a build that finds some of its graphs traced, and a run."""
        return 0.7 * self._build_seconds + 1 + 2 * self._window

    def _remedies(self, best: Contender) -> list[advice.Remedy]:
        if best.speed.cache:
            return []
        return advice.remedies(self._rig, self._stages, best.rate, self._room(by_profile=False))

    def _time_for_diagnosis(self) -> float:
        best = self._search.best()
        count = len(self._remedies(best)) + ("model" in self._stages) if best else 0
        if slowest(self._stages) in ("augment", "model"):
            count = (
                len(self._plan.augmentation.transforms) // 2 * (slowest(self._stages) == "augment")
            )
        # Twice the estimate, since a cache must also be filled before it can be timed.
        return self._longest_timing + min(2 * count * self._remedy_seconds(), 0.7 * self._budget)

    def _diagnose(self) -> None:
        best = self._search.best()
        if best is None:
            return
        if best.speed.cache:
            self._time_cached(best.speed)
        for name in self._outdated(best.speed):
            self._time_stage(name, best.speed)
        if slowest(self._stages) == "augment":
            self._tell("Timing each transform")
            self._costliest = advice.costliest_transform(self._rig, 0.4 * self._window)
        self._gains = dict.fromkeys(self._remedies(best))
        for remedy in list(self._gains):
            self._try(remedy, best, best.rate)

    def _try(self, remedy: advice.Remedy, best: Contender, before: float) -> None:
        if self._rig.limits.left() < 0.8 * self._remedy_seconds():
            return
        self._tell(f"Trying {remedy.line or 'a remedy'}")
        rate = self._gains[remedy] = advice.try_remedy(self._rig, remedy, best.speed, self._window)
        is_for_a_model = "model" in self._stages and remedy.recipe.echo > self._recipe.echo
        larger = (
            rate
            and is_for_a_model
            and advice.larger_echo(remedy, rate, before, self._stages["model"])
        )
        if rate and larger:
            self._gains[larger] = None
            self._try(larger, best, rate)

    def result(self) -> TuneResult:
        search, best, reads = self._search, self._search.best(), self._timer.reads
        speed = self._baseline if best is None else best.speed
        details = Details(
            target=self._recipe.source.location,
            device=device_name(speed),
            ram_budget=self._ram_budget,
            trials=[self._measured(trial) for trial in search.trials],
            bottleneck_before=self._bottleneck_before,
            study=self._study and self._study.with_stalls(reads),
            notes=[note for note in self._notes() if note],
            seconds=time.perf_counter() - self._start,
        )
        stages = dict(self._stages)
        result = TuneResult(best=self._settings(speed), stages=stages, _details=details)
        if best is not None:
            result.images_per_second = best.rate
            details.memory_bytes, details.noise = best.cost[0], search.noise
            if speed.cache and "decode" in stages:  # there was no time to measure the cache alone
                stages = {"read": best.rate, **without(stages, "read", "decode")}
                result.stages = stages
            for name in self._outdated(speed):
                stages[name] = max(stages[name], best.rate)  # no stage is slower than the whole
                details.notes.append(
                    f"The {name} stage wasn't timed again with the best settings, so it may be "
                    "faster than shown."
                )
            if self._bottleneck_before is not None:
                result.bottleneck = slowest(stages)
                details.advice = advice.advise(stages, best.rate, self._gains)
                details.advice[1:1] = [self._costliest] if self._costliest else []
        return result

    def _notes(self) -> list[str | None]:
        cut_short = self._bottleneck_before is None or len(self._search.trials) < 2
        return [
            advice.page_cache_note(self._plan, self._timer.reads),
            advice.no_gpu_note(),
            f"No profile holds a dataset's buffer. Give it yourself: shuffle({self._buffer})."
            * (self._recipe.source.is_anonymous and self._recipe.shuffle_kind == "buffer")
            * (self._study is not None and "shuffle_buffer" not in self.given),
            "There was no time to compare candidates. Allow a longer budget." * cut_short,
            "Timings here are noisy, so a small gain may need a longer budget to show."
            * (self._search.noise > 0.1),
            "No candidate could be repeated, so the noise is assumed. Allow a longer budget."
            * (not cut_short and all(len(each.rates) < 2 for each in self._search.trials)),
        ]

    def _settings(self, speed: Speed) -> dict[str, Any]:
        if self._study is not None:
            speed = replace(speed, shuffle_buffer=self._buffer)
        return {name: getattr(speed, name) for name in settings.TUNABLE}

    def _measured(self, trial: Contender) -> Measured:
        speeds = [each.speed for each in self._search.trials]
        name, origin = trial.varies or (None, None)
        return Measured(
            self._settings(trial.speed),
            trial.rate if trial.usable else None,
            tuple(trial.rates),
            trial.cost[0],
            trial.failure,
            name,
            speeds.index(origin) if origin in speeds else None,
        )
