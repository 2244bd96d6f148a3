"""The two engines agree, "auto" chooses between them, and compiles stay few."""

import logging

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from gpupipe.device.augmenter import CheckedAugmenter
from tests.device.batches import augment, noise

IMAGES = noise(8, 23, 29)


@pytest.mark.parametrize(
    ("transforms", "fill"),
    [
        ([gp.RandomResizedCrop((19, 17)), gp.Rotate(40), gp.Shear(9, 9, p=0.5)], "reflect"),
        ([gp.Rotate90(), gp.Elastic(p=0.7), gp.Perspective(p=0.7)], "constant"),
        ([gp.Perspective(0.6), gp.Zoom((-0.7, 0))], "edge"),  # some frames show the horizon
    ],
)
def test_the_engines_agree(transforms, fill):
    images = np.concatenate([IMAGES] * 4)
    batch = {
        "image": images,
        "mask": images[..., 0],
        "boxes": np.tile([2.0, 3, 15, 19], (32, 1, 1)),
    }
    xla, graph = (augment(transforms, batch, 0, engine, fill=fill) for engine in ("xla", "graph"))
    np.testing.assert_allclose(xla["image"], graph["image"], atol=1e-3)
    np.testing.assert_allclose(xla["boxes"], graph["boxes"], atol=1e-3)
    assert np.mean(xla["mask"] != graph["mask"]) < 2e-4  # rounding may settle a near tie


class Antialias(gp.ColorTransform):
    """XLA has no kernel for ScaleAndTranslate."""

    def apply(self, image, draws):
        return tf.image.resize(image, image.shape[1:3], antialias=True)


class Broken(gp.ColorTransform):
    def apply(self, image, draws):
        return tf.debugging.check_numerics(Antialias().apply(image, draws) / 0.0, "no good")


def test_auto_takes_xla_where_it_works():
    augmenter = gp.Augmenter(gp.CenterCrop(3))
    assert "to be tried" in augmenter.explain()
    augmenter({"image": IMAGES})
    assert augmenter.explain() == 'engine "xla" (passed its trial run)'


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function])
def test_auto_falls_back_and_says_why(wrap):
    augmenter = gp.Augmenter(gp.FlipUpDown(1), Antialias())
    got = wrap(lambda image: augmenter({"image": image}, 0)["image"])(IMAGES)
    np.testing.assert_allclose(got, IMAGES[:, ::-1] / 255, atol=1e-6)
    said = augmenter.explain()
    assert said.startswith('engine "graph" (XLA failed') and "ScaleAndTranslate" in said
    assert "\n" not in said and len(said) < 400


def test_an_engine_that_was_asked_for_is_not_replaced():
    with pytest.raises(RuntimeError, match=r'"xla" failed: .*ScaleAndTranslate.*engine="auto"'):
        augment([Antialias()], IMAGES, engine="xla")


def test_when_both_fail_the_error_gives_both_causes_and_the_remedy():
    causes = r'"xla" failed: .*ScaleAndTranslate.*"graph" failed: no good.*gpupipe doctor'
    with pytest.raises(RuntimeError, match=causes):
        augment([Broken()], IMAGES, engine="auto")


class CountsTraces(gp.ColorTransform):
    def __init__(self):
        self.sizes = []

    def apply(self, image, draws):
        self.sizes.append(image.shape[0])
        return image


@pytest.mark.parametrize("mixing", [[], [gp.MixUp()]])
def test_stray_batch_sizes_share_two_compiled_shapes(mixing):
    counter = CountsTraces()
    stage = Augmentation((gp.FlipUpDown(), counter), views=2)
    limited = CheckedAugmenter(
        Augmentation((*stage.transforms, *mixing), views=2), "graph", None, 8
    )
    batches = [
        {"image": IMAGES[:n], "label": np.eye(8, dtype="f4")[:n]} for n in (0, 5, 8, 3, 5, 1)
    ]
    results = [limited(batch, seed=0) for batch in batches]
    assert counter.sizes == [8, 8, 5, 5]  # once for each view
    for batch, result in zip(batches, results, strict=True):
        assert result.keys() == batch.keys() and len(result["label"]) == 2 * len(batch["label"])
    unpadded = augment((*stage.transforms, *mixing), batches[3], views=2)
    for name, value in unpadded.items():
        np.testing.assert_allclose(results[3][name], value, atol=1e-6)


def test_many_augmenters_are_not_taken_for_retracing(caplog):
    from tensorflow.python.eager.polymorphic_function import polymorphic_function

    # It warns only twice in a process, so earlier tests could have used its warnings up.
    polymorphic_function._frequent_tracing_detector_manager._detectors.clear()
    with caplog.at_level(logging.WARNING, "tensorflow"):
        for count in range(1, 8):
            augment([gp.CenterCrop(3)], IMAGES[:count])
    assert "retracing" not in caplog.text
