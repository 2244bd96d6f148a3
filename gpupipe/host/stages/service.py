"""Reading and decoding on the workers of a tf.data service.

By itself a service delivers each sample at most once, and waits for ever for a worker that has
died. So this end notes what arrives, and when the service falls silent it asks for the rest.
"""

from __future__ import annotations

import re
import socket
import time
import warnings
from collections.abc import Sequence
from urllib.parse import urlsplit

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.schema import Schema
from gpupipe.errors import warn
from gpupipe.host.stages.base import HostStage, Run, Setting, chain, one_by_one
from gpupipe.host.threads import lean_options
from gpupipe.sources.reading import Sample

_CHUNK = 16  # samples to a message
_TICK = 1.0  # seconds
_PATIENCE = 20  # ticks of silence that end a request. It doubles with each further one.
_START_PATIENCE = 40  # further ticks for the first chunk: workers build a graph and fill a buffer
_CONNECT_PATIENCE = 10  # ticks
_REQUESTS = 5  # in one epoch

_FAILURE = re.compile(r"ConnectionError: (The tf\.data service .*)")


def as_connection_error(error: tf.errors.OpError) -> ConnectionError | None:
    found = _FAILURE.search(error.message)
    return ConnectionError(found[1]) if found else None


class OnService(HostStage):
    """Has the service's workers run other stages. Each sample comes back once, in any order."""

    name = "service"

    def __init__(self, address: str, expected: int, stages: Sequence[HostStage]) -> None:
        self._address, self._expected, self.inner = address, expected, stages
        self._dispatcher = _host_and_port(self._address)

    def describe(self, setting: Setting) -> str:
        return self._address

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        samples, arrived = one_by_one(dataset), _KeySet()

        def request(number: tf.Tensor) -> tf.data.Dataset:
            known, spec = arrived.sorted(), tf.TensorSpec([], tf.int64)
            (patience,) = bridge.call(self._begin, [number, arrived.size()], [spec])
            rest = samples.filter(lambda sample: ~_is_among(sample["key"], known))
            rest = chain(self.inner, rest, schema, run)
            with tf.control_dependencies([patience]):  # a dead dispatcher would block these ops
                chunks = _from_workers(rest.batch(_CHUNK), self._address)
            return _until_silent(chunks, patience).map(arrived.note)

        # Counting ends the epoch, since the job never finishes once any worker has died.
        return tf.data.Dataset.range(_REQUESTS + 1).flat_map(request).unbatch().take(self._expected)

    def _begin(self, number: int, arrived: int) -> np.int64:
        """Warn if this request is a repeat, and give the ticks of silence that will end it."""
        self._require_dispatcher()
        missing = (
            f"The tf.data service at {self._address} has not delivered "
            f"{self._expected - arrived:,} of the epoch's {self._expected:,} samples"
        )
        if number == _REQUESTS:
            raise ConnectionError(
                f"{missing}, after {_REQUESTS} requests. Check that its workers run, and that "
                "this machine can reach their addresses."
            )
        if number:
            warn(f"{missing}: a worker has died, or none answers. Asking for those again.")
        return np.int64(_PATIENCE * 2**number)

    def _require_dispatcher(self) -> None:
        """Fail soon if it is down. TensorFlow by itself would keep trying for an hour."""
        deadline = time.monotonic() + _CONNECT_PATIENCE * _TICK
        while True:
            try:
                return socket.create_connection(self._dispatcher, _CONNECT_PATIENCE * _TICK).close()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"The tf.data service at {self._address} can't be reached ({error}). "
                        "Start its dispatcher, or correct options(service=...)."
                    ) from None
                time.sleep(_TICK)


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"grpc://{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(
        f'service must be a dispatcher\'s address, such as "grpc://host:5050", but got {address!r}.'
    )


def _from_workers(chunks: tf.data.Dataset, address: str) -> tf.data.Dataset:
    options, service = lean_options(), tf.data.experimental.service
    share_out = service.distribute(service.ShardingPolicy.DYNAMIC, address, compression=None)
    with warnings.catch_warnings():
        # TensorFlow reads the options itself, and warns that a traced dataset can't tell them.
        warnings.filterwarnings("ignore", "To make it possible to preserve tf.data options")
        return chunks.with_options(options).apply(share_out)


class _KeySet:
    """A set in the graph, which is freed with the last dataset that uses it."""

    def __init__(self) -> None:
        self._table = tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int64, value_dtype=tf.int64)

    def note(self, chunk: Sample) -> Sample:
        keys = chunk["key"]
        noted = tf.raw_ops.LookupTableInsertV2(table_handle=self._table, keys=keys, values=keys)
        with tf.control_dependencies([noted]):
            return chunk | {"key": tf.identity(keys)}

    def size(self) -> tf.Tensor:
        return tf.raw_ops.LookupTableSizeV2(table_handle=self._table)

    def sorted(self) -> tf.Tensor:
        """The keys, and after them one that no other can exceed."""
        keys, _ = tf.raw_ops.LookupTableExportV2(
            table_handle=self._table, Tkeys=tf.int64, Tvalues=tf.int64
        )
        keys = tf.concat([tf.reshape(keys, [-1]), [tf.int64.max]], 0)
        return tf.math.top_k(keys, tf.size(keys)).values[::-1]


def _is_among(key: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.gather(keys, tf.searchsorted(keys, key[None])[0]), key)


def _until_silent(chunks: tf.data.Dataset, patience: tf.Tensor) -> tf.data.Dataset:
    """The chunks, until they end or none has come for `patience` ticks.

    A dataset has no timeout, so a clock's empty chunks are merged in as they come.
    """
    nothing = bridge.blank(chunks.element_spec)
    # Each element comes with the ticks of silence that it adds: none for a real chunk, one for the
    # clock's, and after the last chunk so many that the wait ends at once.
    answers = chunks.map(lambda chunk: (tf.constant(0, tf.int64), chunk))
    answers = answers.concatenate(
        tf.data.Dataset.from_tensors((tf.constant(2**40, tf.int64), nothing))
    )
    ticks = tf.data.Dataset.from_tensors((tf.constant(1, tf.int64), nothing)).repeat()
    specs = tf.nest.flatten(answers.element_spec)
    clock = tf.raw_ops.SleepDataset(
        input_dataset=tf.data.experimental.to_variant(ticks),
        sleep_microseconds=int(_TICK * 1e6),
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    both = [answers, tf.data.experimental.from_variant(clock, answers.element_spec)]
    merged = tf.data.Dataset.from_tensor_slices(both).interleave(
        lambda each: each, cycle_length=2, num_parallel_calls=2, deterministic=False
    )

    def count(silence: tf.Tensor, item: tuple[tf.Tensor, Sample]) -> tuple[tf.Tensor, tuple]:
        silence = tf.where(item[0] > 0, silence + item[0], item[0])
        return silence, (silence, item[1])

    # An iterator of its own can be dropped while it waits for the service. A nested dataset can't.
    iterator = iter(merged)
    items = tf.data.Dataset.counter().map(lambda _: iterator.get_next())
    timed = items.scan(tf.constant(-_START_PATIENCE, tf.int64), count)
    return timed.take_while(lambda silence, _: silence < patience).map(lambda _, chunk: chunk)
