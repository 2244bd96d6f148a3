"""`decode(like="tensorflow")` and nearest resizing, against TensorFlow's and Pillow's own."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import stats

import gpupipe as gp
from gpupipe.base.draws import Draws, fold
from gpupipe.transforms import crops
from tests.pictures import encode, exif, joined, photo, write

SIZES = [(61, 203), (150, 97), (20, 30)]


def decoded(source, *size, **options):
    return joined(source.decode(*size, **options).batch(8).options(engine="graph").build())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    grainy = [photo(*size, blur=0.6) for size in SIZES]
    contents = [*map(encode, grainy), encode(grainy[0], exif=exif(6)), encode(grainy[1], "PNG")]
    folder = write(tmp_path_factory.mktemp("like"), {f"{n}.jpg": c for n, c in enumerate(contents)})
    return gp.from_folder(folder), contents


def smart_resize(image):
    return tf.keras.preprocessing.image.smart_resize(tf.cast(image, tf.float32), (20, 30))


@pytest.mark.parametrize(
    "options, resize",
    [
        ({"channels": 1}, lambda it: tf.image.resize(it, (20, 30))),
        ({"antialias": True}, lambda it: tf.image.resize(it, (20, 30), antialias=True)),
        ({"fit": "crop"}, smart_resize),
        ({"fit": "pad"}, lambda it: tf.image.resize_with_pad(it, 20, 30)),
    ],
    ids=["grey", "antialias", "crop", "pad"],
)
def test_the_pixels_are_tensorflows_but_for_rounding(files, options, resize):
    source, contents = files
    images = (tf.io.decode_jpeg(each, options.get("channels", 3)) for each in contents)
    got = decoded(source, (20, 30), like="tensorflow", **options)["image"] * 255
    np.testing.assert_allclose(got, [resize(each) for each in images], atol=0.51)


def test_a_turned_photo_stays_on_its_mask(tmp_path):
    image = photo(16, 24)
    write(tmp_path, {"a/0.jpg": encode(image, quality=100, subsampling=0, exif=exif(6))})
    write(tmp_path, {"b/0.png": encode(np.rot90(image[..., 0], -1), "PNG")})
    source = gp.from_folder(tmp_path / "a", masks=tmp_path / "b")
    got = decoded(source, (24, 16), like="tensorflow")
    np.testing.assert_allclose(got["image"][..., 0] * 255, got["mask"], atol=12)


def test_nearest_is_pillows_and_invents_no_colour_behind_a_cache(tmp_path):
    image = photo(150, 97, blur=0.6)
    write(tmp_path, {"0.jpg": encode(image)})
    whole = Image.open(tmp_path / "0.jpg")
    got = decoded(gp.from_folder(tmp_path), (14, 9), interpolation="nearest")["image"]
    np.testing.assert_array_equal(np.round(got[0] * 255), whole.resize((9, 14), Image.NEAREST))
    art = gp.from_arrays(image[None] // 128 * 200).cache()
    got = decoded(art, 16, fit=gp.RandomResizedCrop(), interpolation="nearest")["image"]
    assert np.unique(np.round(got * 255)).tolist() == [0, 200]


def test_a_crop_has_the_sizes_that_tensorflow_draws():
    def areas(crop):
        tries = crops.draw_tries(crop, Draws(fold(0, tf.range(1500))))
        return np.prod(crops.window(crop, tries, tf.constant([375.0, 500]))[1], 1)

    draw = tf.image.stateless_sample_distorted_bounding_box
    box = [[[0.0, 0, 1, 1]]]
    sizes = [
        draw([375, 500, 1], box, [n, 0], 0.1, (3 / 4, 4 / 3), (0.08, 1))[1] for n in range(1500)
    ]
    theirs = np.prod(np.array(sizes)[:, :2], 1)
    like, own = (gp.RandomResizedCrop(scale=(0.1, 1), like=way) for way in ("tensorflow", None))
    assert stats.ks_2samp(areas(like), theirs)[0] < 0.05 < stats.ks_2samp(areas(own), theirs)[0]
