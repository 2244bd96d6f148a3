import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

import gpupipe as gp
from gpupipe.base.lanes.keras_lanes import keras
from gpupipe.decoding import patches
from tests.pictures import encode, photo, write
from tests.transforms.running import keys

pytestmark = pytest.mark.slow
FRAMES = [(40, 50), (33, 16), (9, 21), (61, 18)]


def numbered(frame):
    """Each pixel says where it is, and none is 0."""
    y, x = np.indices(frame)
    return (256 * (y + 1) + x + 1).astype(np.uint16)


@pytest.fixture(scope="module")
def scans_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("scans")
    for n, frame in enumerate(FRAMES):
        write(root / "images", {f"{n}.png": encode(numbered(frame), "PNG")})
        write(root / "masks", {f"{n}.png": encode(numbered(frame).astype(np.uint8), "PNG")})
        large = numbered(frame).repeat(2, 0).repeat(2, 1)
        write(root / "targets", {f"{n}.png": encode(large, "PNG")})
    return root


@pytest.fixture(scope="module")
def scans(scans_folder):
    root = scans_folder
    source = gp.from_folder(root / "images", masks=root / "masks", targets=root / "targets")
    return source.decode(16, 1, "uint16", gp.Patch(), target_scale=2).options(engine="graph")


def epoch(loader, n=0):
    batches = list(loader.epoch(n))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def corners(samples):
    """Where each patch lies, once it is seen to be a true window with its own targets."""
    found = []
    for row, index in enumerate(samples["index"]):
        patch = np.rint(samples["image"][row, ..., 0] * 65535).astype(np.uint16)
        top, left = divmod(int(patch[patch > 0][0]) - 257, 256)
        window = numbered(FRAMES[index])[top : top + 16, left : left + 16]
        assert window.shape == tuple(np.minimum(FRAMES[index], 16))
        margins = [((16 - n) // 2, (17 - n) // 2) for n in window.shape]
        np.testing.assert_array_equal(patch, np.pad(window, margins))
        np.testing.assert_array_equal(samples["mask"][row], patch % 256)
        np.testing.assert_array_equal(samples["target"][row, 1::2, ::2], samples["image"][row])
        found.append((int(index), top, left))
    return found


def test_patches_of_mixed_sizes_are_the_same_with_a_cache_and_never_frozen(scans):
    plain, cached = (each.batch(3).build() for each in (scans, scans.cache("auto")))
    epochs = [corners(epoch(plain, n)) for n in range(2)]
    assert epochs[0] != epochs[1]
    assert [corners(epoch(cached, n)) for n in range(2)] == epochs
    with pytest.raises(ValueError, match="Patch"):
        scans.cache("device").batch(3).build()


def test_each_echo_and_view_is_another_patch_and_resumes(scans):
    loader = scans.shuffle().echo(5).batch(2).augment(views=2).build()
    found = corners(epoch(loader))
    assert sorted(index for index, *_ in found) == sorted([*range(4)] * 10)
    assert len({each for each in found if each[0] == 0}) >= 9
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    state, wanted = loader.state(), next(batches)
    batches.close()
    loader.restore(state)
    np.testing.assert_array_equal(next(iter(loader))["image"], wanted["image"])


@pytest.mark.parametrize("echo", [1, 2])
def test_turned_jpegs_and_their_boxes(tmp_path, echo):
    picture = photo(40, 56, blur=1)
    picture[18:24, 26:34] = 255, 0, 255
    files = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        files.append(encode(picture, exif=exif, quality=98, subsampling=0))
    samples = {"image": files, "boxes": np.float32([[[26, 18, 34, 24]]] * 8)}
    source = gp.from_dataset(tf.data.Dataset.from_tensor_slices(samples))
    pipeline = source.decode((36, 38), fit=gp.Patch()).echo(echo).batch(8)
    batch = epoch(pipeline.options(engine="graph").build())
    for image, [box], index in zip(batch["image"], batch["boxes"], batch["index"], strict=True):
        (tmp_path / "a.jpg").write_bytes(files[index])
        whole = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")), int)
        windows = np.lib.stride_tricks.sliding_window_view(whole, image.shape)
        assert np.abs(windows - image * 255).max((2, 3, 4, 5)).min() < 1.01
        y, x = np.nonzero((image[..., 0] > 0.95) & (image[..., 1] < 0.05) & (image[..., 2] > 0.95))
        np.testing.assert_allclose(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1e-3)


def test_foreground_against_counting_every_window():
    size, places = (6, 8), patches.draw_places(keys(60))
    search = tf.function(
        lambda planes: patches.corners_with_foreground(planes, places, size, 0.5, 3),
        input_signature=[tf.TensorSpec([None, None, 1], tf.uint16)],
        autograph=False,
    )
    random = np.random.default_rng(0)
    lone, speck = np.full((2, 70, 90), 3)
    lone[64:, 86:], speck[30, :2] = 4, 9  # just one window with enough, and none
    noisy = [
        (random.random(frame) < share) * 9 for frame, share in [((30, 40), 0.33), ((4, 30), 0.5)]
    ]
    for planes in (lone, speck, *noisy, np.full((30, 30), 9), np.zeros((30, 30))):
        padded = np.pad(
            planes > 3, [(0, max(n - m, 0)) for n, m in zip(size, planes.shape, strict=True)]
        )
        counts = np.lib.stride_tricks.sliding_window_view(padded, size).sum((2, 3))
        good = {*map(tuple, np.argwhere(counts >= min(24, counts.max())))}
        found = {*map(tuple, search(planes[..., None].astype(np.uint16)).numpy())}
        assert found <= good and len(found) >= min(len(good), 60) * 0.6


@pytest.mark.parametrize("background", [100, 0.03])
def test_foreground_goes_by_the_mask_or_else_the_pixels(background):
    scan, mask = np.full((1, 64, 64), 100, np.uint16), np.zeros((1, 64, 64), np.uint8)
    scan[0, :8, :9], mask[0, 50:58, 40:48] = 2000, 1
    fields = {"mask": mask} if background < 1 else {}
    source = gp.from_arrays(scan, **fields).decode(
        8, 1, "uint16", gp.Patch(1, background), max_value=4095
    )
    samples = epoch(source.echo(3).batch(1).options(engine="graph").build())
    assert (samples["mask"] == 1).all() if fields else (samples["image"] > 0.4).all()


def test_an_identity_model_gives_back_each_image(scans_folder, tmp_path):
    source = gp.from_folder(scans_folder / "images").decode(16, 1, "uint16", gp.Patch())
    pipeline = source.shuffle().cache(tmp_path).batch(5).augment(gp.Rotate(30), gp.ToRange(0, 2))
    loader = pipeline.options(engine="graph").build()
    image = keras.Input((16, 16, 1))
    model = keras.Model(image, {"same": image * 0.5, "large": keras.layers.UpSampling2D(2)(image)})
    for frame, result in zip(FRAMES, gp.predict_tiles(model, loader, overlap=5), strict=True):
        np.testing.assert_allclose(result["same"][..., 0], numbered(frame) / 65535, atol=1e-6)
        np.testing.assert_allclose(result["large"][::2, 1::2], 2 * result["same"], atol=1e-6)
    with pytest.raises(ValueError, match="overlap must be less"):
        gp.predict_tiles(model, loader)


def test_tiles_are_blended_without_seams():
    steps = np.linspace(0, 255, 40).astype(np.uint8) * np.ones((1, 16, 1), np.uint8)
    loader = (
        gp.from_arrays(steps).decode(16, 1, fit=gp.Patch()).batch(4).options(engine="graph").build()
    )
    layers = [
        keras.Input((16, 16, 1)),
        keras.layers.AveragePooling2D(16),
        keras.layers.UpSampling2D(16),
    ]
    [result] = gp.predict_tiles(keras.Sequential(layers), loader, overlap=8)
    assert np.abs(np.diff(result[0, :, 0])).max() < 0.03 < 0.6 < np.ptp(result)
