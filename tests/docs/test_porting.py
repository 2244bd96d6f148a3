"""The porting page: each recipe against plain tf.data, and each row against its original."""

import functools
import importlib
import importlib.util
import re
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial import distance
from tensorflow import keras

import gpupipe as gp
from gpupipe.base.lanes.keras_lanes import KERAS_3
from tests.docs import plain_pipelines
from tests.pictures import joined, photo
from tests.transforms.running import change, copies

PAGE = (Path(__file__).parents[2] / "docs/porting.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^### (.*?)\n.*?^```py\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
ROWS = re.findall(r"^\| `(.*?)` \| `(.*?)` \|", PAGE, re.MULTILINE)
IMAGE = (photo(24, 24, blur=2.5) * np.float32([0.9, 0.6, 0.7]) + [10, 60, 5]).astype(np.uint8)
DRAWS = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return plain_pipelines.write_data(tmp_path_factory.mktemp("porting"))


def ported(name, part):
    names = {"gp": gp, "tf": tf}
    Path("recipe.py").write_text(RECIPES[name], "utf-8")  # where AutoGraph finds a parser's source
    exec(compile(RECIPES[name], str(Path("recipe.py").resolve()), "exec"), names)
    return names[part].options(engine="graph")


def test_every_recipe_is_short_and_has_a_plain_version():
    assert RECIPES.keys() == plain_pipelines.ALL.keys()
    assert max(len(code.splitlines()) for code in RECIPES.values()) <= 10


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_on_the_same_data(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    tf.random.set_seed(0)
    try:
        result = gp.compare(plain_pipelines.ALL[name](training=True), ported(name, "train"), 6)
    finally:
        tf.random.set_seed(None)
    assert result.same, result.differences


@pytest.mark.parametrize("name", [name for name, code in RECIPES.items() if "val =" in code])
def test_fixed_steps_agree_within_a_level(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    old = joined(plain_pipelines.ALL[name](training=False).take(2))
    loader = ported(name, "val").build()
    new = joined(batch for batch, _ in zip(loader, range(2), strict=False))
    level = np.ptp(old["image"]) / 255
    for entry, values in old.items():
        slack = level if entry in ("image", "target") else 0
        np.testing.assert_allclose(new[entry], values, rtol=0, atol=slack, err_msg=entry)


def originals(call, count):
    """On the scale of 0 to 1, unless the call sets another."""
    has_addons = importlib.util.find_spec("tensorflow_addons")
    module = "tensorflow_addons.image" if has_addons else "gpupipe.compat.tfa_image"
    names = {"tf": tf, "keras": keras, "x": tf.constant(IMAGE / np.float32(255))}
    names["ImageDataGenerator"] = keras.preprocessing.image.ImageDataGenerator
    if call.startswith("tfa"):
        names["tfa"] = types.SimpleNamespace(image=importlib.import_module(module))
    if call.startswith("tf"):
        return np.stack([eval(call, names) for _ in range(count)])
    made, images = eval(call, names), np.float32(copies(IMAGE[None], count))
    if call.startswith("Image"):
        return np.stack([made.random_transform(each) for each in images]) / 255
    if "RandomCrop" in call:
        return np.concatenate([made(each[None], training=True) for each in images]) / 255
    result = np.asarray(made(images, training=True) if "Random" in call else made(images))
    return result if "Rescaling" in call or "Normalization" in call else result / 255


def counterparts(call, count):
    images = copies(IMAGE[None], count)
    if call.startswith("decode"):
        decoded = eval(f"source.{call}", {"source": gp.from_arrays(images[:1])})
        return np.repeat(
            joined(decoded.batch(1).options(engine="graph").build())["image"], count, 0
        )
    return eval(f"change({call})", {"gp": gp, "change": functools.partial(change, images)})


def gap(these, those, apart=False):
    """In levels: from these to the nearest of those, for a typical one and for a far one."""
    each = distance.cdist(*(it.reshape(len(it), -1) for it in (these, those)), "cityblock")
    nearest = np.sort(each / these[0].size * 255)[:, int(apart)]
    return np.percentile(nearest, [50, 95])


def agree(call, counterpart):
    keras.utils.set_random_seed(0)
    try:
        old = originals(call, DRAWS if "andom" in call or "Image" in call else 2)
    finally:
        tf.random.set_seed(None)
    new = counterparts(counterpart, len(old))
    if new.min() >= 0 and new.max() <= 1:
        old = old.clip(0, 1)
    pairs = ((old, new), (new, old))
    return old.shape == new.shape and all(
        (gap(these, those) < 2 * gap(those, those, apart=True) + 1).all() for these, those in pairs
    )


@pytest.mark.parametrize("call, counterpart", ROWS, ids=[call[:48] for call, _ in ROWS])
def test_a_row_gives_what_its_original_does(call, counterpart):
    if "RandomContrast" in call and not KERAS_3:
        pytest.skip("Keras 2 draws one factor for a whole batch")
    assert agree(call, counterpart)


@pytest.mark.parametrize(
    "call, other",
    [
        ("tf.image.random_brightness(x, 0.2)", "gp.Brightness(0.2)"),
        ("tf.image.random_brightness(x, 0.2)", "gp.Brightness(shift=0.15)"),
        ("tf.image.random_contrast(x, 0.5, 1.5)", "gp.Contrast(0.5)"),
        ("tf.image.random_saturation(x, 0.5, 1.5)", "gp.Saturation(0.5)"),
        ("keras.layers.RandomRotation(0.05)", "gp.Rotate(18)"),
    ],
)
def test_a_near_miss_would_be_noticed(call, other):
    assert not agree(call, other)
