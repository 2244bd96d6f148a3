"""Parts of the real list of stages, each set up so that one stage alone decides its speed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import tensorflow as tf

from gpupipe.base.bridge import without
from gpupipe.base.schema import Entry, Schema
from gpupipe.decoding.decoder import TRIES
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.stages import host_stages
from gpupipe.host.stages.bad_samples import SkippedSamples
from gpupipe.host.stages.base import (
    USED,
    HostStage,
    Run,
    SampleStage,
    Setting,
    is_batched,
    one_by_one,
)
from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import PROBLEM, Sample

BYTES = "_bytes"  # a sample's entry after reading: the size of its payload

_BATCH = 16  # small, so that even a slow stage gives several in a short time
_REPLAYED = 64  # samples
# For each thing that is timed, the names of its stages. Reading is all that comes before these.
_TIMED = {"decode": {"decode", "expand", "patch"}, "map": {"map", "samples"}}
_AFTER_READING = {
    "parse",
    "decode",
    "compress",
    "expand",
    "patch",
    "annotate",
    "map",
    "check",
    "batch",
}


def stage_hosts(plan: Plan) -> dict[str, HostDatasets]:
    """Those of `read`, `decode` and `map` that the plan has."""
    options = without(dict(plan.recipe.options), "service")
    plan = plan.keeping_nothing().changed(options=options, shard=(0, 1))
    names = {stage.name for stage in host_stages(plan, SkippedSamples(plan.source))}
    timed = ["read", *(name for name, own in _TIMED.items() if own & names)]
    return {name: HostDatasets(plan, lister=functools.partial(_up_to, name)) for name in timed}


def _up_to(timed: str, plan: Plan, skipped: SkippedSamples) -> Iterator[HostStage]:
    stages = list(host_stages(plan, skipped))
    if timed == "read":
        yield from itertools.takewhile(lambda stage: stage.name not in _AFTER_READING, stages)
        yield _Weigh()
    else:
        own = [place for place, stage in enumerate(stages) if stage.name in _TIMED[timed]]
        # Annotating shares its calls with the function that follows it.
        first = own[0] - ([stage.name for stage in stages[own[0] - 1 :]][:2] == ["annotate", "map"])
        yield from (*stages[:first], _Replay(), *stages[first : own[-1] + 1])
    yield _SmallBatches()


class _Probe(HostStage):
    name = "probe"

    def describe(self, setting: Setting) -> str:
        return type(self).__name__


class _Replay(_Probe):
    """Repeats a few samples from memory, so that the stages before it cost nothing."""

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        # Skipping one round makes the first batch wait until the memory is filled.
        keeps_batches = USED in dataset.element_spec and is_batched(dataset)
        few, count = (dataset, 2) if keeps_batches else (one_by_one(dataset), _REPLAYED)
        return few.take(count).cache().repeat().skip(count)


class _Weigh(_Probe, SampleStage):
    """Replaces each payload with its size."""

    def output(self, schema: Schema) -> Schema:
        payload = (name for name in schema if name not in ("index", "label"))
        return schema.without(*payload).adding({BYTES: Entry("internal", tf.int64)})

    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        return dataset.map(lambda samples: self.work(samples, schema, run))

    def work(self, sample: Sample, schema: Schema, run: Run) -> Sample:
        total, lead = tf.zeros_like(sample["index"]), sample["index"].shape.rank
        for value in without(sample, "index", "key", TRIES, PROBLEM).values():
            if value.dtype == tf.string and value.shape.rank == lead:
                total += tf.cast(tf.strings.length(value), tf.int64)
            else:
                total += tf.reduce_prod(tf.shape(value, tf.int64)[lead:]) * value.dtype.size
        return {name: sample[name] for name in ("index", "label") if name in sample} | {
            BYTES: total
        }


class _SmallBatches(_Probe):
    def apply(self, dataset: tf.data.Dataset, schema: Schema, run: Run) -> tf.data.Dataset:
        batches = dataset if is_batched(dataset) else dataset.batch(_BATCH)
        return batches.map(lambda batch: batch | {USED: tf.constant(0, tf.int64)})
