"""Paint numbered shapes, and find each box, instance and keypoint where its pixels went."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.device.annotations import AnnotationRules
from gpupipe.device.augmentation import Augmentation
from tests.device.batches import noise
from tests.device.gpu_kernels import gpu_problems
from tests.transforms.running import keys, run

H, W, COUNT, ROOM = 96, 120, 6, 3


def painted(seed=0, count=COUNT):
    """Two rectangles and a row of padding. Each has a class of its own, and a channel for it."""
    random = np.random.default_rng(seed)
    batch = {
        "image": np.zeros((count, H, W, 2 * count), np.float32),
        "mask": np.zeros((count, H, W), np.uint16),
        "boxes": np.zeros((count, ROOM, 4), np.float32),
        "box_labels": np.full((count, ROOM), -1),
        "keypoints": np.zeros((count, ROOM, 1, 3), np.float32),
    }
    for sample, row in np.ndindex(count, 2):
        x0, y0 = random.integers([2 + 60 * row, 2], [20 + 60 * row, 50])
        x1, y1 = np.array([x0, y0]) + random.integers(20, 38, 2)
        batch["image"][sample, y0:y1, x0:x1, 2 * sample + row] = 1
        batch["mask"][sample, y0:y1, x0:x1] = row + 1
        batch["boxes"][sample, row] = x0, y0, x1, y1
        batch["box_labels"][sample, row] = 2 * sample + row
        batch["keypoints"][sample, row] = (x0 + x1) / 2, (y0 + y1) / 2, 1
    return batch


def stage_of(transforms, **settings):
    return dataclasses.replace(
        Augmentation.checked(transforms, **settings), rules=AnnotationRules(instances=True)
    )


def augment(transforms, batch, seed=0, fused=False):
    tensors = {name: tf.constant(value) for name, value in batch.items()}
    tensors["key"] = keys(len(batch["image"]), seed)
    stage = stage_of(transforms)
    call = tf.function(stage.run, jit_compile=True, autograph=False) if fused else stage.run
    return {name: value.numpy() for name, value in call(tensors, fused, fused).items()}


def assert_objects_cover_their_shapes(result):
    """Gives the number of objects in each sample."""
    names = ("image", "mask", "boxes", "box_labels", "keypoints")
    for image, mask, boxes, labels, points in zip(*(result[name] for name in names), strict=True):
        assert set(np.unique(mask)) <= {0, *(1 + np.flatnonzero(labels >= 0))}
        for row in np.flatnonzero(labels >= 0):
            shape, own = image[..., labels[row]], mask == row + 1
            assert (shape[own] > 0.24).all() and (shape[~own] < 0.76).all()
            if not own.any():  # a turned box may reach into the frame without its shape
                continue
            ys, xs = np.nonzero(own)
            margins = (np.array([xs.min(), ys.min(), xs.max(), ys.max()]) + 0.5 - boxes[row]) * [
                1,
                1,
                -1,
                -1,
            ]
            assert margins.min() > -0.15
            if own.sum() == own[1:-1, 1:-1].sum():
                assert margins.max() < 2.5
                np.testing.assert_allclose(
                    points[row, 0], [xs.mean() + 0.5, ys.mean() + 0.5, 1], atol=1
                )
        unboxed = np.delete(image, labels[labels >= 0], axis=-1)
        assert (unboxed.sum(axis=(0, 1)) < 0.15 * 38 * 38 * 4).all()
    return (result["box_labels"] >= 0).sum(axis=1)


@pytest.mark.parametrize(
    "chain",
    [
        [gp.Mosaic(), gp.Rotate(20), gp.Zoom(0.3), gp.Translate(0.2), gp.FlipLeftRight()],
        [gp.FlipUpDown(), gp.Mosaic(p=0.7), gp.Resize((80, 100))],
        [gp.OneOf(gp.Mosaic(), gp.Rotate(10))],
        [gp.RandomIoUCrop((70, 90)), gp.FlipLeftRight()],
        [gp.Mosaic(), gp.Rotate(10), gp.RandomIoUCrop((H, W))],
    ],
    ids=lambda chain: "-".join(type(each).__name__ for each in chain),
)
def test_objects_cover_their_shapes(chain):
    for seed in range(2):
        assert assert_objects_cover_their_shapes(augment(chain, painted(seed), seed)).min() >= 1


def test_a_mosaic_loses_no_box():
    result = augment([gp.Mosaic()], painted())
    assert result["image"].shape[1:3] == (H, W) and result["boxes"].shape[1] == 4 * ROOM
    assert assert_objects_cover_their_shapes(result).tolist() == [8] * COUNT
    samples = result["box_labels"][:, ::ROOM] // 2
    assert samples[:, 0].tolist() == [*range(COUNT)] and all(len(set(row)) == 4 for row in samples)


def test_tiles_are_their_samples_stretched_and_no_more():
    images = noise(4, 10, 12, 1, "float32")
    whole = np.tile(np.float32([0, 0, 12, 10]), (4, 1, 1))
    batch = {"image": images, "boxes": whole, "box_labels": np.arange(4)[:, None]}
    result = run([gp.Mosaic(), gp.Resize((40, 48))], batch)
    for boxes, labels, image in zip(
        result["boxes"], result["box_labels"], result["image"], strict=True
    ):
        expected = np.zeros((40, 48))
        for (x0, y0, x1, y1), label in zip(boxes.round().astype(int), labels, strict=True):
            tile = Image.fromarray(images[label, ..., 0]).resize((x1 - x0, y1 - y0), Image.BILINEAR)
            expected[y0:y1, x0:x1] = tile
        # Enlarging repeats the mosaic's outer half pixel, as it does any image's.
        np.testing.assert_allclose(image[2:-2, 2:-2, 0], expected[2:-2, 2:-2], atol=1e-4)


@pytest.mark.parametrize(
    ("fill", "mode"), [("reflect", "symmetric"), ("edge", "edge"), ("constant",) * 2]
)
def test_the_fill_surrounds_the_whole_mosaic(fill, mode):
    batch = {"image": noise(4, 20, 20), "mask": noise(4, 20, 20)[..., 0]}
    plain = run([gp.Mosaic()], batch)["mask"]
    padded = run([gp.Mosaic(), gp.RandomCrop(28, padding=4)], batch, fill=fill)["mask"]
    np.testing.assert_array_equal(padded, np.pad(plain, [(0, 0), (4, 4), (4, 4)], mode))


def test_a_mosaic_shows_only_the_windows_of_a_cached_crop_and_moves_the_target():
    whole = painted()
    given = whole | {"target": whole["image"], "key": keys(COUNT)}
    given["crop_window"] = np.tile(np.float32([0, 0.5, 1, 0.5]), (COUNT, 1))  # the right half
    stage = dataclasses.replace(stage_of([gp.Mosaic(), gp.FlipUpDown()]), window_size=(H, W // 2))
    result = stage.run({name: tf.constant(value) for name, value in given.items()}, False)
    result = {name: value.numpy() for name, value in result.items()}
    assert assert_objects_cover_their_shapes(result).tolist() == [4] * COUNT
    assert not result["image"][..., ::2].any()
    np.testing.assert_allclose(result["target"], result["image"], atol=1e-6)


def test_padding_is_neither_changed_nor_used():
    batch = painted() | {"weight": np.float32([1, 1, 0, 1, 0, 0])}
    result = augment([gp.Mosaic()], batch)
    assert set(result["box_labels"][[0, 1, 3]].ravel() // 2) == {-1, 0, 1, 3}
    np.testing.assert_allclose(result["image"][2], batch["image"][2], atol=1e-4)
    assert result["box_labels"][2].tolist() == [4, 5, *[-1] * 10]


def test_a_crop_keeps_a_box_however_strict_the_rule():
    boxes = np.tile(np.float32([[[4, 50, 30, 90], [0, 0, 0, 0]]]), (300, 1, 1))
    boxes[0] = 0
    corners = np.tile(np.float32([[0, 0, 1], [W, H, 1]]), (300, 1, 1))
    batch = {"image": np.zeros((300, H, W, 1), np.uint8), "boxes": boxes, "keypoints": corners}
    result = run([gp.RandomIoUCrop(8)], batch, min_box_visibility=0.9)
    assert result["boxes"][1:, 0].any(axis=1).all()
    shares = 8 / (result["keypoints"][:, 1, :2] - result["keypoints"][:, 0, :2])
    is_whole = np.isclose(shares, 1).all(axis=1)
    assert is_whole[0] and 0.1 < is_whole.mean() < 0.7 and shares.min() > 0.28
    ratios = shares[:, 0] * W / (shares[:, 1] * H)
    assert ratios.min() > 0.499 and ratios.max() < 2.001
    with pytest.raises(ValueError, match="the batch has none"):
        run([gp.RandomIoUCrop(8)], {"image": batch["image"]})


def test_mixup_keeps_the_objects_of_both():
    batch = {name: value for name, value in painted().items() if name != "mask"}
    result = augment([gp.MixUp(32, p=0.6)], batch)
    assert result["boxes"].shape[1] == result["keypoints"].shape[1] == 2 * ROOM
    for image, boxes, labels in zip(
        result["image"], result["boxes"], result["box_labels"], strict=True
    ):
        assert sorted(labels[labels >= 0]) == np.flatnonzero(image.any(axis=(0, 1))).tolist()
        np.testing.assert_array_equal(
            boxes[labels >= 0], batch["boxes"][:, :2].reshape(-1, 4)[labels[labels >= 0]]
        )
    assert set((result["box_labels"] >= 0).sum(axis=1)) == {2, 4}


def test_a_label_does_not_pass_a_mosaic_in_silence():
    with pytest.raises(ValueError, match="top left"):
        gp.Augmenter(gp.Mosaic(), engine="graph")({"image": noise(), "label": [0, 1, 2]}, seed=0)


CHAIN = [gp.Mosaic(p=0.8), gp.Rotate(20), gp.RandomIoUCrop(64)]


def test_engines_agree_on_objects():
    plain, fused = (augment(CHAIN, painted(), fused=fused) for fused in (False, True))
    assert_objects_cover_their_shapes(fused)
    for name in ("boxes", "box_labels", "keypoints"):
        np.testing.assert_allclose(fused[name], plain[name], atol=1e-2)
    assert (np.abs(fused["image"] - plain["image"]) > 2e-3).mean() < 1e-4


def test_every_op_on_objects_runs_on_a_gpu():
    specs = {name: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for name, v in painted().items()}
    specs["key"] = tf.TensorSpec([None], tf.int64)
    traced = tf.function(lambda batch: stage_of(CHAIN).run(batch, False), autograph=False)
    assert gpu_problems(traced.get_concrete_function(specs)) == []
