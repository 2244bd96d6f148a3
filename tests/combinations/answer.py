"""Images whose pixels say which sample and which place they are, and what a batch must hold.

Red counts x, green counts y, and blue is the sample's number. A ramp stays a ramp under any
resample, so each delivered image tells which window of its source it shows. All else is worked out
from that window in NumPy.
"""

import numpy as np

COUNT, HEIGHT, WIDTH, CLASSES = 13, 24, 32, 3
MASK_FILL, CROP_SHARE = 9, 1 / 3  # which makes a random window 16 × 16
SIZES = {
    "no decode": (HEIGHT, WIDTH),
    "stretch": (12, 12),
    "crop": (12, 12),
    "pad": (16, 16),
    "random crop": (12, 12),
    "patch": (12, 12),
}
# Each fit's window: its extent in source pixels, and unless it is random its corner, as x and y.
WINDOWS = {
    "no decode": ((WIDTH, HEIGHT), (0, 0)),
    "stretch": ((WIDTH, HEIGHT), (0, 0)),
    "crop": ((HEIGHT, HEIGHT), (4, 0)),
    "pad": ((WIDTH, WIDTH), (0, -4)),
    "random crop": ((16, 16), None),
    "patch": ((12, 12), None),
}
PER_PIXEL = np.array([8, 10])  # levels of red and green
BLUER = 20
RANGES = [(0, 255), (0, 255), (-BLUER, 255 - BLUER)]


def blue_of(number):
    return 20 + 16 * number


def picture(number, scale=1):
    y, x = (np.mgrid[: HEIGHT * scale, : WIDTH * scale] + 0.5) / scale
    ramps = np.stack([x, y], -1) * PER_PIXEL
    return np.dstack([ramps, np.full_like(x, blue_of(number))]).round().astype(np.uint8)


def classes_at(number, x, y):
    return ((x // 8 + 2 * (y // 8) + number) % 5).astype(np.uint8)


def mask(number):
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return classes_at(number, x, y)


def box(number):
    """So large that some of it is in every window."""
    return np.float32([3 + number % 3, 2 + number % 2, 27, 21])


def check_row(recipe, row):
    """One augmented image with all that came with it. Gives its window's corner."""
    number, size = int(row["index"]), np.array(SIZES[recipe.fit][::-1])
    if recipe.colour:
        row = row | {
            k: (np.moveaxis(row[k], 0, -1) + 1) / 2 for k in row.keys() & {"image", "target"}
        }
    levels = row["image"].astype(np.float64) * 255
    assert levels.shape == (*SIZES[recipe.fit], 3)
    seen_by_map = levels[..., 0].mean()
    content = slice(2, -2) if recipe.fit == "pad" else slice(None)
    if recipe.map:
        levels[..., 2] = 255 - levels[..., 2]
    if recipe.cached_map:
        levels[..., 1] = 255 - levels[..., 1]

    extent, corner = WINDOWS[recipe.fit]
    step = np.array(extent) / size
    flips_y = levels[4, 6, 1] > levels[-5, 6, 1]

    def places(scale=1):
        """Each pixel's centre within the window, before the flips."""
        y, x = (np.mgrid[: size[1] * scale, : size[0] * scale] + 0.5) / scale
        return np.stack([size[0] - x, size[1] - y if flips_y else y], -1) * step

    if corner is None:
        found = (levels[..., :2] / PER_PIXEL - places())[2:-2, 2:-2].mean(axis=(0, 1))
        corner = found.round()
        assert (corner >= 0).all() and (corner + extent <= (WIDTH, HEIGHT)).all(), corner
    slack = 7 if recipe.cache == "quality" else 3.5  # levels
    slack += 8 * (recipe.decoding == "nearest")  # half a pixel, and again behind a cache

    bluer = BLUER * (recipe.decoding == "value_range")

    def assert_shows(values, scale=1, bluer=bluer):
        expected = np.dstack([(corner + places(scale)) * PER_PIXEL, np.zeros(values.shape[:2])])
        expected[..., 2] = blue_of(number) + bluer
        inner = slice(3 * scale, -3 * scale) if recipe.fit == "pad" else slice(scale, -scale)
        np.testing.assert_allclose(
            values[inner, scale:-scale], expected[inner, scale:-scale], atol=slack
        )

    assert_shows(levels)
    assert row["label"] == number % CLASSES if recipe.source != "coco" else "label" not in row
    if recipe.map:
        assert abs(row["mean_red"] - seen_by_map) < 0.01
    if recipe.cached_map:
        is_whole = WINDOWS[recipe.fit][1] is None
        brightest = picture(number)[..., 0].max() if is_whole else levels[..., 0].max()
        assert abs(row["brightest_red"] - brightest) <= slack
    if recipe.target:
        is_unit = recipe.colour or (recipe.source == "files" and recipe.target != "from a map")
        assert row["target"].dtype == (np.float32 if is_unit else np.uint8)
        scale = 2 if recipe.target == "twice the size" else 1
        assert row["target"].shape == (size[1] * scale, size[0] * scale, 3)
        values = 255 - row["target"].astype(np.float64) * (255 if is_unit else 1)
        if recipe.target == "from a map" and recipe.map and recipe.cached_map:
            values[..., 1] = 255 - values[..., 1]
        # A file like its image gets the same range, and is inverted. An array keeps its values.
        stored = -bluer * (recipe.source == "files")
        assert_shows(values, scale, bluer if recipe.target == "from a map" else stored)
    if recipe.mask:
        x, y = np.moveaxis(corner + places(), -1, 0)
        reach = 1.5 if recipe.fit == "random crop" else 0.01  # a cache resamples it twice
        is_clear = (np.abs((x + 4) % 8 - 4) > reach) & (np.abs((y + 4) % 8 - 4) > reach)
        expected = np.full(x.shape, MASK_FILL)
        expected[content] = classes_at(number, x, y)[content]
        assert is_clear.sum() > 20
        np.testing.assert_array_equal(row["mask"][is_clear], expected[is_clear])
    if recipe.boxes:
        edges = ((box(number).reshape(2, 2) - corner) / step).clip(0, size)
        edges = np.sort(np.where([True, flips_y], size - edges, edges), axis=0)
        # Sampled twice at the nearest pixel, the ramps tell the corner only to within one.
        is_rough = recipe.decoding == "nearest" and recipe.fit == "random crop" and recipe.cache
        reach = 0.02 + bool(is_rough) / step[0]
        np.testing.assert_allclose(row["boxes"], [edges.ravel()], atol=reach)
        assert row["box_labels"] == [number % 2]
    return (*corner, flips_y)
