import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage, stats
from tensorflow import keras

import gpupipe as gp
from gpupipe.tools.comparing.statistics import Groups

Dataset, v1 = tf.data.Dataset, tf.compat.v1
COUNT = 320
LABELS = np.arange(COUNT) * 4 // COUNT
_rng = np.random.default_rng(0)
_TINTS = np.array([[60, 0, -40], [30, 30, -30], [20, -30, 0], [0, 20, -10]])
_blobs = ndimage.gaussian_filter(_rng.normal(size=(COUNT, 32, 32, 1)), (0, 1.5, 1.5, 0))
MASKS = 3 * (_blobs[..., 0] > 0.1).astype(np.uint8)
_pixels = _blobs * _rng.uniform(40, 90, (COUNT, 1, 1, 1)) + 10 * MASKS[..., None]
_pixels = _pixels + _TINTS[LABELS, None, None] + _rng.normal(110, 8, (COUNT, 1, 1, 3))
IMAGES = _pixels.clip(0, 255).astype(np.uint8)


def old(change=lambda x, y: (x, y), buffer=COUNT, y=LABELS, size=16):
    dataset = Dataset.from_tensor_slices((IMAGES, y)).map(
        lambda x, y: (tf.cast(x, "float32") / 255, y)
    )
    if buffer:
        dataset = dataset.shuffle(buffer, seed=0)
    return dataset.map(change).batch(size)


def flipping(change=lambda x: x):
    return lambda x, y: (change(tf.image.random_flip_left_right(x, seed=0)), y)


def zoomed(image):
    return tf.image.resize(image[6:-6, 6:-6], (32, 32))


@pytest.fixture(scope="module")
def ports():
    data, scenes = gp.from_arrays(IMAGES, LABELS), gp.from_arrays(IMAGES, mask=MASKS)
    pipelines = {
        "fixed": data.batch(16),
        "random": data.shuffle().batch(16).augment(gp.FlipLeftRight()),
        "masks": scenes.shuffle().batch(16).augment(gp.FlipLeftRight()),
    }
    return {name: each.options(engine="graph").build(seed=0) for name, each in pipelines.items()}


def both_flipped(x, y):
    return tf.cond(
        tf.random.uniform([], seed=0) < 0.5, lambda: (x[:, ::-1], y[:, ::-1]), lambda: (x, y)
    )


def blended(x, y):
    return x, tf.cast(tf.image.resize(tf.image.resize(y[..., None], (24, 24)), (32, 32)), "int32")


PLANTED = {
    "nothing, fixed": ("fixed", lambda: old(buffer=0), []),
    "nothing, random": ("random", lambda: old(flipping()), []),
    "nothing, masks": ("masks", lambda: old(both_flipped, y=MASKS), []),
    "rounding": ("fixed", lambda: old(lambda x, y: (x + 1 / 255, y), 0), []),
    "batch size": ("fixed", lambda: old(buffer=0, size=32), ["shape"]),
    "a longer epoch": ("fixed", lambda: old(buffer=0).repeat(2), ["shape"]),
    "one-hot": ("random", lambda: old(lambda x, y: (x, tf.one_hot(y, 4))), ["shape"]),
    "0 to 255": ("random", lambda: old(flipping(lambda x: x * 255)), ["values"]),
    "-1 to 1": ("fixed", lambda: old(lambda x, y: (x * 2 - 1, y), 0), ["values"]),
    "BGR": ("random", lambda: old(flipping(lambda x: x[..., ::-1])), ["values"]),
    "brighter": ("random", lambda: old(flipping(lambda x: x + 0.04)), ["values"]),
    "labels from 1": ("random", lambda: old(y=LABELS + 1), ["labels"]),
    "classes swapped": ("random", lambda: old(y=np.array([2, 1, 0, 3])[LABELS]), ["labels"]),
    "one label": ("fixed", lambda: old(buffer=0, y=np.r_[LABELS[:-1], 0]), ["labels"]),
    "small buffer": ("random", lambda: old(flipping(), buffer=20), ["order"]),
    "zoom": ("random", lambda: old(flipping(zoomed)), ["scale"]),
    "mirror": ("fixed", lambda: old(lambda x, y: (x[:, ::-1], y), 0), ["pixels"]),
    "no flip in the port": ("fixed", lambda: old(flipping(), 0), ["pixels"]),
    "blended masks": ("masks", lambda: old(blended, y=MASKS), ["labels"]),
    "masks left behind": ("masks", lambda: old(flipping(), y=MASKS), ["labels"]),
}


@pytest.mark.parametrize("name", PLANTED)
def test_each_planted_difference_is_named_and_no_other(name, ports):
    port, make, kinds = PLANTED[name]
    result = gp.compare(make, ports[port])
    assert [each.kind for each in result.differences] == kinds, result.differences
    assert result.same == (not kinds)
    assert ports[port].state()["epoch"] == 0


class Batches(keras.utils.Sequence):
    def __len__(self):
        return COUNT // 16

    def __getitem__(self, number):
        rows = slice(16 * number, 16 * number + 16)
        return IMAGES[rows] / 255, LABELS[rows]


def from_an_iterator():
    return v1.data.make_initializable_iterator(old(buffer=0)).get_next()


def from_queue_runners():
    image, label = v1.train.slice_input_producer([IMAGES, LABELS], num_epochs=1, shuffle=False)
    images, labels = v1.train.batch([tf.cast(image, "float32") / 255, label], 16)
    return {"pixels": images}, labels


FORMS = {
    "sequence": Batches,
    "list": lambda: list(old(buffer=0)),
    "generator": lambda: (batch for batch in old(buffer=0).repeat()),
    "pair": lambda: (old(buffer=0), old(size=4)),
    "iterator's tensors": lambda: from_an_iterator,
    "queue runners": lambda: from_queue_runners,
}


@pytest.mark.parametrize("form", FORMS)
def test_old_code_is_taken_in_any_form(form, ports):
    result = gp.compare(FORMS[form](), ports["fixed"], batches=5)
    assert result.same, result.differences
    assert result.notes == ["80 samples were compared one by one."]


def test_the_picture_has_the_old_above_the_new_and_a_cache_is_left_alone(ports, tmp_path):
    upside_down = old(lambda x, y: (x[::-1], y), 0).cache(str(tmp_path / "cache"))
    pixels = np.asarray(gp.compare(upside_down, ports["fixed"], 2).picture(2), float)
    was, now = pixels[26:170, 8:152], pixels[214:358, 8:152]
    assert np.abs(was[::-1] - now).mean() < 3 < np.abs(was - now).mean()
    assert not [*tmp_path.iterdir()]


def test_an_empty_side_and_a_wrong_one_are_named(ports):
    with pytest.raises(gp.DataError, match="old: it gives no batches"):
        gp.compare(old().take(0), ports["fixed"])
    with pytest.raises(TypeError, match="new must be a Pipeline or a Loader"):
        gp.compare(old(), old())


def test_the_rank_test_is_mann_and_whitneys_for_one_class():
    was, now = _rng.integers(0, 9, 50), _rng.integers(1, 10, 70)
    expected = stats.mannwhitneyu(now, was, use_continuity=False, alternative="greater").pvalue
    assert stats.norm.sf(Groups(np.zeros(50), np.zeros(70)).lead(was, now)) == pytest.approx(
        expected
    )
