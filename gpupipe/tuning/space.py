"""Which settings are worth trying, and in what order, given how fast each stage is."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import CYCLE

_READ_THREADS = (4, 8, 16, 32, 64, 128, 256)
_AMPLE = 3  # a stage this many times faster than the slowest holds nothing back

_FIRST_FOR = {
    "read": ("cache", "read_threads", "num_parallel_calls"),
    "decode": ("cache", "num_parallel_calls"),
    "map": ("num_parallel_calls",),
    "transfer": ("device_prefetch",),
    "augment": ("device", "engine"),
    "model": ("device", "prefetch", "device_prefetch"),
}


def axes(
    plan: Plan, stages: Mapping[str, float], cores: int, engine: str | None, spare_gpu: bool
) -> dict[str, list[Any]]:
    """Each setting's values. The setting that bears on the slowest stage comes first.

    `engine` is the one that "auto" chose. With `spare_gpu`, augmenting on the host is tried too.
    """
    slowest = min(stages, key=stages.__getitem__, default="decode")
    found: dict[str, list[Any]] = {
        "device": ["CPU:0"] * spare_gpu,
        "num_parallel_calls": _calls(cores, slowest),
        "prefetch": [4, 1, 2, 8],
        "engine": ["graph"] * (engine == "xla" and slowest == "augment"),
        "device_prefetch": [1, 4],
        "read_threads": _read_threads(plan, stages, cores),
        "cache": ["memory"] * plan.recipe.may_cache_unasked,
    }
    return {name: found[name] for name in (*_FIRST_FOR[slowest], *found) if found[name]}


def _calls(cores: int, slowest: str) -> list[int]:
    if slowest == "map":  # the user's function may wait on something, and leave its core idle
        return [4 * cores, 16 * cores, cores]
    if slowest in ("read", "decode"):  # fewer threads than cores can only be slower
        return [2 * cores]
    return [max(cores // 2, 1)]  # which leaves cores to what is slower


def _read_threads(plan: Plan, stages: Mapping[str, float], cores: int) -> list[int]:
    if plan.rows is None or not (plan.decodes or plan.recipe.maps):
        return []
    if plan.reads_from_memory:
        return []
    if not plan.reader.seeks:
        return [CYCLE, CYCLE // 4] if plan.recipe.shuffle_kind else []
    others = min((rate for name, rate in stages.items() if name != "read"), default=math.inf)
    if "read" not in stages or stages["read"] > _AMPLE * others:
        return []
    # The rate was measured with a thread for each core. Threads that wait for storage use no core,
    # so the rate grows with their number. Start near twice as many as keep up with the next stage.
    enough = min(2 * cores * others / stages["read"], _READ_THREADS[-1])
    return sorted(_READ_THREADS, key=lambda count: abs(math.log(count / enough)))[:4]
