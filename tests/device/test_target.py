import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

import gpupipe as gp
from gpupipe.base.schema import Entry, Schema
from gpupipe.device.augmentation import Augmentation
from tests.device.gpu_kernels import gpu_problems
from tests.transforms.running import keys, pictures, run

IMAGES = pictures(6, 24, 28)
GEOMETRY = [gp.FlipLeftRight(), gp.Rotate(30), gp.Elastic(), gp.RandomResizedCrop(20)]


@pytest.mark.parametrize("engine", ["graph", "xla"])
def test_an_identical_pair_stays_identical(engine):
    floats = IMAGES.astype(np.float32) / 255
    mixing = gp.OneOf(gp.MixUp(1.0), gp.CutMix())
    augmenter = gp.Augmenter(gp.Rotate(30), gp.Resize(20), mixing, engine=engine, fill_value=0.5)
    batch = augmenter({"image": floats, "target": floats}, seed=0)
    assert batch["target"].shape == (6, 20, 20, 3)
    np.testing.assert_allclose(batch["target"], batch["image"], atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float16"])
def test_a_target_keeps_its_type_and_scale_and_no_colour_touches_it(dtype):
    target = IMAGES[..., 0].astype(dtype) - np.array(100 * (dtype == "int16"), dtype)
    chain = [gp.Zoom((0.2, 0.5)), gp.MixUp(1.0)]
    expected = run(chain, {"image": target[..., None].astype("float32"), "label": np.eye(6)})
    result = run([*chain, gp.GaussianNoise(), gp.Erase()], {"image": IMAGES, "target": target})
    assert result["target"].dtype == dtype
    np.testing.assert_allclose(result["target"], expected["image"][..., 0], atol=1.01)


def test_class_numbers_are_not_interpolated():
    classes = (IMAGES[..., 0] > 128) * 7
    batch = run([gp.Rotate(30), gp.CutMix()], {"image": IMAGES, "target": classes, "mask": classes})
    np.testing.assert_array_equal(batch["target"], batch["mask"])
    with pytest.raises(ValueError, match="class numbers"):
        run([gp.MixUp()], {"image": IMAGES, "target": classes})


def test_a_larger_target_follows_on_a_gpus_ops():
    large = ndimage.gaussian_filter(pictures(6, 72, 84), (0, 5, 5, 0))
    small = large.reshape(6, 24, 3, 28, 3, 3).mean((2, 4), np.float32) / 255
    from_files = Schema({"target": Entry("target", tf.uint8, (72, 84, 3), becomes_unit=True)})
    stage = Augmentation((gp.Mosaic(), *GEOMETRY, gp.CutMix()), given=from_files)
    given = {"image": tf.constant(small), "target": tf.constant(large), "key": keys(6)}
    function = tf.function(lambda it: stage.run(it, fused=False), autograph=False)
    batch = function(given)
    shrunk = batch["target"].numpy().reshape(6, 20, 3, 20, 3, 3).mean((2, 4))
    gap = np.abs(shrunk - batch["image"])
    assert np.median(gap) < 0.002 and np.quantile(gap, 0.9) < 0.01
    assert gpu_problems(function.get_concrete_function(given)) == []


def test_a_label_named_target_passes_by():
    augmenter = gp.Augmenter(gp.FlipUpDown(p=1), engine="graph")
    for label in (np.arange(6), np.eye(6), list("abcdef"), np.ones((6, 4, 4))):
        assert augmenter({"image": IMAGES, "target": label}, seed=0)["target"] is label
    with pytest.raises(ValueError, match="already has"):
        gp.Augmenter(gp.KeepTarget())({"image": IMAGES, "target": np.arange(6)})


def test_keep_target_copies_the_image_at_its_place():
    before, after = [gp.Brightness(0.5), gp.KeepTarget()], [gp.Rotate(20), gp.GaussianNoise(0.2)]
    clean = run([*before, after[0]], {"image": IMAGES})
    noisy = run([*before, *after], {"image": IMAGES})
    np.testing.assert_array_equal(noisy["target"], clean["image"])
    assert np.abs(noisy["image"] - clean["image"]).mean() > 0.05
    with pytest.raises(ValueError, match="only some samples"):
        run([gp.Group(gp.KeepTarget(), p=0.5)], {"image": IMAGES})
