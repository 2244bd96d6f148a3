"""Whatever has a value for each pixel moves with its image, and whatever is trained on is mixed."""

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from tests.pictures import encode, joined, write
from tests.transforms.running import pictures

IMAGES = pictures(4, 16, 24)
FLIP = gp.FlipLeftRight(p=1)
PLANES = IMAGES[..., 0]
STRAYS = {
    "a second image": IMAGES,
    "twice the size": PLANES.repeat(2, 1).repeat(2, 2),
    "half the size": PLANES[:, ::2, ::2],
    "a stack of images": np.stack([IMAGES] * 3, 1),
    "a stack of planes": IMAGES.transpose(0, 3, 1, 2),
}


def read(pipeline, *transforms, **options):
    pipeline = pipeline.batch(4).augment(*transforms, **options)
    return joined(pipeline.options(engine="graph").build())


@pytest.mark.parametrize("scale", [1, 3])
def test_a_target_at_any_whole_multiple_is_mirrored(scale):
    target = IMAGES.repeat(scale, 1).repeat(scale, 2)
    for batch in (
        read(gp.from_arrays(IMAGES, target=target), FLIP),
        read(gp.from_arrays(IMAGES, target=target).decode((16, 24)), FLIP),
        gp.Augmenter(FLIP, engine="graph")({"image": IMAGES, "target": target}, seed=0),
    ):
        np.testing.assert_array_equal(batch["target"], target[:, :, ::-1])


@pytest.mark.parametrize("stray", STRAYS.values(), ids=STRAYS)
def test_pixels_by_another_name_are_refused_wherever_the_image_would_move(stray):
    source = gp.from_arrays(IMAGES, [0, 1, 0, 1], depth=stray)
    made = gp.from_arrays(IMAGES).map(lambda s: {**s, "depth": tf.gather(stray, s["index"])})
    for attempt in (
        lambda: read(source, FLIP),
        lambda: read(source, gp.CutMix()),
        lambda: read(source.decode(10)),
        lambda: read(made, FLIP),
        lambda: gp.Augmenter(FLIP)({"image": IMAGES, "depth": stray}),
    ):
        with pytest.raises(ValueError, match=r"'depth'.* can't follow its image"):
            attempt()
    np.testing.assert_array_equal(read(source, gp.Brightness(0.2))["depth"], stray)


def test_an_augmenter_knows_a_target_in_any_form():
    flip = gp.Augmenter(FLIP, engine="graph")
    for target in (tf.Variable(IMAGES), list(IMAGES)):
        batch = flip({"image": IMAGES, "target": target, "table": np.ones((9, 16, 24))}, seed=0)
        np.testing.assert_array_equal(batch["target"], IMAGES[:, :, ::-1])
    step = tf.function(lambda target: flip({"image": IMAGES, "target": target}, seed=0))
    for shape in (None, [None, None, None, 3]):
        with pytest.raises(ValueError, match="target"):
            step.get_concrete_function(tf.TensorSpec(shape))


@pytest.fixture
def paths(tmp_path):
    write(tmp_path, {f"{n}.png": encode(image, "PNG") for n, image in enumerate(IMAGES)})
    return sorted(tmp_path.iterdir())


def test_a_column_of_pixels_follows_a_stretch_to_its_size_and_nothing_else(paths):
    source = gp.from_files(paths, target=IMAGES)
    batch = read(source.decode((16, 24)).cache("device"), FLIP)
    np.testing.assert_array_equal(batch["target"], IMAGES[:, :, ::-1])
    for size, fit in ((10, "stretch"), ((8, 12), gp.Patch()), ((16, 24), gp.RandomResizedCrop())):
        with pytest.raises(ValueError, match="can't follow its image through decode"):
            read(source.decode(size, fit=fit))


def test_a_target_that_a_cached_map_looks_up_for_a_file_is_cut_with_it(paths):
    patches = gp.from_files(paths).decode(8, fit=gp.Patch())
    batch = read(patches.map(lambda s: {**s, "target": tf.gather(IMAGES, s["index"])}, True), FLIP)
    np.testing.assert_allclose(batch["target"], batch["image"] * 255, atol=1e-3)


def test_a_small_matrix_is_no_picture():
    poses = np.float32(np.arange(4 * 16).reshape(4, 4, 4))
    batch = read(gp.from_arrays(IMAGES[:, :, :16], target=poses, pose=poses).decode(8), FLIP)
    np.testing.assert_array_equal([batch["target"], batch["pose"]], [poses, poses])


def test_a_datasets_files_tell_which_of_its_arrays_are_pictures():
    files = [encode(image, "PNG") for image in IMAGES]
    slices = tf.data.Dataset.from_tensor_slices
    batch = read(gp.from_dataset(slices({"image": files, "target": IMAGES})).decode(8, fit="crop"))
    np.testing.assert_allclose(batch["target"], batch["image"] * 255, atol=1e-3)
    with pytest.raises(ValueError, match=r"'label'.*"):
        read(gp.from_dataset(slices((files, PLANES))).decode(8))


def test_what_a_map_makes_of_each_view_is_that_views_own():
    def described(sample):
        corner = sample["image"][0, 0, 0]
        return {**sample, "label": tf.cast(corner, tf.int64), "text": tf.strings.as_string(corner)}

    cropped = gp.from_arrays(IMAGES, age=np.arange(4)).decode(8, fit=gp.RandomResizedCrop())
    batch = read(cropped.map(described), views=2)
    corners = np.rint(batch["image"][:, 0, 0, 0] * 255)
    assert batch["label"].tolist() == corners.tolist() == [int(text) for text in batch["text"]]
    assert batch["age"].tolist() == [0, 1, 2, 3] * 2 and (corners[:4] != corners[4:]).any()


@pytest.mark.parametrize("where", [None, "auto", "memory", "disk"])
def test_a_map_gets_grey_arrays_as_they_are_stored(where, tmp_path):
    grey = gp.from_arrays(PLANES)
    grey = grey.cache(tmp_path if where == "disk" else where) if where else grey
    batch = read(grey.map(lambda s: {**s, "image": tf.stack([s["image"]] * 3, -1)}))
    np.testing.assert_allclose(batch["image"], np.stack([PLANES] * 3, -1) / 255, atol=1e-6)


def test_grey_arrays_get_their_channel_on_the_device_too():
    batch = read(gp.from_arrays(PLANES).cache("device"), FLIP)
    np.testing.assert_allclose(batch["image"], PLANES[:, :, ::-1, None] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("mixing", "x", "y"),
    [
        (gp.MixUp(), "image", ("label", "age")),
        (gp.CutMix(), ("image", "age"), "label"),
        (gp.Mosaic(), "image", "label"),
    ],
)
@pytest.mark.filterwarnings("ignore::gpupipe.PipelineWarning")
def test_nothing_unmixed_is_trained_on_beside_a_mixed_image(mixing, x, y):
    # Mosaic needs something that it can tile, and MixUp refuses a mask.
    masks = {"mask": IMAGES[..., 0]} if isinstance(mixing, gp.Mosaic) else {}
    pipeline = gp.from_arrays(IMAGES, [0, 1, 0, 1], age=np.arange(4.0), **masks)
    pipeline = pipeline.batch(4).augment(mixing)
    loader = pipeline.options(engine="graph").build()
    model = tf.keras.Sequential([tf.keras.layers.Flatten()])
    model.compile(loss="mse")
    for train in (lambda: loader.dataset(x, y), lambda: gp.fit(model, loader, x, y)):
        with pytest.raises(ValueError, match="stays that of the first"):
            train()


@pytest.mark.parametrize(
    ("name", "first", "default"),
    [("fill", "reflect", "constant"), ("views", 2, 1), ("mask_fill", 9, 0), ("fill_value", 1, 0)],
)
def test_a_second_augment_cant_ask_for_the_default_in_vain(name, first, default):
    once = gp.from_arrays(IMAGES).augment(FLIP, **{name: first})
    once.augment(FLIP).augment(FLIP, **{name: first})
    with pytest.raises(ValueError, match=f"share one {name}"):
        once.augment(FLIP, **{name: default})
