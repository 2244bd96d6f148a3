"""Speed settings: checking them, and deciding which one holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gpupipe.base import arguments, machine
from gpupipe.device.engines import ENGINES
from gpupipe.plan import probe, shuffle_quality
from gpupipe.plan.plan import Plan

AUTOTUNE = -1  # as in tf.data


@dataclass(frozen=True)
class Speed:
    """The settings that the tuner may choose. Only `shuffle_buffer` changes the data."""

    prefetch: int = AUTOTUNE  # host batches
    device_prefetch: int = 2  # batches
    num_parallel_calls: int = AUTOTUNE
    read_threads: int | None = None  # None: each decoding thread reads for itself
    shuffle_buffer: int | None = None  # samples; None where the plan has no buffer
    engine: str = "auto"
    device: str | None = None
    cache: str | None = None  # "memory" keeps the decoded samples, where that changes no batch
    ram_budget: int | None = None  # bytes


TUNABLE = tuple(each.name for each in fields(Speed) if each.name != "ram_budget")

_MOST_BUFFER_BYTES = 2 << 30


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, in the form that `Speed` holds."""
    return {name: _check(name, value) for name, value in given.items() if value is not None}


def _check(name: str, value: Any) -> Any:
    if name in ("prefetch", "num_parallel_calls", "read_threads"):
        if value in ("auto", AUTOTUNE):
            return AUTOTUNE
        return arguments.whole_number(name, value, 0 if name == "prefetch" else 1)
    if name in ("device_prefetch", "shuffle_buffer"):
        return arguments.whole_number(name, value)
    if name == "engine":
        return arguments.one_of(name, value, ("auto", *ENGINES))
    if name in ("cache", "auto_cache"):
        return arguments.one_of(name, value, ("memory",) if name == "cache" else (False, True))
    if name == "ram_budget":
        return machine.parse_bytes(name, value)
    if not isinstance(value, str) or not value:
        example = "GPU:0" if name == "device" else "grpc://host:5050"
        raise TypeError(f'{name} must be text such as "{example}", but got {value!r}.')
    return value


def resolve(
    plan: Plan, given: Mapping[str, Any], tuned: Mapping[str, Any]
) -> tuple[Speed, dict[str, str]]:
    """The settings that hold, and where each came from: given, then tuned, then the defaults."""
    values: dict[str, Any] = {}
    origins = {each.name: "default" for each in fields(Speed)}
    if "://" in plan.source.location:
        values["read_threads"] = max(32, machine.cores())  # a bucket is slow to answer
    for origin, layer in (("profile", tuned), ("given", given)):
        for name in layer.keys() & origins.keys():
            values[name], origins[name] = layer[name], origin
    if not plan.recipe.may_cache_unasked:
        values["cache"], origins["cache"] = None, "default"
    if plan.recipe.shuffle_kind != "buffer":
        values.pop("shuffle_buffer", None)
    elif "shuffle_buffer" not in given:
        buffer = None if plan.source.is_anonymous else values.get("shuffle_buffer")
        budget = values.get("ram_budget")
        default = _default_buffer(plan, budget)
        if buffer is None or not _suits(plan, buffer, default, budget):
            values["shuffle_buffer"] = default
            origins["shuffle_buffer"] = "default"
    return Speed(**values), origins


def _suits(plan: Plan, tuned: int, default: int, ram_budget: int | None) -> bool:
    """A profile may have been tuned on another part of the data, or with more memory."""
    if tuned >= default:
        held = min(tuned, plan.size or tuned) * probe.sample_bytes(plan)
        return held <= (ram_budget or machine.total_memory() // 2)
    return plan.rows is not None and shuffle_quality.is_enough(plan, tuned)


def _default_buffer(plan: Plan, ram_budget: int | None) -> int:
    """As large as fits. Total memory, unlike free memory, gives the same order on every run."""
    room = ram_budget // 2 if ram_budget else min(machine.total_memory() // 8, _MOST_BUFFER_BYTES)
    # A stream of unknown size may be endless, and the first batch waits for the whole buffer.
    return max(1, min(room // probe.sample_bytes(plan), plan.size or 10_000))
