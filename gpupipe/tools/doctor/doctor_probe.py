"""The part of `doctor` that uses TensorFlow, run as a process of its own.

It reports each step as soon as it is known. Its arguments name the trials to leave out.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.base.cuda import libraries
from gpupipe.device import placement
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.engines import ENGINES, compile_augmentation
from gpupipe.errors import gist
from gpupipe.tools.doctor.doctor_facts import MARK, Trial
from gpupipe.transforms.base import Batch
from gpupipe.transforms.color import Brightness
from gpupipe.transforms.crops import RandomResizedCrop
from gpupipe.transforms.geometry import FlipLeftRight, Rotate

_STAGE = Augmentation((RandomResizedCrop(48), FlipLeftRight(), Rotate(30), Brightness(0.3)))
# Ops that only carry values in, out or across.
_PLUMBING = ("Const", "Identity", "NoOp")


def run_trial(name: str, device: str) -> Trial:
    """`name` is an engine, or "convolution", which shows whether cuDNN can run a model."""
    short = device.removeprefix("/device:")
    work = _convolve if name == "convolution" else compile_augmentation(_STAGE, name)
    reference = _convolve if name == "convolution" else compile_augmentation(_STAGE, "graph")
    try:
        expected, _ = _run_on(placement.HOST, reference)
        result, ops = _run_on(device, work)
    except tf.errors.OpError as error:
        return Trial(name, short, error=gist(error))
    return Trial(name, short, difference=float(np.abs(result - expected).max()), ops=ops)


def _convolve(batch: Batch) -> Batch:
    image = tf.cast(batch["image"], tf.float32) / 255
    return {"image": tf.nn.conv2d(image, np.full((3, 3, 3, 4), 1 / 27, np.float32), 1, "SAME")}


def _run_on(device: str, work: Callable[[Batch], Batch]) -> tuple[np.ndarray, dict[str, int]]:
    """The result, and the count of ops on each device in the graphs that TensorFlow really ran."""

    @tf.function(autograph=False)
    def placed(batch: Batch) -> tf.Tensor:
        with tf.device(device):
            return work(batch)["image"]

    pixels = np.random.default_rng(0).integers(0, 256, (4, 61, 67, 3), np.uint8)
    with tf.device(device):
        batch = {"image": tf.identity(pixels), "key": tf.identity(np.arange(4, dtype=np.int64))}
    with lanes.graphs_that_ran() as graphs:
        result = placed(batch).numpy()
    ops = Counter(
        node.device.rpartition("/device:")[2]
        for graph in graphs
        for node in graph.node
        if node.op not in _PLUMBING and (not node.op.startswith("_") or "Xla" in node.op)
    )
    return result, dict(ops)


def _report(**event: Any) -> None:
    print(f"\n{MARK}{json.dumps(event)}", flush=True)


def main(done: Collection[str]) -> None:
    _report(build={"tensorflow": tf.__version__, **tf.sysconfig.get_build_info()})
    gpus = tf.config.list_physical_devices("GPU")
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    _report(seen=[(d.get("device_name", "GPU"), d.get("compute_capability")) for d in details])
    _report(loaded=[str(path) for path in libraries.loaded()])
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)  # A training job may be using it.
    device = placement.find_device(None)
    for name in (*ENGINES, *["convolution"] * bool(gpus)):
        if name not in done:
            _report(running={"name": name, "device": device.removeprefix("/device:")})
            _report(trial=dataclasses.asdict(run_trial(name, device)))


if __name__ == "__main__":
    main(sys.argv[1:])
