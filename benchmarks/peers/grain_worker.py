"""Grain with OpenCV, doing the crop, flip and normalisation, in a process with no TensorFlow."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MEAN, STD = np.float32([0.485, 0.456, 0.406]) * 255, np.float32([0.229, 0.224, 0.225]) * 255


def rate(photos, workers):
    """Images a second, with so many worker processes. With none, Grain's threads do the work."""
    return float(subprocess.check_output([sys.executable, __file__, photos, str(workers)]))


def prepare(path, random):
    import cv2

    cv2.setNumThreads(0)
    image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    frame = size = np.array(image.shape[:2])
    for _ in range(10):
        ratio = np.exp(random.uniform(-1, 1) * np.log(4 / 3) * np.array([-0.5, 0.5]))
        tried = (np.sqrt(frame.prod() * random.uniform(0.08, 1)) * ratio).round().astype(int)
        if (tried <= frame).all():
            size = tried
            break
    top, left = random.integers(0, frame - size + 1)
    window = cv2.resize(image[top : top + size[0], left : left + size[1]], (224, 224))
    window = cv2.flip(window, 1) if random.random() < 0.5 else window
    return cv2.multiply(
        cv2.subtract(np.float32(window), (*MEAN.tolist(), 0)), (*(1 / STD).tolist(), 0)
    )


def main(photos, workers):
    import grain
    import jax

    paths = grain.MapDataset.source([str(path) for path in sorted(Path(photos).glob("*/*.jpg"))])
    samples = paths.shuffle(seed=0).repeat().random_map(prepare, seed=0)
    threads = grain.ReadOptions(num_threads=0 if workers else 4, prefetch_buffer_size=128)
    dataset = samples.to_iter_dataset(threads).batch(64)
    if workers:
        dataset = dataset.mp_prefetch(
            grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
        )
    batches = (jax.device_put(batch).block_until_ready() for batch in dataset)
    for _ in range(12):
        next(batches)
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < 6:
        count += len(next(batches))
    print(count / seconds)


if __name__ == "__main__":
    from absl import app

    app.run(lambda given: main(given[1], int(given[2])))
