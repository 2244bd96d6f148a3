"""The two ways to run a stage, and the trial that chooses between them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.tracing import traced
from gpupipe.device import placement
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.recycling import Recycling
from gpupipe.errors import gist
from gpupipe.transforms.base import Batch

ENGINES = ("xla", "graph")


@dataclass(frozen=True)
class Engine:
    name: str
    why: str
    call: Callable[[Batch], Batch]


def compile_augmentation(
    augmentation: Augmentation, engine: str, cpu: bool = False
) -> Callable[[Batch], Batch]:
    fused = engine == "xla"
    return traced(_augment, augmentation, fused, cpu, jit_compile=fused)


def _augment(augmentation: Augmentation, fused: bool, cpu: bool, batch: Batch) -> Batch:
    return augmentation.run(batch, fused, cpu)


def choose_engine(
    augmentation: Augmentation, wanted: str, specs: dict[str, tf.TensorSpec], device: str | None
) -> Engine:
    """The first engine that runs a batch of zeros. That also compiles it for these shapes."""
    failures: dict[str, str] = {}
    cpu = placement.is_cpu(device)
    for name in ENGINES if wanted == "auto" else (wanted,):
        run = compile_augmentation(augmentation, name, cpu)
        if name == "xla":
            call = Recycling(run) if cpu else run
        else:
            call = run if cpu else functools.partial(_with_int32_widened, augmentation, run)
        try:
            lanes.eagerly(functools.partial(_trial, call, specs, device))
        except tf.errors.OpError as error:
            failures[name] = gist(error)
            continue
        if failures:
            return Engine(name, f"XLA failed its trial run: {failures['xla']}", call)
        return Engine(name, "passed its trial run", call)
    tried = " ".join(f'Engine "{name}" failed: {why}.' for name, why in failures.items())
    other = "" if wanted == "auto" else 'engine="auto" tries the other one too. '
    raise RuntimeError(
        f"The augmentations can't run on {placement.find_device(device)}. {tried} {other}"
        "`gpupipe doctor` checks the driver and the CUDA libraries, and "
        'device="CPU:0" augments on the host.'
    )


def _with_int32_widened(
    augmentation: Augmentation, run: Callable[[Batch], Batch], batch: Batch
) -> Batch:
    """On a GPU, a function's int32 arguments and results would go through the host's memory."""
    narrow = [name for name, value in batch.items() if value.dtype == tf.int32]
    if "mask" in narrow and not tf.int32.min <= augmentation.fill.mask_value <= tf.int32.max:
        return run(batch)  # which says what is wrong
    # The bitcasts are free. They stop the optimiser from moving reshapes to the int32 side.
    result = run(batch | {k: tf.bitcast(tf.cast(batch[k], tf.uint64), tf.int64) for k in narrow})
    widened = [name for name in narrow if name in result and result[name].dtype == tf.int64]
    return result | {k: tf.cast(tf.bitcast(result[k], tf.uint64), tf.int32) for k in widened}


def _trial(
    run: Callable[[Batch], Batch], specs: dict[str, tf.TensorSpec], device: str | None
) -> None:
    with placement.scope(device):
        zeros = {
            name: tf.zeros([1 if n is None else n for n in spec.shape], spec.dtype)
            for name, spec in specs.items()
        }
        run(zeros)["image"].numpy()  # a device reports its errors only when it is read
