"""The two kinds of stage, and how a list of them becomes a dataset.

An element of a dataset is a dict of tensors for one sample, or for many along a first axis.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import tensorflow as tf

from gpupipe.base.buffers import Buffers, is_large
from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import Sample

# Samples in an element, until they are needed one by one. Each step of a dataset costs as much as a
# small read.
CHUNK = 32

Setting = Callable[[str], str]  # from a speed setting's name to its value and origin, in words


@dataclass(frozen=True)
class Run:
    """What may differ between two runs of one list. The tensors can change without a new trace."""

    epoch: tf.Tensor
    step: tf.Tensor  # batches of this epoch that were delivered before, when resuming
    start: tf.Tensor  # how many samples had been read for those batches
    calls: tf.Tensor
    decoding_calls: tf.Tensor
    read_threads: tf.Tensor
    buffer: tf.Tensor
    reads_apart: bool  # whether files are read by threads of their own
    catches_errors: bool  # whether a failed read or decode becomes a bad sample, which is slower


class HostStage(abc.ABC):
    name: ClassVar[str]
    inner: Sequence[HostStage] = ()  # the stages that it runs in a way of its own
    leaves_pixels: ClassVar[bool] = False  # whether a full batch's pixels stay where they lie

    def __init__(self, plan: Plan) -> None:
        self.plan, self.recipe = plan, plan.recipe

    @abc.abstractmethod
    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        """One epoch after this stage. A list's first stage makes the samples, and is given None."""

    @abc.abstractmethod
    def describe(self, setting: Setting) -> str:
        """Its line in `explain()`."""

    def pixel_writers(self) -> list[HostStage]:
        """Itself, unless it only chooses between lists of other stages."""
        return [self]


class Gathering(HostStage):
    """A stage that copies pixels from where they are kept into whole batches.

    If no later stage moves them, it writes them into page-locked memory, and they are sent from
    there.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.buffers = Buffers(is_locked=False)
        self.gathered: set[str] = set()  # the entries that lie in those, known once it is traced

    def gathers(self, name: str, spec: tf.TensorSpec) -> bool:
        """Notes an entry of a batch, and says whether it is one of `gathered`."""
        if name in self.plan.pictures and is_large(spec.shape, spec.dtype):
            self.gathered.add(name)
        return name in self.gathered


class SampleStage(HostStage):
    """A stage that does the same to each sample, for many side by side."""

    @abc.abstractmethod
    def work(self, sample: Sample, run: Run) -> Sample: ...

    def threads(self, run: Run) -> tf.Tensor | None:
        """How many samples it takes at once. With None it shares the next stage's calls."""
        return run.calls

    def apply(self, dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
        return _side_by_side([self], dataset, run)


def chain(stages: Sequence[HostStage], dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
    """Apply the stages in order."""
    sharing: list[SampleStage] = []
    for stage, following in zip(stages, [*stages[1:], None], strict=True):
        if not isinstance(stage, SampleStage):
            dataset = stage.apply(dataset, run)
        elif stage.threads(run) is None and isinstance(following, SampleStage):
            sharing.append(stage)
        elif sharing:
            dataset, sharing = _side_by_side([*sharing, stage], dataset, run), []
        else:
            dataset = stage.apply(dataset, run)
    return dataset


def pixel_writers(stages: Sequence[HostStage]) -> list[HostStage]:
    """The stages that put the pixels of this list's batches where they finally lie."""
    return next(stage for stage in reversed(stages) if not stage.leaves_pixels).pixel_writers()


def is_batched(dataset: tf.data.Dataset) -> bool:
    return dataset.element_spec["index"].shape.rank == 1


def one_by_one(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset.unbatch() if is_batched(dataset) else dataset


def _side_by_side(stages: list[SampleStage], dataset: tf.data.Dataset, run: Run) -> tf.data.Dataset:
    def work(sample: Sample) -> Sample:
        return functools.reduce(lambda done, stage: stage.work(done, run), stages, sample)

    threads = stages[-1].threads(run)
    return one_by_one(dataset).map(work, run.calls if threads is None else threads)
