"""Check and time an exported stage on JAX's default device. Needs only JAX.

Usage: python run_exported.py FOLDER. Prints one JSON object.
"""

import importlib.util
import json
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.extend
import numpy as np

TOLERANCE = 2e-3


def seconds_per_call(call, wait):
    """Calls are queued in bursts, as in training, and the clock stops when the device has."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(10):
            result = call()
        wait(result)
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times[1:])


def torchvision_seconds(images, on_gpu):
    """Its transforms draw once for each call, so per-sample draws take a call for each image."""
    import torch
    from torchvision.transforms import v2

    batch = torch.from_numpy(images).permute(0, 3, 1, 2).to("cuda" if on_gpu else "cpu")
    chain = v2.Compose(
        [
            v2.RandomResizedCrop(224, antialias=False),
            v2.RandomHorizontalFlip(),
            v2.RandomRotation(15, v2.InterpolationMode.BILINEAR),
            v2.ColorJitter(brightness=0.2),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    ways = {
        "torchvision_one_draw": lambda: chain(batch),
        "torchvision_per_sample": lambda: torch.stack([chain(image) for image in batch]),
    }
    return {
        name: seconds_per_call(call, lambda _: on_gpu and torch.cuda.synchronize())
        for name, call in ways.items()
    }


def main(folder):
    jax.config.update("jax_enable_x64", True)  # keys are int64
    device, arrays = jax.devices()[0], dict(np.load(folder / "arrays.npz"))
    program = device.client.compile_and_load(
        (folder / "stage.mlir").read_text(), [device], jax.extend.backend.get_compile_options(1, 1)
    )
    inputs = [jax.device_put(arrays[name], device) for name in ("image", "key")]
    error = float(np.abs(np.asarray(program.execute(inputs)[0]) - arrays["expected"]).max())
    if not error <= TOLERANCE:
        sys.exit(f"The result is wrong by {error:g}, so it wasn't timed.")

    moved = arrays["image"].nbytes + arrays["expected"].nbytes
    block, copy = jax.numpy.ones(moved // 8, "float32"), jax.jit(jax.numpy.copy)  # read, then write
    seconds = {
        "stage": seconds_per_call(lambda: program.execute(inputs), jax.block_until_ready),
        "copy": seconds_per_call(lambda: copy(block), jax.block_until_ready),
    }
    if importlib.util.find_spec("torchvision"):
        seconds |= torchvision_seconds(arrays["image"], device.platform == "gpu")
    summary = {
        "device": device.device_kind,
        "max_error": error,
        "bytes_moved": moved,
        "share_of_copy_bandwidth": seconds["copy"] / seconds["stage"],
        "images_per_second": {name: len(arrays["key"]) / s for name, s in seconds.items()},
    }
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
