import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import gpupipe as gp
from gpupipe.base.draws import Draws
from gpupipe.transforms.mixing import symmetric_beta
from tests.device.gpu_kernels import gpu_problems
from tests.transforms.running import keys, run

COUNT = 16
EITHER = gp.OneOf(gp.CutMix(), gp.MixUp(1.0))
both = pytest.mark.parametrize("mix", [gp.MixUp(1.0), gp.CutMix()], ids=["MixUp", "CutMix"])


def marked(count=COUNT):
    """Sample n is of class n, and white in channel n alone: its mean colour is its true label."""
    image = np.broadcast_to(np.eye(count, COUNT)[:, None, None], (count, 11, 14, COUNT))
    return {"image": np.float32(image), "label": np.arange(count)}


def mixed(batch, *transforms, **settings):
    return run(transforms, batch, classes=COUNT, **settings)


@pytest.mark.parametrize("alpha", [0.2, 0.5, 1, 4, 100])
def test_shares_are_beta(alpha):
    shares = symmetric_beta(Draws(keys(20000)), alpha).numpy()
    # Shares within float32's rounding of 0 or 1 are ties, which a KS test can't take.
    edges = stats.beta.ppf(np.linspace(0, 1, 11), alpha, alpha)
    assert stats.chisquare(np.histogram(shares, edges)[0]).pvalue > 0.001


def test_a_tiny_alpha_gives_all_or_nothing():
    shares = symmetric_beta(Draws(keys(20000)), 0.001).numpy()
    assert shares.mean() == pytest.approx(0.5, abs=0.02)
    assert np.mean((shares < 0.01) | (shares > 0.99)) > 0.99


@pytest.mark.parametrize(
    ("chain", "most"),
    [([gp.MixUp(1.0)], 2), ([gp.CutMix()], 2), ([EITHER], 2), ([gp.CutMix(), gp.MixUp(1.0)], 3)],
)
def test_labels_are_what_the_pixels_show(chain, most):
    result = mixed(marked(), *chain)
    np.testing.assert_allclose(result["label"], result["image"].mean(axis=(1, 2)), atol=1e-5)
    assert (result["label"] > 0).sum(axis=1).max() == most
    assert len(np.unique(np.diag(result["label"]))) > COUNT / 2


def test_every_other_row_is_as_likely_a_partner():
    batch = marked(4) | {"weight": np.float32([1, 0, 2, 1])}
    partners = np.zeros((4, COUNT))
    augmenter = gp.Augmenter(gp.MixUp(50), engine="graph", classes=COUNT)
    for seed in range(60):
        partners += augmenter(batch, seed)["label"].numpy() > 0
    expected = [[60, 0, 30, 30], [0, 60, 0, 0], [30, 0, 60, 30], [30, 0, 30, 60]]
    np.testing.assert_allclose(partners[:, :4], expected, rtol=0.4)


@both
@pytest.mark.parametrize("real", [0, 1, 5])
def test_padding_changes_nothing_and_is_not_changed(mix, real):
    padded = mixed(marked() | {"weight": np.float32(np.arange(COUNT) < real)}, mix)
    for name, value in mixed(marked(real), mix).items():
        np.testing.assert_allclose(padded[name][:real], value, atol=1e-6)
    first = real if real > 1 else 0
    np.testing.assert_array_equal(padded["image"][first:], marked()["image"][first:])
    np.testing.assert_array_equal(padded["label"][first:], np.eye(COUNT)[first:])


@both
def test_every_form_of_class_label(mix):
    expected = mixed(marked(), mix)["label"]
    for label in (np.arange(COUNT, dtype=np.uint8)[:, None], np.eye(COUNT)):
        np.testing.assert_array_equal(mixed(marked() | {"label": label}, mix)["label"], expected)
    multi_hot = np.random.default_rng(0).integers(0, 2, (COUNT, 5))
    result = run([mix], marked() | {"label": multi_hot})["label"]
    np.testing.assert_allclose(result, expected @ multi_hot, atol=1e-6)


def test_an_unknown_class_is_never_silent():
    batch = marked(3) | {"label": np.array([0, COUNT, -1]), "weight": np.float32([1, 1, 0])}
    label = mixed(batch, gp.MixUp(p=0))["label"]
    assert np.isnan(label).any(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, ()), (np.int32, (1,)), (float, ())])
def test_cutmix_pastes_masks_too(dtype, channels):
    image = marked()["image"]
    mask = image.argmax(axis=-1).astype(dtype).reshape(image.shape[:3] + channels)
    result = run([gp.CutMix()], {"image": image, "mask": mask})
    assert result["mask"].dtype == dtype and (result["mask"] != mask).any()
    np.testing.assert_array_equal(result["mask"], result["image"].argmax(-1).reshape(mask.shape))


def test_each_view_is_mixed_on_its_own():
    result = mixed(marked(), gp.CutMix(), views=2)
    np.testing.assert_allclose(result["label"], result["image"].mean(axis=(1, 2)), atol=1e-5)
    assert (result["label"][:COUNT] != result["label"][COUNT:]).any()


def test_engines_agree_on_labels_and_masks():
    batch = marked() | {"label": np.arange(COUNT, dtype=np.int32), "key": keys(COUNT)}
    batch |= {"mask": np.int32(batch["image"].argmax(-1)), "weight": np.float32(batch["label"] < 9)}
    xla, graph = (gp.Augmenter(gp.CutMix(), engine=it, classes=COUNT) for it in ("xla", "graph"))
    expected = graph(batch)
    for name, value in xla(batch).items():
        np.testing.assert_allclose(value, expected[name], atol=1e-6)
    specs = {name: tf.constant(value) for name, value in batch.items()}
    assert gpu_problems(tf.function(graph.__call__).get_concrete_function(specs)) == []


@pytest.mark.parametrize(
    ("chain", "extra", "message"),
    [
        ([gp.MixUp()], {"mask": np.zeros((COUNT, 11, 14))}, "use CutMix"),
        ([gp.CutMix()], {"boxes": np.zeros((COUNT, 1, 4))}, 'no right answer for the "boxes"'),
        ([gp.MixUp()], {"keypoints": np.zeros((COUNT, 1, 3))}, '"keypoints"'),
        ([gp.MixUp()], {"label": np.zeros(COUNT)}, "Regression targets can't be mixed"),
        ([gp.MixUp()], {"label": np.zeros((COUNT, 1))}, "Regression targets can't be mixed"),
        ([gp.MixUp()], {"label": np.eye(COUNT, 3)}, r"rows of \[batch, 16\]"),
        ([gp.MixUp()], {"weight": np.ones((COUNT, 2))}, "one weight a sample"),
        ([gp.CutMix(), gp.Zoom(0.5)], {}, "Move CutMix after all geometry"),
        ([gp.CutMix(), gp.CutMix()], {}, "only one CutMix"),
    ],
)
def test_refusals(chain, extra, message):
    with pytest.raises(ValueError, match=message):
        mixed(marked() | extra, *chain)


@both
def test_labels_and_classes_are_needed(mix):
    with pytest.raises(ValueError, match='needs a "label"'):
        run([mix], {"image": marked()["image"]})
    with pytest.raises(ValueError, match="needs the number of classes"):
        run([mix], marked())


@pytest.mark.parametrize("mix", [gp.MixUp(1.0), gp.CutMix()])
def test_weights_are_mixed_as_their_labels_are(mix):
    weights = np.float32([1, 2, 5, 0, 9, 3])
    batch = {"image": np.zeros((6, 8, 8, 3), np.uint8), "label": np.arange(6), "weight": weights}
    mixed = run([mix], batch, classes=6)
    np.testing.assert_allclose(mixed["weight"], mixed["label"] @ weights, atol=1e-5)
