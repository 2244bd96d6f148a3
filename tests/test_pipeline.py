import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.pictures import encode, joined, numbered, photo, write

IMAGES, LABELS = numbered(20, size=8)
ARRAYS = gp.from_arrays(IMAGES, LABELS)


def same(sample):
    return sample


def stream():
    return gp.from_dataset(tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)))


@pytest.mark.parametrize(
    ("recipe", "error", "message"),
    [
        (lambda: ARRAYS.build(), ValueError, r"no batch size.*\.batch\("),
        (lambda: list(ARRAYS.batch(2)), TypeError, r"build\(\)"),
        (lambda: ARRAYS.prefetch(2), AttributeError, r"options\(prefetch=n\)"),
        (lambda: ARRAYS.explain(), AttributeError, r"build\(\) returns"),
        (lambda: ARRAYS.labels("onehot"), ValueError, "one_hot"),
        (lambda: ARRAYS.batch(0), ValueError, "at least 1"),
        (lambda: ARRAYS.batch(64, "drop").build(), ValueError, "leaves no batch"),
        (lambda: ARRAYS.batch(2).augment(gp.RandomCrop(9)).build(), ValueError, "9 × 9.*8 × 8"),
        (
            lambda: gp.from_arrays(IMAGES[..., 0]).batch(2).augment(gp.Normalize()).build(),
            ValueError,
            "3 values, but the images have 1 channel",
        ),
        (lambda: ARRAYS.batch(2).map(same), ValueError, r"Move map\(\) up"),
        (lambda: ARRAYS.map(same).cache(), ValueError, r"Move cache\(\) up"),
        (lambda: ARRAYS.batch(2).shuffle(), ValueError, r"Move shuffle\(\) up"),
        (lambda: ARRAYS.decode(4).decode(8), ValueError, "only once"),
        (lambda: ARRAYS.decode(4, fit="fill"), ValueError, '"stretch", "crop", "pad"'),
        (lambda: ARRAYS.decode(4, fit=gp.RandomResizedCrop(8)), ValueError, "crop's"),
        (lambda: ARRAYS.decode(4, dtype="float32"), ValueError, "uint16"),
        (lambda: ARRAYS.augment(gp.FlipLeftRight), TypeError, r"gp.FlipLeftRight\("),
        (lambda: ARRAYS.augment(fill="edge").augment(fill="reflect"), ValueError, "share one"),
        (lambda: ARRAYS.shard(2, 2), ValueError, "from 0 to 1"),
        (lambda: ARRAYS.cache("gpu"), ValueError, '"device"'),
        (lambda: ARRAYS.batch(2).options(device="GPU:9").build(), ValueError, "CPU:0"),
        (lambda: ARRAYS.map(lambda s: s["image"]).batch(2).build(), TypeError, "sample's dict"),
        (lambda: ARRAYS.shuffle(20).balance().batch(2).build(), ValueError, "no size"),
        (lambda: ARRAYS.cache("device").map(same).batch(2).build(), ValueError, "gp.Lambda"),
        (lambda: gp.from_arrays(IMAGES).labels("int").batch(2).build(), ValueError, "has none"),
        (lambda: stream().split(0.5), ValueError, "up front"),
        (lambda: stream().balance(), ValueError, "up front"),
    ],
)
def test_a_recipe_that_cannot_work_says_why(recipe, error, message):
    with pytest.raises(error, match=message):
        recipe()


def test_files_need_decode(tmp_path):
    with pytest.raises(ValueError, match=r"Add \.decode"):
        gp.from_folder(write(tmp_path, {"a.jpg": encode(photo(8, 8))})).batch(1).build()


def test_methods_leave_their_pipeline_alone_and_augment_appends():
    base = ARRAYS.batch(20).augment(gp.ToRange(0, 255))
    longer = base.augment(gp.Cast("uint8"))
    np.testing.assert_array_equal(joined(longer.build())["image"], IMAGES)
    assert joined(base.build())["image"].dtype == np.float32


def test_map_sees_each_sample_and_may_branch_on_it():
    def mark(sample):
        if sample["label"] > 1:
            sample["image"] = 255 - sample["image"]
        return {"image": sample["image"], "older": sample["age"] + 1}

    pipeline = gp.from_arrays(IMAGES, LABELS, age=np.arange(20)).map(mark).map(same)
    batch = joined(pipeline.batch(8).build().host_dataset())
    expected = np.where(LABELS > 1, 255 - np.arange(20), np.arange(20))
    np.testing.assert_array_equal(batch["image"][:, 0, 0, 0], expected)
    np.testing.assert_array_equal(batch["older"], batch["index"] + 1)


def test_filter_split_and_labels_work_together():
    source = gp.from_arrays(IMAGES, LABELS, site=["a", "b"] * 10).filter(lambda s: s["site"] == "a")
    sides = [joined(side.labels("one_hot").batch(8).build()) for side in source.split(0.6)]
    assert sorted(np.concatenate([side["index"] for side in sides])) == [*range(0, 20, 2)]
    assert [len(side["index"]) for side in sides] == [6, 4]
    np.testing.assert_array_equal(sides[0]["label"], np.eye(4)[LABELS[sides[0]["index"]]])
    assert set(sides[0]["site"]) == {b"a"}


def test_a_dataset_of_varying_sizes_is_filtered_and_decoded():
    varying = tf.data.Dataset.range(1, 9).map(
        lambda n: (tf.fill([n, 5, 1], tf.cast(n, tf.uint8)), n)
    )
    pipeline = gp.from_dataset(varying).filter(lambda s: s["label"] % 2 == 0)
    with pytest.raises(ValueError, match=r"Add \.decode"):
        pipeline.batch(3).build()
    loader = pipeline.decode(4).batch(3).build()
    batch = joined(loader.host_dataset())
    assert batch["image"][:, 1, 1, 2].tolist() == [2, 4, 6, 8] == (batch["index"] + 1).tolist()
    with pytest.raises(TypeError, match="doesn't know its size"):
        len(loader)
