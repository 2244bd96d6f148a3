"""Timing exported programs, and a copy to hold them against."""

from __future__ import annotations

import collections
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.exported.folder import Program
from benchmarks.exported.running import compiled

Range = dict[str, float]


@dataclass(frozen=True)
class Method:
    rounds: int
    calls: int  # in a round
    sets: int  # of inputs, taken in turn so that none is still in the device's cache


@dataclass(frozen=True)
class Work:
    call: Callable[[Any], Any]
    inputs: Sequence[Any]
    wait: Callable[[Any], Any] = jax.block_until_ready

    def seconds(self, calls: int) -> float:
        """For one call. They are queued as in training, and the clock waits for the device."""
        # Results are kept for a while, or each would be written over the last, in the cache.
        results: collections.deque[Any] = collections.deque(maxlen=len(self.inputs))
        start = time.perf_counter()
        for given in itertools.islice(itertools.cycle(self.inputs), calls):
            results.append(self.call(given))
        self.wait(list(results))
        return (time.perf_counter() - start) / calls

    def kernel_seconds(self, calls: int) -> dict[str, float]:
        """For one call, by the GPU's own clock. A call from Python can take longer than these."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = options.host_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                self.seconds(calls)
            [trace] = Path(folder).rglob("*.xplane.pb")
            profile = jax.profiler.ProfileData.from_file(str(trace))
        kernels: dict[str, float] = collections.defaultdict(float)
        for plane in profile.planes:
            for line in plane.lines if plane.name.startswith("/device:GPU") else ():
                for event in line.events if line.name.startswith("Stream") else ():
                    kernels[event.name] += event.duration_ns / 1e9 / calls
        return kernels


def random_inputs(program: Program, sets: int) -> list[list[np.ndarray]]:
    random = np.random.default_rng(0)

    def made(name: str, shape: list[int], dtype: str) -> np.ndarray:
        if name == "boxes":
            corner = random.uniform(0, 100, [*shape[:-1], 2])
            return np.concatenate([corner, corner + 100], -1).astype(dtype)
        if name == "rows":  # of a store that holds one batch
            return random.permutation(shape[0]).astype(dtype)
        return random.integers(0, 2 if name == "label" else np.iinfo(dtype).max, shape, dtype)

    return [[made(name, *spec) for name, spec in program.inputs.items()] for _ in range(sets)]


def bytes_moved(work: Work) -> int:
    """The least that a program can: each input read once, and each result written once."""
    return sum(value.nbytes for value in (*work.inputs[0], *work.call(work.inputs[0])))


def copy_work(moved: int, sets: int) -> Work:
    """Reads half of `moved` bytes and writes the other half. It is called as a program is."""
    blocks = [[jax.random.bits(jax.random.key(n), [moved // 8], "uint32")] for n in range(sets)]
    text = jax.jit(jax.numpy.copy).lower(*blocks[0]).as_text()
    return Work(compiled(Program("copy", text, {}, [])), blocks)


def microseconds(works: dict[str, Work], method: Method) -> dict[str, dict[str, Range]]:
    """Each work's time for a call. Rounds alternate, so that a slow spell falls on all."""
    calls: dict[str, list[float]] = {name: [] for name in works}
    for work in works.values():
        work.seconds(len(work.inputs))
    for _, (name, work) in itertools.product(range(method.rounds), works.items()):
        calls[name].append(work.seconds(method.calls))
    return {name: {"call": _range(seconds)} for name, seconds in calls.items()}


def kernel_microseconds(work: Work, method: Method) -> dict[str, Range]:
    """Empty where the profiler sees no kernels, as on a CPU."""
    if jax.default_backend() != "gpu":
        return {}
    totals = [math.fsum(work.kernel_seconds(method.calls).values()) for _ in range(method.rounds)]
    return {"kernels": _range(totals)} if all(totals) else {}


def _range(seconds: Sequence[float]) -> Range:
    picks = {"least": min(seconds), "median": statistics.median(seconds), "most": max(seconds)}
    return {name: round(value * 1e6, 1) for name, value in picks.items()}
