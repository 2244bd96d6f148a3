"""Which device runs the stage, and keeping tensors there."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.transforms.base import Batch

HOST = lanes.HOST


def find_device(wanted: str | None) -> str:
    """The full name of a local device. By default the first GPU, or else the CPU."""
    names = [_short(device.name) for device in tf.config.list_logical_devices()]
    if wanted is None:
        return "/device:GPU:0" if "/device:GPU:0" in names else HOST
    if not isinstance(wanted, str):
        raise TypeError(f'device must be a name such as "GPU:0", but got {wanted!r}.')
    with contextlib.suppress(ValueError):
        if (name := _short(wanted if ":" in wanted else f"{wanted}:0")) in names:
            return name
    raise ValueError(
        f"device={wanted!r} isn't among this process's devices: {', '.join(dict.fromkeys(names))}. "
        "If a GPU is missing, `gpupipe doctor` says why."
    )


def end_for(device: str) -> str:
    """Where a batch ends. Augmenting on the host, to spare a busy GPU, still ends on that GPU."""
    return find_device(None) if device == HOST else device


def is_cpu(device: str | None) -> bool:
    """Whether ops for `device` run on a CPU. Unlike `find_device`, this starts no GPU."""
    return "CPU" in device.upper() if device else not tf.config.get_visible_devices("GPU")


def _short(name: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    return f"/device:{str(spec.device_type).upper()}:{spec.device_index}"


def scope(device: str | None) -> contextlib.AbstractContextManager[Any]:
    """Pin ops to `device`, except on a replica, which has a device of its own."""
    if device is None or tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return tf.device(device)


def memory_of(device: str) -> tuple[int, int]:
    """The bytes in use on a GPU now, and the most so far. A CPU doesn't count them."""
    if is_cpu(device):
        return 0, 0
    counts = tf.config.experimental.get_memory_info(device.removeprefix("/device:"))
    return counts["current"], counts["peak"]


def copy_to(device: str, batch: Batch) -> Batch:
    """A plain copy, for what is too large to page-lock. Text stays on the host."""
    if device == HOST:
        return batch
    with tf.device(device):
        return {k: v if v.dtype == tf.string else tf.identity(v) for k, v in batch.items()}


def carrier(dtype: tf.DType) -> tf.DType:
    """The type in which to hand `dtype` to a `tf.function`, which takes int32 through the host."""
    return tf.uint32 if dtype == tf.int32 else dtype


def carried(batch: Batch) -> Batch:
    return {name: as_type(value, carrier(value.dtype)) for name, value in batch.items()}


def as_type(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The same bits, to or from their `carrier`."""
    return value if value.dtype == dtype else tf.bitcast(value, dtype)
