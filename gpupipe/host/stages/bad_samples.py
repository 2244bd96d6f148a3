"""Samples that can't be used: skipping or refusing them, and telling Python which they were."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gpupipe.base import bridge
from gpupipe.base.schema import Schema
from gpupipe.errors import DataError, warn
from gpupipe.host.stages.base import USED, HostStage, Run, Setting, one_by_one
from gpupipe.sources.reading import PROBLEM, Reader, Sample
from gpupipe.sources.source import Source

# An error in a graph reaches Python only as text: `RefuseBad`'s report, or a callback's exception.
_REPORT = re.compile(r"\[bad sample\] \[(\d+)\] \[.*?\] \[because\] \[(.*)\] \[\.\]")
_RAISED = re.compile(r"^gpupipe\.errors\.DataError: (.+?): (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Skipped:
    """A sample that `on_error="skip"` left out."""

    index: int
    path: str
    reason: str


class SkippedSamples:
    """The samples that a loader has skipped so far."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._found: dict[int, Skipped] = {}
        self._warned_of = 0

    def add(self, index: int, reason: str | bytes) -> bool:
        """Returns False, as the answer to a filter."""
        index, source = int(index), self._source
        text = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        self._found[index] = Skipped(index, source.name(index), source.defects.get(index, text))
        return False

    def listed(self) -> list[Skipped]:
        return [skipped for _, skipped in sorted(self._found.copy().items())]

    def warn_of_new(self) -> None:
        found = self.listed()
        if len(found) > self._warned_of:
            self._warned_of = len(found)
            warn(
                f"Skipped {len(found):,} bad sample{'s' * (len(found) > 1)}, such as "
                f"{found[0].path}: {found[0].reason}. `loader.skipped` lists them."
            )


def report_known_faults(
    source: Source, chosen: np.ndarray | None, skipped: SkippedSamples | None
) -> None:
    """Skip now what the listing already shows to be bad, or with no `skipped` refuse it."""
    if not source.defects or chosen is None:
        return
    rows = np.intersect1d(chosen, list(source.defects)).tolist()
    for row in rows:
        if skipped is None:
            others = f" ({len(rows):,} samples are bad; `gpupipe check` lists them)"
            raise DataError(source.name(row), source.defects[row] + others * (len(rows) > 1))
        skipped.add(row, source.defects[row])


class SkipBad(HostStage):
    name = "check"

    def __init__(self, skipped: SkippedSamples) -> None:
        self._skipped = skipped

    def output(self, schema: Schema) -> Schema:
        return schema.without(PROBLEM)

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        def is_good(_: tf.Tensor, sample: Sample) -> tf.Tensor:
            inputs, spec = [sample["index"], sample[PROBLEM]], tf.TensorSpec([], tf.bool)
            return tf.cond(
                tf.equal(sample[PROBLEM], ""),
                lambda: tf.constant(True),
                lambda: bridge.call(self._skipped.add, inputs, [spec])[0],
            )

        if PROBLEM not in schema:
            return dataset
        # Counting batches no longer tells the position, so each sample carries its own.
        good = one_by_one(dataset).enumerate(run.start + 1).filter(is_good)
        return good.map(lambda used, sample: bridge.without(sample, PROBLEM) | {USED: used})

    def describe(self, setting: Setting) -> str:
        return "bad samples are skipped, and listed in loader.skipped"


class RefuseBad(HostStage):
    """Fails at a batch with a bad sample, in words that `as_data_error` can read."""

    name = "check"
    leaves_pixels = takes_blocks = True

    def __init__(self, reader: Reader, location: str) -> None:
        self._reader, self._location = reader, location

    def output(self, schema: Schema) -> Schema:
        return schema.without(PROBLEM)

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.map(self._checked) if PROBLEM in schema else dataset

    def _checked(self, batch: Sample) -> Sample:
        first = tf.argmax(tf.not_equal(batch[PROBLEM], ""))
        index, problem = batch["index"][first], batch[PROBLEM][first]
        path = self._reader.path(index)
        name = self._location if path is None else path
        name = tf.strings.unicode_transcode(name, "UTF-8", "UTF-8")  # or Python couldn't read it
        report = ["bad sample", index, name, "because", problem, "."]
        check = tf.raw_ops.Assert(condition=tf.equal(problem, ""), data=report)
        with tf.control_dependencies([check]):
            return bridge.without(batch, PROBLEM) | {"index": tf.identity(batch["index"])}

    def describe(self, setting: Setting) -> str:
        return "a bad sample raises DataError"


class RequireUnchanged(HostStage):
    """A stream knows its samples only by their order, so a rewritten shard would mislabel them."""

    name = "check"
    leaves_pixels = True

    def __init__(self, source: Source) -> None:
        self._source = source

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        def checked(batch: Sample) -> Sample:
            spec = tf.TensorSpec([None], tf.int64)
            return batch | {"index": bridge.call(self._check, [batch["index"]], [spec])[0]}

        return dataset.map(checked)

    def _check(self, indices: np.ndarray) -> np.ndarray:
        self._source.require_unchanged(indices)
        return indices

    def describe(self, setting: Setting) -> str:
        return "each batch's shards are still as they were indexed"


def as_data_error(error: tf.errors.OpError, source: Source) -> DataError | None:
    found = _REPORT.search(error.message)
    if found is None:
        raised = _RAISED.search(error.message)
        return DataError(raised[1], raised[2]) if raised else None
    index = int(found[1])
    reason = codecs.decode(found[2], "unicode_escape").encode("latin-1").decode(errors="replace")
    return DataError(source.name(index), source.defects.get(index, reason))
