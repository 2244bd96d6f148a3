"""Paint a shape, augment, and find its mask, box and keypoint where the pixels went."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import gpupipe as gp
from tests.device.batches import ENGINES, augment, noise

H, W, COUNT = 61, 75, 6
GEOMETRY = [
    gp.FlipLeftRight(),
    gp.FlipUpDown(),
    gp.Rotate(180, p=0.8),
    gp.Rotate90(),
    gp.Zoom(0.25),
    gp.Translate(0.15),
    gp.Shear(15, 10),
    gp.Perspective(0.3),
    gp.Elastic(0.03, p=0.8),
    gp.RandomCrop(56, padding=3),
    gp.CenterCrop((55, 53)),
    gp.Resize((67, 59)),
    gp.RandomResizedCrop((63, 71), scale=(0.6, 1)),
]


def painted(seed):
    """A rectangle in the first channel and a soft dot in the second, anew for each sample."""
    random = np.random.default_rng(seed)
    centres = random.integers([30, 24], [45, 37], (COUNT, 2))
    reach = random.integers(5, 11, (COUNT, 2))
    boxes = np.hstack([centres - reach, centres + reach])
    points = centres + random.uniform(-4, 4, (COUNT, 2))
    y, x = np.indices((H, W)) + 0.5
    mask = np.array([(x > x0) & (x < x1) & (y > y0) & (y < y1) for x0, y0, x1, y1 in boxes])
    dots = [np.exp(-((x - u) ** 2 + (y - v) ** 2) / 3) for u, v in points]
    return {
        "image": np.float32(np.stack([mask, dots], -1)),
        "mask": np.uint8(mask * 7),
        "boxes": np.float32(boxes[:, None]),
        "box_labels": np.full((COUNT, 1), 2),
        "keypoints": np.float32(np.hstack([points, np.full((COUNT, 1), 2)])[:, None]),
    }


def touches_the_frame(region):
    return region.sum() != region[1:-1, 1:-1].sum()


def assert_targets_follow_the_pixels(result):
    """Gives how many samples were enough in view to be judged in full."""
    judged = 0
    names = ("image", "mask", "boxes", "keypoints")
    for image, mask, [box], [point] in zip(*(result[name] for name in names), strict=True):
        shape, dot = np.moveaxis(image, -1, 0)
        # The nearest pixel has at least a quarter of the bilinear weight.
        assert (shape[mask == 7] > 0.24).all() and (shape[mask != 7] < 0.76).all()
        if not mask.any() or touches_the_frame(shape > 0) or touches_the_frame(dot > 0.01):
            continue
        judged += 1
        rows, columns = np.nonzero(mask)
        centres = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) + 0.5
        margins = (centres - box) * [1, 1, -1, -1]
        # A sharp corner may end between the pixels' centres.
        assert margins.min() > -0.15 and margins.max() < 2
        found = np.array(ndimage.center_of_mass(dot))[::-1] + 0.5
        np.testing.assert_allclose(point, [*found, 2], atol=0.3)
    return judged


@pytest.mark.parametrize("transform", GEOMETRY, ids=lambda each: type(each).__name__)
def test_targets_follow_each_transform(transform):
    assert assert_targets_follow_the_pixels(augment([transform], painted(0))) >= COUNT - 1


# At most one transform that changes the size, so that every crop fits.
CHAINS = st.tuples(
    st.lists(st.sampled_from(GEOMETRY[:9]), min_size=2, max_size=3),
    st.lists(st.sampled_from(GEOMETRY[9:]), max_size=1),
).flatmap(lambda parts: st.permutations(parts[0] + parts[1]))


@settings(max_examples=8)
@given(CHAINS, st.integers(0, 2**32))
def test_targets_follow_any_chain(chain, seed):
    assert assert_targets_follow_the_pixels(augment(chain, painted(seed), seed)) > 0


def test_targets_follow_compiled_geometry_of_every_kind():
    chain = [gp.RandomCrop(56, 3), gp.Elastic(0.03), gp.Perspective(0.3), gp.Rotate(180)]
    assert assert_targets_follow_the_pixels(augment(chain, painted(1), engine="xla")) == COUNT


def test_targets_follow_through_two_warps_and_in_both_views():
    chain = [gp.Rotate(90), gp.Brightness(0), gp.FlipLeftRight()]
    result = augment(chain, painted(2) | {"label": np.arange(COUNT)}, views=2)
    assert assert_targets_follow_the_pixels(result) == 2 * COUNT
    assert result["label"].tolist() == [*range(COUNT)] * 2
    assert (result["boxes"][:COUNT] != result["boxes"][COUNT:]).any(axis=(1, 2)).all()


def test_each_view_may_bring_its_own_pixels_and_targets():
    first, second = painted(3), painted(4)
    both = {name: np.stack([first[name], second[name]], 1) for name in first}
    result = augment([gp.FlipUpDown(1)], both, views=2)
    assert assert_targets_follow_the_pixels(result) == 2 * COUNT
    masks = np.concatenate([first["mask"], second["mask"]])
    np.testing.assert_array_equal(result["mask"], masks[:, ::-1])


def test_keypoints_follow_the_strongest_elastic():
    """The image holds each pixel's own place, so it shows where any point came from."""
    y, x = np.indices((200, 200)) + 0.5
    points = np.random.default_rng(0).uniform(30, 170, (8, 500, 2))
    batch = {
        "image": np.tile(np.float32(np.dstack([x, y])), (8, 1, 1, 1)),
        "keypoints": np.dstack([points, np.ones((8, 500))]),
    }
    result = augment([gp.Elastic(0.0625, spacing=0.25)], batch)
    for image, moved, origins in zip(result["image"], result["keypoints"], points, strict=True):
        places = moved[:, 1::-1].T - 0.5
        shown = [ndimage.map_coordinates(image[..., n], places, order=1) for n in range(2)]
        np.testing.assert_allclose(np.transpose(shown), origins, atol=0.03)


@pytest.mark.parametrize(
    ("dtype", "values", "fill", "engine"),
    [
        ("uint8", [0, 10, 200], 255, "xla"),
        ("int32", [0, 2**24 + 1, 2**31 - 1], -1, "graph"),
        ("int64", [-5, 2**53 + 1], -100, "xla"),
        ("uint16", [1, 65535], 0, "graph"),
        ("float32", [0.25, 0.75], 2, "graph"),
        ("bool", [True], 0, "graph"),
    ],
)
def test_masks_gain_no_value_but_their_fill(dtype, values, fill, engine):
    mask = np.random.default_rng(0).choice(np.array(values, dtype), (3, 13, 18, 2))
    batch, chain = {"image": noise(), "mask": mask}, [gp.Rotate((20, 40)), gp.Zoom(0.2)]
    moved = augment(chain, batch, engine=engine, mask_fill=fill)["mask"]
    assert moved.dtype == dtype and moved.shape == mask.shape
    assert set(moved.ravel().tolist()) == {*values, fill}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("fill", "mode"), [("reflect", "symmetric"), ("edge", "edge")])
def test_masks_are_filled_as_their_images_are(fill, mode, engine):
    mask = noise()[..., 0]
    shift = gp.Translate((4 / 18, 4 / 18), 0)
    moved = augment([shift], {"image": noise(), "mask": mask}, 0, engine, fill=fill, mask_fill=9)
    expected = np.pad(mask, [(0, 0), (0, 0), (4, 0)], mode)[:, :, :18]
    np.testing.assert_array_equal(moved["mask"], expected)


def moved_targets(transforms, size=(20, 40), **options):
    """One image's targets, given and returned without the batch axis."""
    names = [name for name in ("boxes", "box_labels", "keypoints") if name in options]
    batch = {name: np.array([options.pop(name)]) for name in names}
    result = augment(transforms, batch | {"image": noise(1, *size, 1, "float16")}, **options)
    return [result[name][0] for name in names]


RIGHT_10 = gp.Translate((0.25, 0.25), 0)


@pytest.mark.parametrize(("least", "kept"), [(0, 4), (0.1, 3), (0.5, 2), (1, 1)])
def test_boxes_are_clipped_and_become_padding_when_too_little_is_in_view(least, kept):
    boxes = [[left, 2, left + 10, 8] for left in (20, 25, 28, 29.5, 30)]
    moved, labels = moved_targets(
        [RIGHT_10], boxes=boxes, box_labels=np.int8([5, 6, 7, 8, 9]), min_box_visibility=least
    )
    expected = [[left, 2, 40, 8] for left in (30, 35, 38, 39.5)]
    assert moved.tolist() == expected[:kept] + [[0] * 4] * (5 - kept)
    assert labels.tolist() == [5, 6, 7, 8][:kept] + [-1] * (5 - kept) and labels.dtype == np.int8


def test_padding_stays_padding():
    boxes = [[0, 0, 0, 0], [15, 5, 25, 5], [15, 5, 25, 15], [15, 5, 25, 15]]
    moved, labels = moved_targets([gp.Rotate((30, 30))], boxes=boxes, box_labels=[-1, 3, -1, 0])
    assert labels.tolist() == [-1, -1, -1, 0] and not moved[:3].any()
    half = 5 * (np.cos(np.pi / 6) + np.sin(np.pi / 6))
    np.testing.assert_allclose(moved[3], [20 - half, 10 - half, 20 + half, 10 + half], atol=1e-4)


def test_mirrored_boxes_stay_ordered():
    [moved] = moved_targets([gp.FlipLeftRight(1), gp.FlipUpDown(1)], boxes=[[1, 2, 5, 9]])
    assert moved.tolist() == [[35, 11, 39, 18]]


def test_rounding_pushes_nothing_over_the_edge():
    corners = np.float32([[0, 0, 1], [49, 0, 1], [49, 21, 1], [0, 21, 1]])
    _, labels, points = moved_targets(
        [gp.Resize((27, 53)), gp.Zoom((1e-6, 1e-6))],  # an error of a few float32 steps
        (21, 49),
        boxes=np.float32([[0, 0, 49, 21]]),
        box_labels=[0],
        keypoints=corners,
        min_box_visibility=1,
    )
    assert labels.tolist() == [0] and points[:, 2].all()


def test_keypoints_that_leave_the_frame_lose_their_visibility_and_none_gains_it():
    [moved] = moved_targets([RIGHT_10], keypoints=[[5, 5, 2], [5, 5, 1], [5, 5, 0], [30.1, 5, 2]])
    np.testing.assert_allclose(moved, [[15, 5, 2], [15, 5, 1], [15, 5, 0], [40.1, 5, 0]])


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3)], ids=["one object", "several"])
def test_left_and_right_swap_in_just_the_mirrored_samples(shape):
    face = np.broadcast_to(np.float32([[8, 9, 1], [6, 5, 1], [10, 5, 2]]), (40, *shape))
    chain = [gp.FlipLeftRight(), gp.Rotate(180), gp.Elastic(0.01), gp.FlipUpDown(), gp.Rotate90()]
    batch = {"image": noise(40, 16, 16, 1), "keypoints": face}
    moved = augment(chain, batch, keypoint_pairs=[(1, 2)])["keypoints"]
    nose, left, right = np.moveaxis(moved, -2, 0)
    # However the face turns, it must still be one that a camera could have seen.
    assert (np.cross(left - nose, right - nose)[..., 2] > 0).all()
    assert 10 < (left[..., 2] == 2).reshape(40, -1).all(axis=1).sum() < 30


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 2e-4), ("float64", 1e-9)])
def test_coordinates_keep_their_precision_whatever_the_type_of_the_image(dtype, atol):
    point = np.array([[1234.5678901, 1.25, 1]], dtype)
    [moved] = moved_targets([gp.FlipLeftRight(1), gp.Cast("float16")], (2, 3001), keypoints=point)
    assert moved.dtype == dtype
    np.testing.assert_allclose(moved, [[1766.4321099, 1.25, 1]], rtol=0, atol=atol)
