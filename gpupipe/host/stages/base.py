"""The two kinds of stage, and how a list of them becomes a dataset.

An element of a dataset is a dict of tensors for one sample, or for many along a first axis. A
schema describes one sample, however many an element has.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import tensorflow as tf

from gpupipe.base.buffers import Buffers, is_large
from gpupipe.base.schema import Schema
from gpupipe.sources.reading import Sample

# A batch's scalar entry: how many of the epoch's samples are used up once it is delivered. The
# cursor saves that as its position. It is no part of a sample, so no schema has it.
USED = "_used"

# Samples in an element, until they are needed one by one. Each step of a dataset costs as much as a
# small read.
CHUNK = 32
_MOST_CHUNK_BYTES = 16 << 20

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
    """Holds its own settings, and knows of a sample only what the schema says."""

    name: ClassVar[str]
    inner: Sequence[HostStage] = ()  # the stages that it runs in a way of its own
    leaves_pixels: ClassVar[bool] = False  # whether a full batch's pixels stay where they lie
    needs_pixels: ClassVar[bool] = False  # whether it computes with them, so that they must be here
    takes_blocks: ClassVar[bool] = False  # whether it is right for many batches in one element

    def output(self, schema: Schema) -> Schema:
        """What it makes of such samples. It raises if it can't take them."""
        return output_of(self.inner, schema)

    @abc.abstractmethod
    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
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

    @functools.cached_property
    def buffers(self) -> Buffers:
        return Buffers(is_locked=False)

    @staticmethod
    def gathered(schema: Schema) -> set[str]:
        """The entries that lie in its buffers."""
        specs = {name: s for name, s in schema.specs.items() if name in schema.pictures}
        fixed = {name: spec for name, spec in specs.items() if spec.shape.is_fully_defined()}
        return {name for name, spec in fixed.items() if is_large([1, *spec.shape], spec.dtype)}


class SampleStage(HostStage):
    """A stage that does the same to each sample, for many side by side."""

    needs_pixels = True

    @abc.abstractmethod
    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample: ...

    def threads(self, run: Run) -> tf.Tensor | None:
        """How many samples it takes at once. With None it shares the next stage's calls."""
        return run.calls

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return _side_by_side([self], dataset, schema, run)


class Together(SampleStage):
    """Several stages in one call, so that no queue between them holds whole images."""

    def __init__(self, name: str, stages: Sequence[SampleStage]) -> None:
        self.name, self.inner = name, stages  # type: ignore[misc]

    def threads(self, run: Run) -> tf.Tensor:
        return run.decoding_calls

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        return through(self.inner, sample, schema, run)

    def describe(self, setting: Setting) -> str:
        return "each whole image goes through these in one call:"


def output_of(stages: Sequence[HostStage], schema: Schema = Schema()) -> Schema:  # noqa: B008
    return functools.reduce(lambda given, stage: stage.output(given), stages, schema)


def walk(
    stages: Sequence[HostStage],
    schema: Schema = Schema(),  # noqa: B008
) -> Iterator[tuple[HostStage, Schema]]:
    """Each stage with what it is given, and after it those inside it."""
    for stage in stages:
        yield stage, schema
        yield from walk(stage.inner, schema)
        schema = stage.output(schema)


def chain(
    stages: Sequence[HostStage], dataset: tf.data.Dataset, schema: Schema, run: Run
) -> tf.data.Dataset:
    """Apply the stages in order."""
    sharing: list[HostStage] = []
    for stage, following in zip(stages, [*stages[1:], None], strict=True):
        sharing.append(stage)
        shares = isinstance(stage, SampleStage) and stage.threads(run) is None
        if shares and isinstance(following, SampleStage):
            continue
        if len(sharing) > 1:
            dataset = _side_by_side(sharing, dataset, schema, run)
        else:
            dataset = stage.apply(dataset, schema, run)
        schema, sharing = output_of(sharing, schema), []
        _assert_described(dataset, schema, stage)
    return dataset


def through(stages: Sequence[HostStage], sample: Sample, schema: Schema, run: Run) -> Sample:
    """One sample, after all these stages."""
    for stage in stages:
        assert isinstance(stage, SampleStage)
        sample, schema = stage.work(sample, schema, run), stage.output(schema)
    return sample


def chunk_for(sample_bytes: int) -> int:
    """How many samples may go in one element: fewer, the larger they are."""
    return min(max(_MOST_CHUNK_BYTES // max(sample_bytes, 1), 1), CHUNK)


def pixel_writers(stages: Sequence[HostStage]) -> list[HostStage]:
    """The stages that put the pixels of this list's batches where they finally lie."""
    return next(stage for stage in reversed(stages) if not stage.leaves_pixels).pixel_writers()


def is_batched(dataset: tf.data.Dataset) -> bool:
    return dataset.element_spec["index"].shape.rank == 1


def one_by_one(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset.unbatch() if is_batched(dataset) else dataset


def _side_by_side(
    stages: Sequence[HostStage], dataset: tf.data.Dataset, schema: Schema, run: Run
) -> tf.data.Dataset:
    assert isinstance(stages[-1], SampleStage)
    threads = stages[-1].threads(run)
    return one_by_one(dataset).map(
        lambda sample: through(stages, sample, schema, run),
        run.calls if threads is None else threads,
    )


def _assert_described(dataset: tf.data.Dataset, schema: Schema, stage: HostStage) -> None:
    lead, said = int(is_batched(dataset)), schema.specs
    made = {
        name: tf.TensorSpec(spec.shape[lead:], spec.dtype)
        for name, spec in dataset.element_spec.items()
        if name != USED
    }
    agree = made.keys() == said.keys() and all(said[k].is_compatible_with(made[k]) for k in made)
    assert agree, f"{type(stage).__name__} made {made}, but its schema says {said}"
