import itertools

import numpy as np
import pytest
from scipy import stats

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from tests.transforms.running import change, copies, pictures


def add(number, p=1.0):
    return gp.Lambda(lambda image: image + number, p)


def shares(*transforms):
    """How often each sum comes out."""
    sums, counts = np.unique(change(np.zeros((6000, 1, 1, 1)), *transforms), return_counts=True)
    return dict(zip(sums.tolist(), counts / 6000, strict=True))


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ([gp.OneOf(add(1), add(2), add(4))], {1: 1 / 3, 2: 1 / 3, 4: 1 / 3}),
        ([gp.OneOf(add(1), add(2), add(4), weights=[3, 0, 1], p=0.8)], {0: 0.2, 1: 0.6, 4: 0.2}),
        ([gp.OneOf(add(1, p=0.5), gp.OneOf(add(2), add(4)))], dict.fromkeys([0, 1, 2, 4], 0.25)),
        ([gp.Group(add(1), add(2), p=0.3)], {0: 0.7, 3: 0.3}),
        ([gp.Group(add(1, p=0.5), add(2), p=0.5)], {0: 0.5, 2: 0.25, 3: 0.25}),
        ([gp.Group(add(1), p=0.5)] * 2, {0: 0.25, 1: 0.5, 2: 0.25}),
    ],
)
def test_chances(chain, expected):
    assert shares(*chain) == pytest.approx(expected, abs=0.02)


def test_each_alternative_keeps_its_own_order():
    shift, invert = gp.Translate((0.25, 0.25), 0), gp.Solarize(0)
    alternatives = [(invert, shift), (shift, invert), (gp.FlipUpDown(p=1),)]
    image = pictures(1, 8, 8)
    alone = np.concatenate([change(image, *each) for each in alternatives])
    chosen = change(copies(image, 30), gp.OneOf(*(gp.Group(*each) for each in alternatives)))
    matches = np.abs(chosen[:, None] - alone).max(axis=(2, 3, 4)) < 1e-6
    assert (matches.sum(axis=1) == 1).all() and matches.any(axis=0).all()


def test_alternatives_share_one_warp_with_the_chain():
    choice = gp.OneOf(gp.Hue(0.1), gp.Rotate(5), gp.Group(gp.Elastic(), gp.Erase()), gp.Zoom(0.1))
    assert Augmentation((gp.FlipLeftRight(), choice)).warps() == 1
    assert Augmentation((gp.FlipLeftRight(), gp.Group(gp.Hue(0.1), gp.Rotate(5)))).warps() == 2


def test_a_choice_between_fixed_transforms_is_random():
    fixed = (gp.Grayscale(), gp.Equalize())
    assert all(step.is_fixed for step in Augmentation((gp.Group(*fixed),)).outline())
    assert not any(step.is_fixed for step in Augmentation((gp.OneOf(*fixed),)).outline())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (gp.OneOf, ValueError, "at least one"),
        (lambda: gp.OneOf([gp.Hue(0.1)]), TypeError, "unpack the list"),
        (lambda: gp.Group(gp.Hue(0.1), 0.5), TypeError, "Group takes transforms"),
        (lambda: gp.OneOf(gp.Hue(0.1), weights=[1, 2]), ValueError, "must be 1 numbers"),
        (lambda: gp.OneOf(gp.Hue(0.1), weights=[0]), ValueError, "not all 0"),
        (lambda: change(pictures(), gp.Group(gp.Resize(8), p=0.5)), ValueError, "only some"),
        (lambda: change(pictures(), gp.Group(gp.Normalize(), p=0.5)), ValueError, "only some"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_shuffled_group_takes_every_order_equally_often():
    digits = [gp.Lambda(lambda image, n=n: image * 10 + n) for n in (1, 2, 3, 4)]
    results = change(np.zeros((2400, 1, 1, 1), np.float32), gp.Group(*digits, shuffle=True))
    orders, counts = np.unique(results, return_counts=True)
    assert orders.tolist() == [int("".join(each)) for each in itertools.permutations("1234")]
    assert stats.chisquare(counts).pvalue > 0.001
    with pytest.raises(ValueError, match="only colour"):
        gp.Augmenter(gp.Group(gp.Hue(0.1), gp.Rotate(5), shuffle=True))
