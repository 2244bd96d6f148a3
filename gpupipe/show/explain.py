"""A loader in words: each stage, its device, and where its settings came from."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpupipe.errors import printable
from gpupipe.host.built import Built
from gpupipe.host.stages import once_for_each_sample
from gpupipe.host.stages.base import HostStage, Setting
from gpupipe.plan import probe
from gpupipe.plan.identity import describe
from gpupipe.plan.plan import Plan
from gpupipe.plan.settings import AUTOTUNE

Row = tuple[str, str, str]  # the stage, where it runs, and what it does

_HOST = "CPU:0"


def explain(built: Built) -> str:
    lines = (f"{stage:<9}{where:<9}{what}".rstrip() for stage, where, what in _rows(built))
    return "\n".join(map(printable, lines))


def _rows(built: Built) -> Iterator[Row]:
    plan, stage, setting = built.plan, built.host.augmentation, functools.partial(_setting, built)
    device = built.device.removeprefix("/device:")
    yield "source", "", f"{plan.source.kind} {plan.source.location}"
    yield "", "", _contents(plan)
    if plan.filled is not None:
        before = replace(plan, cache=None)
        stages = once_for_each_sample(before, probe.payload_schema(before))
        yield from _host_rows(stages, setting, _HOST)
        yield "cache", device if built.host.store else _HOST, f"{plan.recipe.cache}, by build()"
    yield from _host_rows(built.host.stages, setting, _HOST)
    if built.origins["cache"] == "profile" and built.speed.cache is None:
        yield "", "", "the profile would keep the decoded samples, but memory is too short"
    yield "threads", "service" if plan.recipe.service else _HOST, setting("num_parallel_calls")
    yield "prefetch", _HOST, setting("prefetch")
    yield "transfer", device, f"{setting('device_prefetch')}, device ({built.origins['device']})"
    yield "augment", device, ", ".join(map(describe, stage.transforms)) or "no transforms"
    if (warps := stage.warps()) == 1:
        yield "", "", f"all geometry in one resample, fill={stage.fill.mode!r}"
    elif warps:
        yield "", "", f"{warps} resamples, because colour comes between the geometry"
    yield "", "", f"{built.augmenter.explain()}; {setting('engine')}"
    if built.speed.ram_budget is not None:
        yield "memory", _HOST, setting("ram_budget")
    none = "none for this data at this size; `gp.autotune(pipeline)` makes one"
    yield "profile", "", str(built.profile.path) if built.profile else none


def _host_rows(stages: Iterable[HostStage], setting: Setting, where: str) -> Iterator[Row]:
    for stage in stages:
        yield stage.name, where, stage.describe(setting)
        yield from _host_rows(stage.inner, setting, "service" if stage.name == "service" else where)


def _setting(built: Built, name: str) -> str:
    value = getattr(built.speed, name)
    return f"{name}={'AUTOTUNE' if value == AUTOTUNE else value} ({built.origins[name]})"


def _contents(plan: Plan) -> str:
    parts = ["a stream of unknown size" if plan.size is None else f"{plan.size:,} samples"]
    if plan.labels is not None and plan.labels.classes:
        parts.append(f"{len(plan.labels.classes):,} classes")
    return ", ".join(parts)
