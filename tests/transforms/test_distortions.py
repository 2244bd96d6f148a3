import numpy as np
import pytest
from scipy import ndimage, stats

import gpupipe as gp
from tests.transforms.running import change, copies, run

HEIGHT, WIDTH = 48, 64
# Each pixel holds its own x and y, so a result shows where it looked.
PLACES = np.float32(np.mgrid[:HEIGHT, :WIDTH][::-1].transpose(1, 2, 0)[None] + 0.5)


def with_points(points, count):
    keypoints = np.float32([[[x, y, 1] for x, y in points]])
    return {"image": copies(PLACES, count), "keypoints": copies(keypoints, count)}


def test_perspective_pulls_each_corner_in_on_its_own():
    corners = np.array([(0, 0), (WIDTH, 0), (WIDTH, HEIGHT), (0, HEIGHT)])
    moved = run([gp.Perspective(0.6)], with_points(corners, 300))["keypoints"][..., :2]
    pulls = ((moved - corners) / ((WIDTH / 2, HEIGHT / 2) - corners)).reshape(-1, 8)
    assert stats.kstest(pulls.ravel(), "uniform", (0, 0.6)).pvalue > 0.01
    assert np.abs(np.corrcoef(pulls.T) - np.eye(8)).max() < 0.2


@pytest.mark.parametrize(
    "chain",
    [
        [gp.Perspective(0.6)],
        [gp.Elastic(0.0625)],
        [gp.Rotate(20), gp.Elastic(p=0.5), gp.Perspective(0.3), gp.Elastic(0.1, spacing=0.5)],
    ],
    ids=["perspective", "elastic", "chain"],
)
def test_keypoints_go_where_their_pixels_go(chain):
    points = np.random.default_rng(0).uniform((18, 16), (46, 32), (20, 2))
    result = run(chain, with_points(points, 8))
    assert np.abs(result["keypoints"][..., :2] - points).max() > 2
    for image, moved in zip(result["image"], result["keypoints"], strict=True):
        where = moved[:, 1::-1].T - 0.5
        shown = [ndimage.map_coordinates(image[..., n], where, order=1) for n in (0, 1)]
        np.testing.assert_allclose(np.transpose(shown), points, atol=0.15)


def test_elastic_reaches_its_amount_and_never_folds():
    looked = change(copies(PLACES, 100), gp.Elastic(0.0625), fill="edge")[:, 4:-4, 4:-4]
    shifts = looked - PLACES[:, 4:-4, 4:-4]
    assert 2.9 < np.abs(shifts).max() <= 0.0625 * HEIGHT
    assert abs(np.corrcoef(shifts.reshape(-1, 2).T)[0, 1]) < 0.1
    down, across = np.gradient(looked, axis=(1, 2))
    assert (across[..., 0] * down[..., 1] - across[..., 1] * down[..., 0]).min() > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp.Perspective(0.7), "from 0 to 0.6"),
        (lambda: gp.Elastic(50), "fraction of the size"),
        (lambda: gp.Elastic(0.1), "spacing=0.4 or more, or amount=0.0625 or less"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
