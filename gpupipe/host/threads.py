"""How many threads the host half gets, and how much work waits for them."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from gpupipe.base import machine
from gpupipe.plan.settings import AUTOTUNE, Speed

_QUEUED_FOR_A_THREAD = 8
_MOST_QUEUED_BYTES = 128 << 20


def lean_options() -> tf.data.Options:
    """For the host half wherever it runs, here or on a service's workers."""
    options = tf.data.Options()
    # The stages are fused by hand, and the rewrites would take seconds for each iterator.
    options.experimental_optimization.apply_default_optimizations = False
    # Samples are already decoded side by side, so splitting one op only adds hand-offs.
    options.threading.max_intra_op_parallelism = 1
    return options


def options(decoded: int, speed: Speed) -> tf.data.Options:
    """For the host half in this process."""
    chosen = lean_options()
    chosen.deterministic = True
    chosen.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    if speed.ram_budget is not None:
        chosen.autotune.ram_budget = speed.ram_budget
    if (size := private_pool(decoded, speed)) is not None:
        chosen.threading.private_threadpool_size = size
    return chosen


def decoding_calls(decoded: int, speed: Speed) -> int:
    """The decoder's `num_parallel_calls`, where each call holds `decoded` bytes.

    Samples come out in order, and AUTOTUNE starts at most one for each core. The others would then
    idle behind a large file, so it gives way to a longer queue on a thread for each core.
    """
    if not _is_queued(decoded, speed):
        return speed.num_parallel_calls
    room = min(_MOST_QUEUED_BYTES, (speed.ram_budget or math.inf) / 8)
    cores = machine.cores()
    return int(np.clip(room // decoded, cores, _QUEUED_FOR_A_THREAD * cores))


def private_pool(decoded: int, speed: Speed) -> int | None:
    """The size of the host half's own pool, where TensorFlow's shared one won't do.

    That has a thread for each core. A slow read would hold one, and the training step's ops would
    wait in line behind the decoder's queue.
    """
    waiting, cores = max(speed.read_threads or 0, 0), machine.cores()
    if waiting or speed.num_parallel_calls > cores or _is_queued(decoded, speed):
        return waiting + max(speed.num_parallel_calls, cores)
    return None


def _is_queued(decoded: int, speed: Speed) -> bool:
    """Whether to use the longer queue. With reading threads, AUTOTUNE starts enough by itself."""
    return decoded > 0 and speed.num_parallel_calls == AUTOTUNE and (speed.read_threads or 0) <= 0
