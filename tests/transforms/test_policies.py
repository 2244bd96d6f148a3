"""Each result must be what Pillow makes of one of the published ops, at the published strength."""

import collections
import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats

import gpupipe as gp
from gpupipe.device.augmentation import Augmentation
from gpupipe.transforms import subpolicies
from tests.transforms.running import change, copies, pictures, run

HEIGHT, WIDTH = 40, 46
IMAGE = pictures(1, HEIGHT, WIDTH)
ENHANCERS = ("Brightness", "Color", "Contrast", "Sharpness")


def published_ops(level, shear, shift, degrees, enhance, bits):
    """(name, function of a Pillow image) for both signs, at a `level` from 0 to 1."""

    def affine(*entries):
        return lambda it: it.transform(it.size, Image.AFFINE, entries, Image.BILINEAR)

    yield "Identity", lambda it: it
    yield "AutoContrast", ImageOps.autocontrast
    yield "Equalize", ImageOps.equalize
    yield "Posterize", lambda it: ImageOps.posterize(it, 8 - round(level * bits))
    yield "Solarize", lambda it: ImageOps.solarize(it, round(255 * (1 - level), 3))
    for v in (level, -level):
        yield "ShearX", affine(1, v * shear, 0, 0, 1, 0)
        yield "ShearY", affine(1, 0, 0, v * shear, 1, 0)
        yield "TranslateX", affine(1, 0, int(v * shift[0]), 0, 1, 0)
        yield "TranslateY", affine(1, 0, 0, 0, 1, int(v * shift[1]))
        yield "Rotate", lambda it, v=v: it.rotate(v * degrees, Image.BILINEAR)
        for name in ENHANCERS:
            kind = getattr(ImageEnhance, name)
            yield name, lambda it, v=v, kind=kind: kind(it).enhance(1 + v * enhance)


def rand_augment_ops(magnitude):
    shift = (WIDTH * 150 / 331, HEIGHT * 150 / 331)
    return list(published_ops(magnitude / 30, 0.3, shift, 30, 0.9, 4))


def closest(results, chains):
    """For each result, which chain of Pillow ops it is, and how many 8-bit levels away."""
    made = []
    for chain in chains:
        image = Image.fromarray(IMAGE[0])
        for _, op in chain:
            image = op(image)
        made.append(np.asarray(image))
    # Pillow doesn't blend the fill into a warped image's rim, so the worst tenth is left out.
    made, results = (np.float32(it)[:, ::3, ::3].reshape(len(it), -1) for it in (made, results))
    worst = int(made.shape[1] * 0.9)
    gaps = np.array([np.sort(np.abs(made - it * 255))[:, :worst] for it in results])
    best = gaps.mean(axis=-1).argmin(axis=1)
    return best, gaps[np.arange(len(best)), best, -1]


@pytest.mark.parametrize("magnitude", [9, 30])
def test_rand_augment_takes_each_published_op_equally_often(magnitude):
    ops = rand_augment_ops(magnitude)
    results = change(copies(IMAGE, 420), gp.RandAugment(1, magnitude))
    best, gaps = closest(results, [[op] for op in ops])
    assert gaps.max() < 1.5
    assert len(set(best)) == len(ops)
    counts = collections.Counter(ops[n][0] for n in best)
    assert len(counts) == 14 and stats.chisquare(list(counts.values())).pvalue > 0.001


def test_two_ops_are_applied_in_turn_and_drawn_apart():
    ops = [op for op in rand_augment_ops(20) if op[0].startswith(("Trans", "Bright", "Solar"))]
    pairs = [
        (first, second)
        for first, second in itertools.product(ops, repeat=2)
        if first[0].startswith("Trans") and not second[0].startswith("Trans")
    ]
    best, gaps = closest(change(copies(IMAGE, 1000), gp.RandAugment(2, 20)), pairs)
    # 2 shifts and 2 colour ops of 14, drawn in either order.
    assert np.mean(gaps < 1.01) == pytest.approx(2 * 2 * 2 / 14**2, abs=0.015)
    assert len(set(best[gaps < 1.01])) >= 10


def test_trivial_augment_draws_op_and_magnitude():
    ops = [
        (magnitude, op)
        for magnitude in range(31)
        for op in published_ops(magnitude / 30, 0.99, (32, 32), 135, 0.99, 6)
    ]
    best, gaps = closest(change(copies(IMAGE, 100), gp.TrivialAugment()), [[op] for _, op in ops])
    assert gaps.max() < 1.5
    assert len({ops[n][1][0] for n in best}) == 14
    magnitudes = [ops[n][0] for n in best if ops[n][1][0].startswith(("Shear", "Trans", "Rot"))]
    assert min(magnitudes) < 5 and max(magnitudes) > 25


def test_geometry_joins_the_one_warp_and_moves_the_targets():
    assert (
        Augmentation((gp.RandomResizedCrop(), gp.FlipLeftRight(), gp.RandAugment(3))).warps() == 1
    )
    mask = np.zeros((40, HEIGHT, WIDTH), np.uint8)
    mask[:, 17:23, 20:26] = 1
    points = np.float32([[[23, 20, 1]]] * 40)
    result = run(
        [gp.RandAugment()], {"image": copies(IMAGE, 40), "mask": mask, "keypoints": points}
    )
    centres = [np.argwhere(it).mean(axis=0)[::-1] + 0.5 for it in result["mask"]]
    np.testing.assert_allclose(centres, result["keypoints"][:, 0, :2], atol=0.5)
    assert np.ptp(centres, axis=0).min() > 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp.RandAugment(0), "num_ops must be at least 1"),
        (lambda: gp.RandAugment(magnitude=31), "magnitude must be from 0 to 30"),
        (lambda: change(IMAGE, gp.Normalize(), gp.RandAugment()), "^RandAugment works on pixels"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("policy", ["imagenet", "cifar10", "svhn"])
def test_auto_augment_gives_each_published_pair_in_its_order_and_as_often(policy):
    def outcomes(op):
        """With their chances. Pillow calls saturation Color."""
        shift, name = (
            (WIDTH * 150 / 331, HEIGHT * 150 / 331),
            op.name.replace("Saturation", "Color"),
        )
        ops = [
            it for it in published_ops(op.magnitude / 9, 0.3, shift, 30, 0.9, 4) if it[0] == name
        ]
        return [
            (("Identity", lambda it: it), 1 - op.chance),
            *((it, op.chance / len(ops)) for it in ops),
        ]

    pairs = subpolicies.POLICIES[policy]
    ways = [way for pair in pairs for way in itertools.product(*map(outcomes, pair))]
    chains = [[first, second] for (first, _), (second, _) in ways]
    best, gaps = closest(change(copies(IMAGE, 400), gp.AutoAugment(policy)), chains)
    # Pillow rounds between the two ops, which can move a histogram's or a threshold's step.
    assert len(pairs) == 25 and np.median(gaps) < 1.1 and np.percentile(gaps, 90) < 6
    for word in ("Equalize", "Solarize", "Rotate", "Translate", "Shear"):
        has = np.array([any(word in name for name, _ in chain) for chain in chains])
        chance = sum(a * b for ((_, a), (_, b)), it in zip(ways, has, strict=True) if it) / 25
        assert abs(has[best].mean() - chance) < 0.07, word
