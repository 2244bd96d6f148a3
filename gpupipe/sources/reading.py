"""The four ways in which a source's payloads are read. Planning picks one for each pipeline."""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, lanes
from gpupipe.base.buffers import Allocate, Buffers
from gpupipe.base.tracing import traced
from gpupipe.errors import DataError

Sample = dict[str, tf.Tensor]
Fetch = Callable[[str], Any]  # from an entry's name, such as "image", to its bytes or array

PROBLEM = "_problem"  # a sample's entry: why it is unusable, or empty
# Shard files read at a time. It shapes the order, so it is fixed and not tuned.
CYCLE = 16


@dataclass(frozen=True, eq=False)
class Unpacking:
    """Makes a sample's payload of the strings that were read for it, one sample at a time."""

    stored: tuple[str, ...]  # their names
    usual_bytes: int
    payload: Mapping[str, tf.TensorSpec]
    make: Callable[[Sample], Sample]  # from them and the index, to the payload and its PROBLEM
    what: str  # for `explain()`

    def __call__(self, sample: Sample, catches_errors: bool = False) -> Sample:
        def blank(problem: str) -> Sample:
            specs = self.payload.items()
            zeros = {k: tf.zeros([n or 1 for n in s.shape], s.dtype) for k, s in specs}
            return zeros | {PROBLEM: tf.constant(problem)}

        def made() -> Sample:
            given = {name: sample[name] for name in (*self.stored, "index")}
            if catches_errors:
                return bridge.attempt(self.make, given, blank(f"it fails on the way {self.what}"))
            return self.make(given)

        result = tf.cond(tf.equal(sample["image"], b""), lambda: blank("it can't be read"), made)
        for name, spec in self.payload.items():
            result[name].set_shape(spec.shape)
        return bridge.without(sample, *self.stored) | result

    def fetching(self, index: int, fetch: Fetch) -> Fetch:
        @functools.cache
        def sample() -> Sample:
            with tf.device(lanes.HOST):
                stored = {name: tf.constant(fetch(name)) for name in self.stored}
                return self._eagerly(stored | {"index": tf.constant(index, tf.int64)})

        return lambda entry: lanes.eagerly(lambda: sample()[entry].numpy())

    @functools.cached_property
    def _eagerly(self) -> Callable[[Sample], Sample]:
        return traced(lambda sample: self(sample, catches_errors=True))


class Reader(abc.ABC):
    # Whether any sample can be read at any time. If not, they only come in sequence.
    seeks: ClassVar[bool]
    # Why it can't run in another process, such as a worker of a tf.data service. Else None.
    needs_python: str | None
    # How many samples each file holds, where whole shard files are read in sequence.
    shard_sizes: tuple[int, ...] = ()
    cycle: int = CYCLE  # how many of them are read side by side
    # What `build()` should say about the cost of reading this way.
    warning: str | None = None
    # What is left to do, where it gives strings in place of the payloads. `each` does that itself.
    unpacking: Unpacking | None = None

    @abc.abstractmethod
    def each(self, rows: np.ndarray | None) -> Iterator[tuple[int, Fetch]]:
        """These samples' indices in order, each with a function that any thread may call."""

    def _fetching(self, index: int, fetch: Fetch) -> Fetch:
        return fetch if self.unpacking is None else self.unpacking.fetching(index, fetch)

    def spread(self, rows: np.ndarray, count: int) -> np.ndarray:
        """A few of `rows`, far apart. From a stream they come from near its start."""
        reach = len(rows) if self.seeks else min(len(rows), 1000)
        return np.unique(rows[np.linspace(0, reach - 1, count).round().astype(int)])

    def path(self, index: tf.Tensor) -> tf.Tensor | None:
        """The sample's image file, where the graph knows it."""
        return None


@dataclass(frozen=True, eq=False)
class FileReader(Reader):
    """A file for each entry of each sample, which the graph reads by its path."""

    paths: Callable[[], Mapping[str, tf.Tensor]]  # for each entry, a tf.string [N]
    needs_python: str | None = None
    seeks = True

    def path(self, index: tf.Tensor, entry: str = "image") -> tf.Tensor:
        return tf.gather(bridge.constant(lanes.eagerly(self.paths)[entry]), index)

    def each(self, rows: np.ndarray | None) -> Iterator[tuple[int, Fetch]]:
        def fetch(paths: Mapping[str, np.ndarray], place: int, entry: str) -> bytes:
            return read_file(paths[entry][place])

        assert rows is not None
        paths = {entry: tf.gather(each, rows).numpy() for entry, each in self.paths().items()}
        for place, row in enumerate(rows.tolist()):
            yield row, functools.partial(fetch, paths, place)


@dataclass(frozen=True, eq=False)
class RowReader(Reader):
    """Python fetches many samples at a time by index: from arrays, plain shards or a cache."""

    specs: Mapping[str, tf.TensorSpec]  # one sample's
    take: Callable[[np.ndarray], Mapping[str, np.ndarray]]  # thread-safe; files come as bytes
    may_hold_nan: Sequence[str] = ()
    needs_python: str | None = "its samples live in this process"
    warning: str | None = None
    defects: Mapping[int, str] = field(default_factory=dict)  # an array can't be left empty
    # `take`, where it can write straight into the memory that it is given.
    take_into: Callable[[np.ndarray, Allocate], Mapping[str, np.ndarray]] | None = None
    unpacking: Unpacking | None = None
    seeks = True

    @property
    def chunk_specs(self) -> dict[str, tf.TensorSpec]:
        """What `read` gives."""
        specs = {name: tf.TensorSpec([None, *s.shape], s.dtype) for name, s in self.specs.items()}
        if self.may_hold_nan or self.defects:
            specs[PROBLEM] = tf.TensorSpec([None], tf.string)
        return specs

    def read(self, indices: np.ndarray, memory: Buffers | None) -> list[np.ndarray]:
        """These samples' payloads, with the large ones in `memory` if there is any."""
        into = self.take_into
        taken = into(indices, memory.empty) if memory and into else self.take(indices)
        values = [memory.holding(taken[name]) if memory else taken[name] for name in self.specs]
        if not (self.may_hold_nan or self.defects):
            return values
        reasons = (self.defects.get(index, "") for index in indices.tolist())
        problems = np.array([reason.encode(errors="replace") for reason in reasons], object)
        for name in self.may_hold_nan:
            finite = np.isfinite(taken[name]).all(axis=tuple(range(1, taken[name].ndim)))
            problems[~finite] = not_finite(name).encode()
        return [*values, problems]

    def each(self, rows: np.ndarray | None) -> Iterator[tuple[int, Fetch]]:
        assert rows is not None
        for row in rows.tolist():
            take = functools.cache(functools.partial(self.take, np.array([row])))
            fetch = functools.partial(lambda take, entry: take()[entry][0], take)
            yield row, self._fetching(row, fetch)


@dataclass(frozen=True, eq=False)
class ShardStream(Reader):
    """Shard files, each read from its start to its end."""

    open: Callable[[tf.Tensor], tf.data.Dataset]  # from a shard's number to its payloads
    shard_sizes: tuple[int, ...] = field()
    needs_python: str | None
    unpacking: Unpacking | None = None
    cycle: int = CYCLE
    why: str = ""  # it can't seek, where that isn't plain to see
    seeks = False

    def each(self, rows: np.ndarray | None) -> Iterator[tuple[int, Fetch]]:
        assert rows is not None
        wanted, starts = set(rows.tolist()), np.cumsum([0, *self.shard_sizes])
        for number in np.unique(np.searchsorted(starts, rows, "right") - 1):
            payloads = self.open(tf.constant(number, tf.int64)).as_numpy_iterator()
            for row, payload in enumerate(payloads, starts[number]):
                if row in wanted:
                    yield int(row), self._fetching(int(row), payload.get)


@dataclass(frozen=True, eq=False)
class DatasetStream(Reader):
    """The user's own dataset, whose labels and fields arrive with each sample."""

    dataset: tf.data.Dataset
    filters: tuple[Callable[[Sample], Any], ...] = ()
    seeks = False
    needs_python = "the samples of from_dataset live in this process"

    def filtered(self) -> tf.data.Dataset:
        samples = self.dataset.enumerate().map(lambda index, sample: sample | {"index": index})
        return functools.reduce(tf.data.Dataset.filter, self.filters, samples)

    def each(self, rows: np.ndarray | None) -> Iterator[tuple[int, Fetch]]:
        for sample in self.filtered().as_numpy_iterator():
            yield int(sample["index"]), sample.get


def python_stream(
    chunks: Callable[[int], Iterator[dict[str, np.ndarray]]], names: Sequence[str]
) -> Callable[[tf.Tensor], tf.data.Dataset]:
    """From a shard's number to its files, which Python reads a chunk at a time.

    TensorFlow drops a Python callback with the graph that it was traced in, even while a dataset
    still needs it. So it is traced once, and the source must keep the result.
    """

    @tf.function(input_signature=[tf.TensorSpec([], tf.int64)], autograph=False)
    def stream(shard: tf.Tensor) -> tf.data.Dataset:
        signature = {name: tf.TensorSpec([None], tf.string) for name in names}
        return tf.data.Dataset.from_generator(
            chunks, output_signature=signature, args=(shard,)
        ).unbatch()

    return stream


def floats_of(specs: Mapping[str, tf.TensorSpec]) -> list[str]:
    return [name for name, spec in specs.items() if spec.dtype.is_floating]


def not_finite(name: str) -> str:
    return f"its {name} contains NaN or infinity"


def read_file(path: bytes) -> bytes:
    """A file's bytes, read as the graph reads them. Raises `DataError`."""
    try:
        return tf.io.read_file(path).numpy()
    except tf.errors.NotFoundError:
        cause = "No such file"
    except tf.errors.OpError as error:
        cause = error.message
    except UnicodeDecodeError as error:  # the message quotes a name that isn't UTF-8
        cause = error.object.decode(errors="replace")
    cause = cause.rpartition("; ")[2].partition(" [Op:")[0]
    missing = cause.startswith("No such file")
    reason = "the file is missing" if missing else f"the file can't be read: {cause}"
    raise DataError(path.decode(errors="replace"), reason)


def all_over(count: int, most: int | None) -> Iterator[int]:
    """Numbers below `count`, each once, in an order whose every start is spread evenly."""
    step = next(n for n in itertools.count(int(count * 0.618) or 1) if math.gcd(n, count) == 1)
    return (turn * step % count for turn in range(min(count, most or count)))
