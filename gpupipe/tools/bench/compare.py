"""The typical recipe beside the same work in hand-written tf.data, on the user's own data."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gpupipe.device import placement
from gpupipe.loader import Loader, cursor_of
from gpupipe.plan.plan import Plan
from gpupipe.sources.reading import DatasetStream, Reader, ShardStream
from gpupipe.tools.bench.typical import CROP, NORMALIZE, ROTATE
from gpupipe.tuning.measure import steady_rate

ROUNDS = 3
_AUTOTUNE = tf.data.AUTOTUNE
_STREAM_BUFFER, _MOST_HELD = 1000, 1 << 30

Labelled = tuple[tf.Tensor, tf.Tensor]


@dataclass(frozen=True)
class Comparison:
    """Images a second in each round."""

    gpupipe: list[float]
    hand_written: list[float]
    rotated_on: str  # where the hand-written pipeline was fastest

    @property
    def ratio(self) -> float:
        return statistics.median(self.gpupipe) / statistics.median(self.hand_written)

    def as_json(self) -> dict[str, Any]:
        sides = {"gpupipe": self.gpupipe, "hand_written": self.hand_written}
        return {
            **{name: statistics.median(rates) for name, rates in sides.items()},
            "ratio": self.ratio,
            "rounds": sides,
            "hand_written_device": self.rotated_on,
        }


def compare(loader: Loader, seconds: float, on_progress: Callable[[int, int], None]) -> Comparison:
    """Time `loader`, which has the typical recipe, and the hand-written pipeline, in turns.

    With a GPU the hand-written one rotates both on the host and on the GPU, and the faster counts.
    """
    devices = dict.fromkeys([placement.HOST, placement.find_device(None)])
    peers = {device: hand_written(cursor_of(loader).built.plan, device) for device in devices}
    rates: dict[str, list[float]] = {name: [] for name in ("gpupipe", *peers)}
    turns = [*rates] * (1 + ROUNDS)
    for turn, name in enumerate(turns):
        on_progress(turn, len(turns))
        # A new iterator each turn, so that no idle one has a buffer filled ahead.
        if name == "gpupipe":
            rates[name].append(steady_rate(loader, seconds / len(turns)))
            continue
        try:
            rates[name].append(steady_rate(peers[name](), seconds / len(turns)))
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(
                "A hand-written pipeline can't read these images, as tf.io.decode_image refuses "
                "some. Leave --compare out."
            ) from error
    # The first round fills the page cache, and compiles for a small set's last batch.
    rates = {name: measured[1:] for name, measured in rates.items()}
    best = max(peers, key=lambda device: statistics.median(rates[device]))
    return Comparison(rates["gpupipe"], rates[best], best.removeprefix("/device:"))


def hand_written(plan: Plan, device: str) -> Callable[[], Iterable[Labelled]]:
    """Endless batches of (images, labels), as TensorFlow's guide to tf.data advises making them."""
    assert plan.recipe.decode is not None
    size = plan.recipe.decode.size
    shuffled, has_paths = _shuffled(plan)

    def load(data: tf.Tensor, label: tf.Tensor) -> Labelled:
        data = tf.io.read_file(data) if has_paths else data
        if data.dtype == tf.string:
            image = tf.io.decode_image(data, 3, expand_animations=False)
        else:
            image = data[..., None] if data.shape.rank == 2 else data
            image = tf.broadcast_to(image[..., :3], [*tf.unstack(tf.shape(image))[:2], 3])
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.shape(image),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=CROP.ratio,
            area_range=CROP.scale,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.image.resize(tf.slice(image, corner, extent), size)
        image = tf.image.random_flip_left_right(tf.ensure_shape(image, [*size, 3]))
        return (_finish(image[None])[0] if device == placement.HOST else image), label

    with tf.device(placement.HOST):
        dataset = shuffled.map(load, _AUTOTUNE).batch(plan.recipe.batch_size).prefetch(_AUTOTUNE)
    if device == placement.HOST:
        return lambda: dataset

    @tf.function(autograph=False)
    def augmented(images: tf.Tensor, labels: tf.Tensor) -> Labelled:
        with tf.device(device):
            return _finish(images), labels

    ahead = dataset.apply(tf.data.experimental.prefetch_to_device(device))
    return lambda: (augmented(*batch) for batch in ahead)


def _shuffled(plan: Plan) -> tuple[tf.data.Dataset, bool]:
    """Paths or the encoded images of shards, each with a label, and whether they are paths."""
    reader = plan.source.reader(in_sequence=True)
    if isinstance(reader, ShardStream):
        count = len(reader.shard_sizes)
        shards = tf.data.Dataset.range(count).shuffle(count).repeat()
        starts, unpack = np.cumsum([0, *reader.shard_sizes]), reader.unpacking

        def unpacked(number: tf.Tensor) -> tf.data.Dataset:
            records = reader.open(number).enumerate(tf.gather(starts, number))
            return records.map(lambda n, stored: unpack and unpack(stored | {"index": n}))

        samples = shards.interleave(
            unpacked if unpack else reader.open, num_parallel_calls=_AUTOTUNE
        )
        return samples.map(lambda sample: (sample["image"], 0)).shuffle(_STREAM_BUFFER), False
    if isinstance(reader, DatasetStream):
        dataset = reader.filtered()
        return dataset.map(lambda sample: (sample["image"], 0)).shuffle(
            _STREAM_BUFFER
        ).repeat(), False
    assert plan.rows is not None
    rows = tf.constant(plan.rows)
    if reader.path(rows) is None:
        return _from_memory(reader, plan.rows), False
    is_small = plan.labels is not None and plan.labels.mode in ("int", "float")
    labels = plan.labels.encode({"index": rows}) if plan.labels and is_small else rows
    files = tf.data.Dataset.from_tensor_slices((reader.path(rows), labels))
    return files.shuffle(len(rows)).repeat(), True


def _from_memory(reader: Reader, rows: np.ndarray) -> tf.data.Dataset:
    """Arrays, and whatever else has no file for each image, as `from_tensor_slices` holds them."""
    images, size = [], 0
    for _, read in reader.each(rows):
        images.append(read("image"))
        if (size := size + np.asarray(images[-1]).nbytes) > _MOST_HELD:
            break
    slices = tf.data.Dataset.from_tensor_slices((tf.stack(images), rows[: len(images)]))
    return slices.shuffle(len(images)).repeat()


def _finish(images: tf.Tensor) -> tf.Tensor:
    """Rotate with the op behind tfa.image.rotate and Keras 2's RandomRotation, and normalise."""
    _, height, width, _ = images.shape
    low, high = np.radians(ROTATE.degrees).tolist()
    angle = tf.random.uniform(tf.shape(images)[:1], low, high)
    cos, sin, zero = tf.cos(angle), tf.sin(angle), tf.zeros_like(angle)
    x, y = (width - 1) / 2, (height - 1) / 2
    rows = [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, zero, zero]
    turned = tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.stack(rows, 1),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation="BILINEAR",
    )
    mean, std = (np.array(values, np.float32) * 255 for values in (NORMALIZE.mean, NORMALIZE.std))
    return (turned - mean) / std
