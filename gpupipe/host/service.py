"""Reading and decoding on the workers of a tf.data service."""

from __future__ import annotations

import tensorflow as tf

from gpupipe.host.plan import Plan
from gpupipe.sources.source import FileSource, ShardedSource

_CHUNK = 16  # samples to a request


def check(plan: Plan) -> None:
    """Refuse a plan that needs this process's Python."""
    source = plan.source
    if isinstance(source, ShardedSource):
        why = source.needs_python
    elif isinstance(source, FileSource):
        why = None
    else:
        why = f"the samples of from_{source.kind} live in this process"
    if why:
        raise ValueError(
            f"options(service=...) can't be used here: {why}. Leave it out, or keep the data as "
            "JPEG or PNG files or TFRecords."
        )


def distribute(samples: tf.data.Dataset, address: str) -> tf.data.Dataset:
    """Each sample once, from whichever worker takes it."""
    share_out = tf.data.experimental.service.distribute(
        tf.data.experimental.service.ShardingPolicy.DYNAMIC, address, compression=None
    )
    return samples.batch(_CHUNK).apply(share_out).unbatch()
