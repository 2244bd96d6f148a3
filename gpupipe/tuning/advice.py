"""What would remove the bottleneck, with the gain measured by running the changed pipeline."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from gpupipe.base import machine
from gpupipe.device import placement
from gpupipe.errors import PipelineWarning
from gpupipe.host.built import build
from gpupipe.host.datasets import HostDatasets
from gpupipe.plan.cache import Cache
from gpupipe.plan.identity import describe
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.plan.settings import Speed
from gpupipe.transforms.output import Cast, Rescale
from gpupipe.tuning.chains import chain_timer
from gpupipe.tuning.rig import Rig
from gpupipe.tuning.stages import ReadLog, slowest

WORTH_DOING = 1.1  # times as fast
_BUSY = 0.9  # of the model's own rate
_USUAL_ECHO, _MOST_ECHO = 4, 32

_DOING = 1.1

DOING = {
    "read": "Reading",
    "decode": "Decoding",
    "map": "Your map function",
    "transfer": "The copy to the device",
    "augment": "Augmenting",
    "model": "The model",
}
_IN_GENERAL = {
    "read": "Faster storage, or shards in place of many small files, would help.",
    "decode": "Smaller files or more cores would help.",
    "map": "Move its work into augment(), or do it once ahead of time.",
    "transfer": "Decode to a smaller size, and keep pixels 8-bit in map().",
    "augment": "`gpupipe bench --augment` races other lists of transforms.",
}


@dataclass(frozen=True, eq=False)
class Remedy:
    action: str  # the subject of "... gave N images a second"
    recipe: Recipe
    line: str | None = None  # the call to add to the pipeline, where that is all it takes
    remark: str = ""
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Advice:
    text: str
    images_per_second: float | None = None  # measured with the change, where it was tried
    memory_bytes: int | None = None
    line: str | None = None


def remedies(rig: Rig, stages: Mapping[str, float], whole: float, room: int) -> list[Remedy]:
    """Changes to the recipe that bear on the slowest stage. `room` is the bytes for a cache."""
    recipe, bottleneck, found = rig.plan.recipe, slowest(stages), []
    can_cache = recipe.cache is None and not recipe.service and not recipe.source.endless
    if bottleneck in ("read", "decode"):
        found += _caches(rig, room) if can_cache else []
        if recipe.echo == 1 and "model" in stages:  # an echo can multiply the rate by n at most
            found.insert(0, echo(recipe, max(math.ceil(_BUSY * stages["model"] / whole), 2)))
        elif recipe.echo == 1:
            found.append(echo(recipe, _USUAL_ECHO))
    if bottleneck == "transfer" and can_cache and not recipe.maps and recipe.source.has_table:
        line, part = '.cache("device")', rig.part().recipe
        found.append(Remedy(f"`{line}`", replace(part, cache="device"), line))
    if bottleneck == "decode" and recipe.decode and recipe.decode.antialias:
        plain = replace(recipe, decode=replace(recipe.decode, antialias=False))
        found.append(Remedy("`antialias=False`", plain))
    if bottleneck == "map":
        found.append(Remedy("Leaving it out", replace(recipe, maps=(), cached_maps=0)))
    return found


def _caches(rig: Rig, room: int) -> list[Remedy]:
    cached, plan = replace(rig.part().recipe, cache="auto"), rig.plan
    each = HostDatasets(replace(plan, cache=Cache(plan.size)).changed(cache="auto")).sample_bytes(
        "cache"
    )[1]
    needs, line = round(each * (plan.size or 0)), '.cache("auto")'
    share = "all" if needs <= room else f"{room / needs:.0%}"
    remark = f" from the second epoch, with {share} of {machine.format_bytes(needs)} in memory"
    found = [Remedy(f"`{line}`", cached, line, remark * bool(needs), min(needs, room))]
    decode = plan.recipe.decode
    if needs > room and decode and decode.dtype == "uint8" and decode.channels != 4:
        line = '.cache("auto", quality=90)'
        found.append(
            Remedy(f"`{line}`", replace(cached, cache_quality=90), line, " from the second epoch")
        )
    return found


def echo(recipe: Recipe, n: int) -> Remedy:
    line = f".echo({min(n, _MOST_ECHO)})"
    remark = f", but only one image in {min(n, _MOST_ECHO)} is new"
    return Remedy(f"`{line}`", replace(recipe, echo=min(n, _MOST_ECHO)), line, remark)


def larger_echo(tried: Remedy, rate: float, before: float, model: float) -> Remedy | None:
    """The next count to try, if the model still waits and a larger one still helps."""
    n = tried.recipe.echo
    if rate >= _BUSY * model or rate < 1.05 * before or n == _MOST_ECHO:
        return None
    return echo(tried.recipe, max(math.ceil(n * _BUSY * model / rate), n + 1))


def try_remedy(rig: Rig, remedy: Remedy, speed: Speed, seconds: float) -> float | None:
    """Samples a second with the change. None if the changed pipeline doesn't run."""
    tuned = {name: value for name, value in vars(speed).items() if value is not None}
    recipe = replace(remedy.recipe, options={**remedy.recipe.options, **tuned})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PipelineWarning)  # about a pipeline nobody wrote
            built = rig.limits.within(lambda: build(recipe, 0, use_profile=False))
        changed = Rig(built, rig.step, rig.plan.size)
        changed.limits = rig.limits
        return changed.rate(built.speed, seconds)
    except (ValueError, TypeError, MemoryError, tf.errors.OpError):
        return None


def costliest_transform(rig: Rig, seconds: float) -> Advice | None:
    """Times each transform alone. Those that only change the range cost next to nothing."""
    chain, rates = rig.plan.augmentation.transforms, {}
    for transform in [each for each in chain if not isinstance(each, Rescale | Cast)] or chain:
        with contextlib.suppress(ValueError):  # it needs what an earlier one did
            rates[describe(transform)] = chain_timer(rig, [transform])(seconds)
    if not rates:
        return None
    name = slowest(rates)
    return Advice(f"The costliest transform is `{name}`: alone it runs at {rates[name]:,.0f}.")


def advise(
    stages: Mapping[str, float], whole: float, gains: Mapping[Remedy, float | None]
) -> list[Advice]:
    """`gains` has each remedy's measured rate, or None if it wasn't run."""
    bottleneck = slowest(stages)
    if bottleneck == "model":
        waiting = max(1 - whole / stages["model"], 0)
        return [
            Advice(
                f"The model sets the pace: {stages['model']:,.0f} images a second alone, and "
                f"{whole:,.0f} with this input, which costs it {waiting:.0%} of its time."
            )
        ]
    found = [Advice(f"{DOING[bottleneck]} limits you to {whole:,.0f} images a second.")]
    for remedy, rate in gains.items():
        text = f"{remedy.action} couldn't be timed within the budget."
        if rate is not None:
            gain = f"{rate:,.0f} images a second, {rate / whole:.1f} times as fast"
            text = f"{remedy.action} gave {gain}{remedy.remark}."
        if rate is not None and "model" in stages and (remedy.line or "").startswith(".echo"):
            busy = rate >= _BUSY * stages["model"]
            text += (
                " It is the smallest echo that keeps the model busy."
                if busy
                else " The model still waits."
            )
        found.append(Advice(text, rate, remedy.memory_bytes, remedy.line))
    if not any(rate and rate > WORTH_DOING * whole for rate in gains.values()):
        runner_up = slowest({name: rate for name, rate in stages.items() if name != bottleneck})
        limit = f"The next limit is {runner_up}, measured alone at {stages[runner_up]:,.0f}."
        found.append(Advice(f"{_IN_GENERAL[bottleneck]} {limit}"))
    return found


def page_cache_note(plan: Plan, reads: ReadLog) -> str | None:
    """Says so if the reads that were timed hardly touched a disk."""
    if plan.filled is None:
        on_disk = (
            plan.source.kind not in ("arrays", "dataset") and "://" not in plan.source.location
        )
    else:
        on_disk = plan.filled.is_on_disk
    if not on_disk or not reads.sizes:
        return None
    assert plan.size is not None
    # Compressed shards are smaller on disk than as read, but not by this much.
    if (
        reads.disk_bytes is None
        or reads.disk_bytes > min(reads.count, plan.size) * reads.sample_bytes / 4
    ):
        return None
    total = plan.size * reads.sample_bytes
    if total < machine.free_memory():
        outlook = "fits there, so only a first epoch from cold storage will be slower"
    else:
        outlook = "doesn't fit there, so real epochs will read more slowly than this"
    return (
        "The timed reads came from the page cache, not from a disk. The data "
        f"({machine.format_bytes(total)}) {outlook}."
    )


def no_gpu_note() -> str | None:
    if placement.find_device(None) != placement.HOST:
        return None
    return "No GPU is in use, so the stages take cores from one another."
