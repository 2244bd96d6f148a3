"""The settings of a dataset that can be changed, and whether a change keeps its elements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base import graphs, machine
from gpupipe.tuning.handwritten.costs import Costs
from gpupipe.tuning.handwritten.running import quick
from gpupipe.tuning.handwritten.stages import Dataset, Stage
from gpupipe.tuning.running import Limits

AUTOTUNE = tf.data.AUTOTUNE
_WORTH_TUNING = 0.05  # of the host's time
_FILES_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class Knob:
    stage: Stage
    setting: str  # "num_parallel_calls", or "prefetch" for one added after the stage
    now: int | None
    values: list[int]  # the most promising first
    caveat: str = ""  # how a change would alter the elements. Such a knob is only advice.

    @property
    def name(self) -> str:
        return "prefetch" if self.setting == "prefetch" else self.stage.name

    def turned(self, inputs: list[Dataset], value: int) -> Dataset:
        stage = self.stage
        if stage.kind == "prefetch":
            return stage.over(inputs, buffer_size=value)
        if stage.kind == "flat_map":
            return stage.over(inputs, num_parallel_calls=value, cycle_length=value)
        if stage.kind == "interleave":
            return stage.over(inputs, num_parallel_calls=value, cycle_length=_cycle(stage))
        return stage.over(inputs, num_parallel_calls=value)

    def edit(self, value: int) -> str:
        """The code to paste."""
        stage, text = self.stage, "tf.data.AUTOTUNE" if value == AUTOTUNE else str(value)
        if self.setting == "prefetch":
            return f".prefetch({text})"
        if stage.is_reader:
            return f"{stage.call}(files, num_parallel_reads={text})"
        if stage.kind == "map":
            return f".map(..., num_parallel_calls={text})"
        cycle = value if stage.kind == "flat_map" else _cycle(stage)
        return f".interleave(..., cycle_length={cycle}, num_parallel_calls={text})"


def _cycle(interleave: Stage) -> int:
    """The order depends on it, and tf.data's own choice changes with the parallelism."""
    given = interleave["cycle_length"]
    return given if given > 0 else machine.schedulable_cpus()


def knobs_of(last: Stage, serial: Mapping[Stage, float], costs: Costs) -> Iterator[Knob]:
    """The costliest stage's comes first."""
    cores, limits = machine.cores(), costs.limits
    for stage in sorted(serial, key=serial.__getitem__, reverse=True):
        if serial[stage] < _WORTH_TUNING * sum(serial.values()) or not is_open(stage, last):
            continue
        now = stage["num_parallel_calls"]
        if stage.kind == "map":
            times = (8, 32, 16) if stage in costs.waiting else ()
            values = [*(n * cores for n in times), AUTOTUNE, 2 * cores, cores]
            yield Knob(stage, "num_parallel_calls", now, values, _caveat(stage, limits))
        elif stage.kind == "interleave" and (now is None or stage["cycle_length"] > 0):
            values = [_cycle(stage), AUTOTUNE]
            yield Knob(stage, "num_parallel_calls", now, values, _caveat(stage, limits))
        elif stage.kind == "flat_map" and stage.reads_files:
            caveat = "It takes records from several files in turn, so their order changes."
            yield Knob(stage, "num_parallel_calls", None, [_FILES_AT_ONCE], caveat)


def prefetch_knob(last: Stage) -> Knob:
    end = last
    while end.kind in ("with_options", "repeat", "take", "assert_cardinality"):
        end = end.inputs[0]
    if end.kind == "prefetch":
        return Knob(end, "prefetch", end["buffer_size"], [AUTOTUNE, 4])
    return Knob(last, "prefetch", None, [AUTOTUNE, 2])


def is_open(stage: Stage, last: Stage) -> bool:
    """Whether all that follows can be made again with the same elements."""
    return all(
        each.can_be_remade and (each.kind != "shuffle" or each.is_seeded or each.reshuffles)
        for each in last.upstream
        if stage in each.upstream
    )


def _caveat(stage: Stage, limits: Limits) -> str:
    nodes = [node for function in stage.functions for node in graphs.nodes(function.graph)]
    is_seeded = any(n.attr[k].i for n in nodes for k in ("seed", "seed2") if k in n.attr)
    has_state = any(op.startswith(("Assign", "RngReadAndSkip", "Iterator")) for op in stage.ops)
    if stage["num_parallel_calls"] not in (None, 1):
        return ""  # its calls race already
    if is_seeded or has_state or (stage.ops & graphs.PYTHON_OPS and not _repeats(stage, limits)):
        return "Its calls share a seed or other state, so which sample gets which draw changes."
    return ""


def _repeats(stage: Stage, limits: Limits) -> bool:
    """Whether Python code gives the same results again, when it is called from many threads."""
    few = stage.inputs[0].copy(quick).take(2 if stage.is_batched else 8).cache()

    def results(**changes: int) -> list[np.ndarray]:
        elements = stage.over([few], **changes).take(16)
        return tf.nest.flatten(list(elements), expand_composites=True)

    more = {"cycle_length": _cycle(stage)} if stage.kind == "interleave" else {}
    calls = more.get("cycle_length", 8)
    limits.within(lambda: list(few))
    one, many = limits.within(lambda: (results(), results(num_parallel_calls=calls, **more)))
    return len(one) == len(many) and all(map(np.array_equal, one, many))
