"""A cached map sees the whole image, and a cache changes no more than it says."""

import os

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import gpupipe as gp
from gpupipe.host.stages.base import CHUNK
from gpupipe.loader import cursor_of
from tests.pictures import encode, exif, joined, photo, stored_as, write
from tests.sources.shard_helpers import write_records

pytestmark = pytest.mark.slow
Y, X = np.mgrid[:32, :64]
RAMPS = np.stack([4 * X, 4 * Y, 0 * X], -1).astype(np.uint8)[None].repeat(4, 0)
WHOLE_FRAME = gp.RandomResizedCrop(scale=(1, 1), ratio=(1, 1))


def built(pipeline, **options):
    return pipeline.batch(4).options(engine="graph", **options).build()


def read(pipeline):
    return joined(built(pipeline))


@pytest.mark.parametrize("where", [None, "auto"])
def test_windows_stay_square_when_a_cached_map_turns_the_image(where):
    cropped = gp.from_arrays(RAMPS).decode(16, fit=gp.RandomResizedCrop(None, (0.2, 0.3), (1, 1)))
    turned = cropped.map(lambda s: {**s, "image": tf.image.rot90(s["image"])}, cached=True)
    spans = np.ptp(read(turned.cache(where) if where else turned)["image"], axis=(1, 2))
    np.testing.assert_allclose(spans[:, 0] / spans[:, 1], 1, atol=0.1)


def test_a_cached_map_changes_no_window_of_a_turned_file(tmp_path):
    files = {f"{n}.png": encode(stored_as(RAMPS[0], n), "PNG", exif=exif(n)) for n in (1, 2, 3, 6)}
    cropped = gp.from_folder(write(tmp_path, files)).decode(16, fit=gp.RandomResizedCrop())
    mapped = read(cropped.map(dict, cached=True))["image"]
    np.testing.assert_allclose(mapped, read(cropped)["image"], atol=1.01 / 255)


def test_a_whole_scan_step_makes_pairs_for_patches_from_files_of_any_size(tmp_path):
    def halved(sample):
        pixels = tf.cast(sample["image"], tf.float32) / 255
        return {"image": tf.nn.avg_pool2d(pixels[None], 2, 2, "VALID")[0], "target": pixels}

    write(tmp_path, {f"{n}.png": encode(photo(40 + 2 * n, 50, n, 1), "PNG") for n in range(4)})
    patches = gp.from_folder(tmp_path).decode(8, fit=gp.Patch(0.5), target_scale=2)
    loader = built(patches.map(halved, cached=True).cache("memory"))
    batch = joined(loader)
    assert loader.preview(1, 1).width > 3 * 160  # the original, a patch and its target
    means = batch["target"].reshape(4, 8, 2, 8, 2, 3).mean((2, 4))
    np.testing.assert_allclose(batch["image"], means, atol=1e-5)


def test_a_cached_map_that_leaves_its_mask_behind_is_named():
    patches = gp.from_arrays(RAMPS, mask=RAMPS[..., 0]).decode(8, fit=gp.Patch())
    cut = patches.map(lambda s: {**s, "image": s["image"][4:]}, cached=True)
    with pytest.raises(gp.DataError, match="its mask is 64 x 32, but the image is 64 x 28"):
        read(cut)


@pytest.mark.parametrize("echo", [1, 2])
def test_a_patchs_target_is_never_merely_enlarged(echo, tmp_path):
    paths = sorted(write(tmp_path, {"a.png": encode(RAMPS[0], "PNG")}).iterdir())
    for pairs in (gp.from_files(paths, targets=paths), gp.from_arrays(RAMPS, target=RAMPS)):
        with pytest.raises((ValueError, gp.DataError), match="must be that much smaller"):
            read(pairs.decode(8, fit=gp.Patch(), target_scale=2).echo(echo))


@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_a_cached_crop_is_cut_with_the_filter_that_decode_asks_for(kind):
    image = photo(24, 24, blur=0.7)
    decoded = gp.from_arrays(image[None]).decode(
        16, 3, "uint8", WHOLE_FRAME, True, interpolation=kind
    )
    with pytest.warns(gp.PipelineWarning, match="stays in memory"):
        (ours,) = read(decoded.cache("device"))["image"]
    pillows = Image.fromarray(image).resize((16, 16), Image.Resampling[kind.upper()])
    np.testing.assert_allclose(ours * 255, pillows, atol=1.01)


def test_no_size_of_a_cache_skips_pixels():
    lines = np.zeros((1, 64, 64, 3), np.uint8)
    lines[:, :, ::4] = 255
    source = gp.from_arrays(lines, target=np.float32(lines / 255), mask=lines[..., 0] // 255)
    for loader in (
        built(source.decode(64).cache("auto")).resized(16),
        built(source.decode(16, fit=WHOLE_FRAME).cache("memory", side=64)),
    ):
        (batch,) = loader
        np.testing.assert_allclose([batch["image"], batch["target"]], 0.25, atol=1e-4)
        assert batch["mask"].shape == (1, 16, 16) and set(np.unique(batch["mask"])) <= {0, 1}


def test_a_preview_shows_what_the_cache_does():
    cropped = gp.from_arrays(photo(48, 48, blur=0.5)[None]).decode(32, fit=gp.RandomResizedCrop())
    pipelines = (cropped, cropped.cache("memory", side=4), cropped.cache("auto", quality=1))
    plain, *spoilt = (np.asarray(built(each).preview(1, 1), float) for each in pipelines)
    for picture in spoilt:
        original, augmented = np.array_split(np.abs(picture - plain), 2, axis=1)
        assert not original.any() and augmented.mean() > 5


def test_a_disk_holds_whatever_memory_holds(tmp_path):
    def more(sample):
        red = sample["image"][0, :2, 0]
        types = {name: tf.cast(red, name) for name in ("bfloat16", "bool", "float16", "int16")}
        words = tf.strings.as_string(tf.cast(sample["image"][1:3, 1:4, 1], tf.int32))
        return {**sample, **types, "words": words, "none": tf.zeros([0]), "blank": ""}

    mapped = gp.from_arrays(photo(32, 8).reshape(4, 8, 8, 3)).map(more, cached=True)
    expected = read(mapped.cache("memory"))
    for _ in range(2):
        got = read(mapped.cache(tmp_path))
        assert {k: (v.dtype, v.tolist()) for k, v in got.items()} == {
            k: (v.dtype, v.tolist()) for k, v in expected.items()
        }


def test_a_cache_filled_from_a_replaced_file_is_not_served_for_the_new_one(tmp_path):
    images = np.zeros((100, 2, 2, 3), np.uint8)
    np.save(tmp_path / "x.npy", images)
    old = np.load(tmp_path / "x.npy", mmap_mode="r")
    images[1:4] = 255
    np.save(tmp_path / "new.npy", images)
    os.replace(tmp_path / "new.npy", tmp_path / "x.npy")
    for array, white in ((old, 0), (np.load(tmp_path / "x.npy", mmap_mode="r"), 3)):
        assert read(gp.from_arrays(array).cache(tmp_path / "c"))["image"][:, 0, 0, 0].sum() == white


def test_large_images_travel_alone(tmp_path):
    """Memory is for the benchmarks. What decides it is how many an element or a queue holds."""
    large = np.zeros((2000, 2000, 3), np.uint8)
    write(tmp_path, {"a.jpg": encode(large)})
    patches = gp.from_folder(tmp_path).decode(8, fit=gp.Patch()).cache("auto")
    host = cursor_of(built(patches, ram_budget="100MB")).built.host
    assert host.stages[0]._size == 1 and host.decoder_bytes > 12e6
    arrays = gp.from_arrays(large[None]).decode(8)
    visit, reading, *_ = cursor_of(built(arrays)).built.host.stages
    assert (visit._size, reading.most) == (CHUNK, 1)
    path = write_records(tmp_path / "a.tfrecord", [{"image": encode(large, "BMP")}])
    assert cursor_of(built(gp.from_tfrecord(path).decode(8))).built.host.stages[1].most == 1
