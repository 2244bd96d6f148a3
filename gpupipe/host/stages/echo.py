"""Using each decoded sample several times."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge, buffers
from gpupipe.base.schema import Schema
from gpupipe.host.stages.base import USED, Gathering, Run, Setting
from gpupipe.host.stages.batch import empty_batch
from gpupipe.host.stages.order import echoed
from gpupipe.plan.epoch import ECHO_WINDOW
from gpupipe.sources.reading import Sample


class Echo(Gathering):
    """Takes a window of a few batches, and deals its samples out anew for each use.

    Every deal has each sample once, in batches of the sizes that came in. So the uses of a sample
    never meet in one batch, and shards that had equal steps still have.
    """

    name = "echo"

    def __init__(self, uses: int) -> None:
        self._uses = uses

    def output(self, schema: Schema) -> Schema:
        return schema.without_axis("use")

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        def side_by_side(
            columns: dict[str, tf.data.Dataset],
        ) -> tuple[tf.Tensor, tuple[Sample, ...]]:
            """The batches as they lie, since joining them would copy every pixel."""
            nothing = tf.data.Dataset.from_tensors(empty_batch(dataset, 0)).repeat()
            batches = tf.data.Dataset.zip(columns).concatenate(nothing)
            each = (batches.skip(n).take(1).get_single_element() for n in range(ECHO_WINDOW))
            return columns[USED].cardinality(), tuple(each)

        # The next window is decoded while this one is dealt.
        windows = dataset.window(ECHO_WINDOW).map(side_by_side).prefetch(1)
        # A run that resumes starts again at its window's first sample.
        dealt = windows.flat_map(lambda count, window: self._deal(count, window, schema))
        return dealt.skip(run.step % (self._uses * ECHO_WINDOW))

    def _deal(
        self, batches: tf.Tensor, window: Sequence[Sample], schema: Schema
    ) -> tf.data.Dataset:
        counts = tf.stack([tf.size(batch["index"], tf.int64) for batch in window])
        stops, used = tf.cumsum(counts), window[-1][USED]
        keys = tf.concat([batch["key"] for batch in window], 0)

        gathered = self.gathered(self.output(schema))

        def deal(use: tf.Tensor) -> tuple[tf.Tensor, Sample]:
            new_keys, order = echoed(keys, use)
            dealt = {"key": tf.gather(new_keys, order)}
            for name in bridge.without(window[0], USED, "key"):
                has_uses = schema[name].has_axis("use")
                parts = [batch[name][:, use] if has_uses else batch[name] for batch in window]
                in_order = self._in_order if name in gathered else _in_order
                dealt[name] = in_order(parts, order)
            return use, dealt

        def cut(use: tf.Tensor, dealt: Sample) -> tf.data.Dataset:
            def batch(number: tf.Tensor) -> Sample:
                start, stop = stops[number] - counts[number], stops[number]
                # The samples count as used up only when a whole window has been dealt to its end.
                is_last = tf.equal(use * batches + number + 1, self._uses * ECHO_WINDOW)
                done = tf.where(is_last, used, tf.zeros([], tf.int64))
                return {name: values[start:stop] for name, values in dealt.items()} | {USED: done}

            return tf.data.Dataset.range(batches).map(batch)

        return tf.data.Dataset.range(self._uses).map(deal).flat_map(cut)

    def _in_order(self, parts: list[tf.Tensor], order: tf.Tensor) -> tf.Tensor:
        """The parts' rows in this order. Pixels go straight to their place, in one copy."""
        spec = tf.TensorSpec([None, *parts[0].shape[1:]], parts[0].dtype)
        size = tf.constant(spec.shape[1:].num_elements() * spec.dtype.size)
        # TensorFlow lets go of NumPy's memory only after a call to Python. This one frees the
        # last deal's, which the next call then uses again.
        (count,) = bridge.call(
            self._let_go_of_earlier, [tf.size(order)], [tf.TensorSpec([], tf.int32)]
        )
        (octets,) = bridge.call(self._empty, [count, size], [tf.TensorSpec(None, tf.uint8)])
        places = tf.math.invert_permutation(order)
        with tf.control_dependencies([bridge.visit(self._fill, [octets, places, *parts])]):
            if spec.dtype.size > 1:
                octets = tf.reshape(octets, [-1, spec.dtype.size])
            values = tf.bitcast(octets, tf.uint8 if spec.dtype.is_bool else spec.dtype)
            return tf.cast(tf.reshape(values, [-1, *spec.shape[1:]]), spec.dtype)

    def _let_go_of_earlier(self, count: np.ndarray) -> np.ndarray:
        return count

    def _empty(self, count: np.ndarray, size: np.ndarray) -> np.ndarray:
        return self.buffers.empty((int(count), int(size)), np.uint8)

    def _fill(self, octets: tf.Tensor, places: tf.Tensor, *parts: tf.Tensor) -> None:
        start, rows = 0, places.numpy()
        for part in parts:
            if count := part.shape[0]:
                buffers.bytes_in(octets)[rows[start : start + count]] = buffers.bytes_in(part)
            start += count

    def describe(self, setting: Setting) -> str:
        return f"each sample {self._uses} times, mixed within {ECHO_WINDOW} batches"


def _in_order(parts: list[tf.Tensor], order: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.concat(parts, 0), order)
