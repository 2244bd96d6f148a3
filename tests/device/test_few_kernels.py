"""The graph engine's form for a GPU, which has fewer ops, gives what its form for a CPU gives."""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.base import lanes
from gpupipe.base.draws import Draws, Pool, fold
from gpupipe.device import engines, polynomials
from gpupipe.device.augmentation import Augmentation
from gpupipe.transforms import crops, fusion, tone
from tests.device.gpu_kernels import gpu_problems
from tests.transforms.running import pictures

KEYS = fold(0, tf.range(12))
BATCH = {"image": tf.constant(pictures(12, 27, 31)), "key": KEYS}
BATCH["boxes"] = tf.constant([[[6.0, 5, 24, 22]]] * 12)


def test_pooled_draws_are_the_same_bits():
    def drawn(draws):
        uniform = [draws.uniform(), draws.uniform(-3, 0.7, [5, 2]), draws.uniform(shape=[99])]
        return [*uniform, draws.integers(7), draws.chance(0.3), draws.chance(0.6, [1])]

    pool = Pool(KEYS)
    drawn(Draws(KEYS, pool=pool))
    pool.fill()
    # Other keys, so that only what comes from the pool can agree.
    pooled, plain = drawn(Draws(KEYS + 1, pool=pool)), drawn(Draws(KEYS))
    same = [np.array_equal(a, b) for a, b in zip(pooled, plain, strict=True)]
    assert same == [True, True, False, False, True, True]


def test_polynomials_agree_with_the_ops_that_they_replace():
    @tf.function(autograph=False, input_signature=[tf.TensorSpec([None, 2], tf.float64)])
    def both(table):
        a, b = tf.unstack(table, axis=1)
        sign = tf.where(a > 0, np.float64(-1), np.float64(3))
        long = a
        for _ in range(100):  # too deep and too long to multiply out
            long = long * b * 0.4 - a + 0.1
        entries = [2.0, -a, (a - b) * (a + b), sign * sign * b, a / (2 * b), 1 / (a + b), long]
        entries += [tf.reduce_max(a) * b, tf.where(a > 0, tf.math.log(a), b)]
        zeros = tf.zeros_like(a)
        return polynomials.stacked(entries, zeros), tf.stack([zeros + e for e in entries])

    np.testing.assert_allclose(*both(np.random.default_rng(0).uniform(-2, 2, (9, 2))), rtol=1e-10)


@dataclass(frozen=True)
class Lean(gp.GeometricTransform):
    def matrix(self, draws, height, width):
        return [[1, draws.uniform(0, 0.3), tf.constant(2.0)], [0, 1, 0]]


CHAINS = {
    "standard": [
        *(gp.RandomResizedCrop(20), gp.FlipLeftRight(), gp.Rotate(15)),
        *(gp.Brightness(0.2), gp.Normalize()),
    ],
    "exact": [gp.FlipUpDown(), gp.Rotate90(), gp.RandomCrop(24, 2, p=0.5), gp.FlipLeftRight()],
    "detection": [gp.Mosaic(), gp.RandomIoUCrop(20), gp.FlipLeftRight(), gp.Hue(0.1)],
    "one crop by boxes": [gp.RandomIoUCrop(20), gp.FlipLeftRight()],
    "fixed": [gp.Resize((20, 40)), gp.CenterCrop(9)],
    "long": [
        *(gp.RandomResizedCrop(p=0.5), gp.Zoom(0.2), gp.Shear(5, 5), gp.Translate(0.1), Lean()),
        *(gp.Perspective(p=0.5), gp.OneOf(gp.Rotate(9), gp.Gamma(0.3)), gp.Erase()),
    ],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gives_the_same_pixels(name):
    stage = Augmentation.checked(CHAINS[name])
    specs = {k: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for k, v in BATCH.items()}
    for_gpu = engines.compile_augmentation(stage, "graph", cpu=False).get_concrete_function(specs)
    expected = stage.run(BATCH, fused=False, cpu=True)["image"]
    np.testing.assert_allclose(for_gpu(BATCH)["image"], expected, atol=2e-5 * (name != "exact"))
    assert gpu_problems(for_gpu) == []


def test_int32_targets_keep_their_type_and_sign():
    stage = Augmentation.checked([gp.Rotate(40)], mask_fill=-1, views=2)
    batch = BATCH | {"mask": tf.cast(BATCH["image"][..., 0], tf.int32) - 99}
    widened = engines._with_int32_widened(stage, lambda it: stage.run(it, False), batch)["mask"]
    assert widened.dtype == tf.int32
    np.testing.assert_array_equal(widened, stage.run(batch, False, cpu=True)["mask"])


@pytest.mark.parametrize("frame", [(1, 1), (3, 200), (375, 500), (9001, 7000)])
def test_a_crop_on_the_device_takes_the_window_that_the_decoder_would(frame):
    crop, keys = gp.RandomResizedCrop(1, p=0.9), fold(1, tf.range(2000))
    (wide, _, right), (_, tall, down) = crop.matrix(Draws(keys), *frame)
    ours = np.stack([-down / tall, -right / wide, 1 / tall, 1 / wide], 1).round()
    tries, size = crops.draw_tries(crop, Draws(keys)), tf.constant(frame, tf.float32)
    np.testing.assert_array_equal(ours, np.hstack(crops.window(crop, tries, size)))
    # One at a time, as plainly as it can be said.
    shapes, fits, place = (each.numpy() for each in crops.tries_in_pixels(tries, size))
    for row in range(len(keys)):
        extent = shapes[row][fits[row].argmax()] if fits[row].any() else ours[row, 2:]
        slack = np.float32(frame - extent)
        corner = np.floor(place[row, 0] * (slack + 1)) if fits[row].any() else slack // 2
        assert [*np.minimum(corner, slack), *extent] == [*ours[row]]


def test_equalize_without_a_scatter(monkeypatch):
    monkeypatch.setattr(lanes, "wants_determinism", lambda: True)
    image = tf.cast(BATCH["image"], tf.float32) / 255
    with fusion.tracing_for(gpu=True):
        compiled = tf.function(tone.equalize, jit_compile=True).get_concrete_function(image)
    assert "UnsortedSegmentSum" not in {op.type for op in compiled.graph.get_operations()}
    np.testing.assert_allclose(compiled(image), tone.equalize(image), atol=1e-6)
