"""What each stage costs alone, and the mistakes that those costs show."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from gpupipe.base import graphs
from gpupipe.base.lanes import datasets
from gpupipe.tuning.handwritten.flow import Value, ancestors, flow_of
from gpupipe.tuning.handwritten.pixel_mistakes import augmentations
from gpupipe.tuning.handwritten.running import first_elements, quick, rows_in, until
from gpupipe.tuning.handwritten.stages import BATCHING, Dataset, Stage
from gpupipe.tuning.result import Mistake
from gpupipe.tuning.running import Limits

_REPLAYED = 16  # samples
_BUSY = 0.85  # of a core
_LEAST_SECONDS = 1e-7  # for a sample. Anything less is lost in the noise.
_LARGE_FOR_PYTHON, _LARGE_FOR_AUGMENTING = 0.3, 0.25  # shares of the host's time
_COUNTERPARTS = {
    "flip_left_right": "gp.FlipLeftRight()",
    "flip_up_down": "gp.FlipUpDown()",
    "RandomFlip": "gp.FlipLeftRight()",
    "random_flip": "gp.FlipLeftRight()",
    "rot90": "gp.Rotate90()",
    "rotat": "gp.Rotate(degrees)",
    "zoom": "gp.Zoom(amount)",
    "translat": "gp.Translate(amount)",
    "brightness": "gp.Brightness(amount)",
    "contrast": "gp.Contrast(amount)",
    "saturation": "gp.Saturation(amount)",
    "hue": "gp.Hue(amount)",
    "random_crop": "gp.RandomCrop(size)",
    "distorted": "gp.RandomResizedCrop(size)",
}


class Costs:
    """Seconds for a sample, of a stage whose input is replayed from memory."""

    def __init__(self, seconds: float, limits: Limits) -> None:
        self._seconds, self.limits = seconds, limits
        self._replays: dict[Stage, tuple[Dataset, float]] = {}
        self.waiting: set[Stage] = set()  # those that leave their core idle, as on slow storage
        self._rows: dict[Stage, int] = {}

    @staticmethod
    def worth_timing(last: Stage) -> list[Stage]:
        """The stages that do work. Those before one that can't be copied are timed with it."""
        closed = [stage for stage in last.upstream if stage.inputs and not stage.can_be_remade]
        closed = [stage for stage in closed if stage.kind != "snapshot"]
        inside = {each for stage in closed for each in stage.upstream[:-1]}
        working = [s for s in last.upstream if s in closed or s.kind in BATCHING or s.functions]
        return [s for s in working if s not in inside and s.kind != "snapshot"] or [last]

    def of(self, stage: Stage, **changes: int) -> float:
        if not stage.can_be_remade or not (stage.functions or stage.kind in BATCHING):
            return self._timed(stage.copy(quick).repeat(), stage)
        if stage.kind == "filter":  # which might let none of the replayed samples through
            return self.up_to(stage, stage.functions[0].outputs)
        replay, overhead = self._replay(stage.inputs[0])
        clock, busy = time.perf_counter(), time.process_time()
        cost = self._timed(stage.over([replay], **changes), stage)
        if time.process_time() - busy < _BUSY * (time.perf_counter() - clock):
            self.waiting.add(stage)
        return max(cost - overhead * (stage.kind == "map"), _LEAST_SECONDS)

    def as_it_runs(self, stage: Stage, calls: int | None) -> float:
        """Of a map with this parallelism, or with whatever tf.data gives one that has none."""
        replay, overhead = self._replay(stage.inputs[0])
        mapped = stage.over([replay], **{"num_parallel_calls": calls} if calls else {})
        cost = self._timed(mapped, stage, parallelises=True)
        return max(cost - overhead, cost / 2)

    def up_to(self, stage: Stage, tensors: Sequence[tf.Tensor]) -> float:
        """Of the part of a stage's function that gives these tensors."""
        replay, overhead = self._replay(stage.inputs[0])
        if not tensors:
            return 0
        part = datasets.mapped_up_to(replay, stage.functions[0], tensors)
        return max(self._timed(part, stage.inputs[0]) - overhead, _LEAST_SECONDS)

    def _replay(self, stage: Stage) -> tuple[Dataset, float]:
        """Names of files aren't replayed, since the same few would be read from the page cache."""
        if stage not in self._replays:
            replay, overhead = stage.copy(quick).repeat(), 0.0
            if any(each.functions for each in stage.upstream):
                count = 2 if stage.is_batched else _REPLAYED
                replay = replay.take(count).cache()
                self.limits.within(lambda: list(replay))
                replay = replay.repeat()
            if stage.inputs or "string" not in str(stage.dataset.element_spec):
                overhead = self._timed(replay, stage, self._seconds / 4)
            self._replays[stage] = replay, overhead
        return self._replays[stage]

    def _timed(
        self,
        dataset: Dataset,
        like: Stage,
        seconds: float | None = None,
        parallelises: bool = False,
    ) -> float:
        if like not in self._rows:
            elements = first_elements(like, 1, self.limits) if like.is_batched else []
            self._rows[like] = rows_in(elements[0], True) if elements else 1
        seconds = seconds or self._seconds
        # Left to itself, tf.data would run the stage in parallel, or merge it with the next.
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.map_parallelization = parallelises
        options.experimental_optimization.map_fusion = False
        options.experimental_optimization.inject_prefetch = False
        marks = dataset.map(tf.autograph.experimental.do_not_convert(lambda *_: 0))

        def measure(group: int, seconds: float) -> float:
            stream = iter(marks.batch(group).with_options(options))
            times = [time.perf_counter() for _ in until(itertools.islice(stream, 10**6), seconds)]
            return (times[-1] - times[0]) / (len(times) - 1) / group if len(times) > 1 else 0

        # Taking an element in Python costs more than a light stage does, so take them in groups.
        rough = self.limits.within(lambda: measure(1, seconds / 4))
        group = int(seconds / 16 / rough) + 1 if rough else 1
        return self.limits.within(lambda: measure(group, seconds * 0.75)) / self._rows[like]


def costly_work(last: Stage, serial: Mapping[Stage, float], costs: Costs) -> Iterator[Mistake]:
    """`serial` has the cost on one thread of each stage that works in every epoch."""
    total, flow = sum(serial.values()), flow_of(last)
    met = augmentations(flow[last])
    augmenting: dict[Stage, float] = {}
    for stage, cost in serial.items():
        if cost < 0.05 * total or not stage.can_be_remade:
            continue
        is_dense = all(isinstance(s, tf.TensorSpec) for s in _specs(stage.inputs[0]))
        if stage.ops & graphs.PYTHON_OPS:
            share = _python_cost(stage, cost, costs) if stage.kind == "map" and is_dense else cost
            if share >= _LARGE_FOR_PYTHON * total:
                yield _python_mistake(stage, min(share / total, 1))
        elif is_dense and (own := [value for value in met if value.stage is stage]):
            augmenting[stage] = cost - costs.up_to(stage, _fixed_pixels(stage, flow[stage], own))
    if (share := sum(augmenting.values()) / (total or 1)) >= _LARGE_FOR_AUGMENTING:
        calls = ", ".join(_counterparts([value for value in met if value.stage in augmenting]))
        yield Mistake(
            "augmentation-on-host",
            max(augmenting, key=augmenting.__getitem__).where,
            f"Augmenting takes {min(share, 1):.0%} of the host's time for a sample.",
            f"Do it on the GPU, in the model's first layer: `gp.AugmentLayer({calls or '...'})`. "
            "`gp.compare` checks a port.",
        )


def _specs(stage: Stage) -> list[tf.TypeSpec]:
    return tf.nest.flatten(stage.dataset.element_spec)


def _python_cost(stage: Stage, whole: float, costs: Costs) -> float:
    ops = [op for op in stage.functions[0].graph.get_operations() if op.type in graphs.PYTHON_OPS]
    if not ops:  # it is inside a nested function
        return whole
    after = costs.up_to(stage, [tensor for op in ops for tensor in op.outputs])
    return after - costs.up_to(stage, [*ops[0].inputs])


def _python_mistake(stage: Stage, share: float) -> Mistake:
    is_generator = stage.call == "from_generator"
    return Mistake(
        "python-in-map",
        stage.where,
        f"Python code in this {stage.call} takes {share:.0%} of the host's time for a sample, and "
        "only one thread at a time can run Python.",
        ("Start from `tf.data.Dataset.from_tensor_slices((paths, labels))`. " * is_generator)
        + "Do the work with TensorFlow's ops, such as "
        "`tf.io.decode_jpeg(tf.io.read_file(path), 3)`, or once, before a `.cache()`.",
    )


def _fixed_pixels(stage: Stage, results: list[Value], met: list[Value]) -> list[tf.Tensor]:
    """The tensors of a stage's function that hold pixels before any draw has touched them."""
    later = {value.outer for value in ancestors(results) if value.is_random} | {
        value.outer for value in met
    }
    fixed = ancestors(results, lambda value: value.stage is stage and value.outer in later | {None})
    ops = {v.outer for v in fixed if v.stage is stage and v.has_pixels and v.outer not in later}
    return [tensor for op in ops if op is not None for tensor in op.outputs]


def _counterparts(met: list[Value]) -> list[str]:
    """Told by the names of the functions that made each op."""
    ops = [value.op for value in sorted(met, key=lambda each: each.depth) if value.op is not None]
    names = [" ".join([op.name, *(frame.name for frame in op.traceback or ())]) for op in ops]
    found = (
        next((call for word, call in _COUNTERPARTS.items() if word.lower() in name.lower()), None)
        for name in names
    )
    return list(dict.fromkeys(filter(None, found)))
