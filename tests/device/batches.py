"""Small batches, and what is needed to judge them without the library's own geometry."""

import numpy as np
from scipy import ndimage

import gpupipe as gp

ENGINES = ["xla", "graph"]
SCIPY_MODES = {"constant": "grid-constant", "reflect": "reflect", "edge": "nearest"}


def noise(count=3, height=13, width=18, channels=3, dtype="uint8"):
    """The hardest picture to resample: any misplacement shows at full contrast."""
    values = np.random.default_rng(0).random((count, height, width, channels))
    white = np.iinfo(dtype).max + 1 if np.dtype(dtype).kind == "u" else 1
    return (values * white).astype(dtype)


def unit(image):
    return image / np.iinfo(image.dtype).max if image.dtype.kind == "u" else image.astype(float)


def augment(transforms, batch, seed=0, engine="graph", **options):
    """NumPy in and out. The graph engine is the default because it compiles nothing."""
    batch = batch if isinstance(batch, dict) else {"image": batch}
    result = gp.Augmenter(*transforms, engine=engine, **options)(batch, seed=seed)
    return {name: np.asarray(value) for name, value in result.items()}


def affine(linear=((1, 0), (0, 1)), shift=(0, 0)):
    return np.array([[*linear[0], shift[0]], [*linear[1], shift[1]], [0, 0, 1]], float)


def centred(linear, height, width):
    centre = np.array([width, height]) / 2
    return affine(shift=centre) @ affine(linear) @ affine(shift=-centre)


def turn(degrees):
    """Counter-clockwise on a screen, whose y points down."""
    unit_x = np.exp(-1j * np.radians(degrees))
    unit_y = unit_x * 1j
    return [[unit_x.real, unit_y.real], [unit_x.imag, unit_y.imag]]


def scipy_warp(image, matrix, size, fill="constant", value=0.0):
    """One `[height, width, channels]` image, moved by `matrix` in edge coordinates."""
    y, x = np.indices(size) + 0.5
    x, y, depth = np.tensordot(np.linalg.inv(matrix), [x, y, np.ones(size)], 1)
    places = [y / depth - 0.5, x / depth - 0.5]
    values = np.broadcast_to(value, image.shape[-1])
    planes = [
        ndimage.map_coordinates(plane, places, order=1, mode=SCIPY_MODES[fill], cval=cval)
        for plane, cval in zip(np.moveaxis(unit(image), -1, 0), values, strict=True)
    ]
    return np.stack(planes, -1)


def corners_after(transforms, count, height, width, seed=0):
    """Where each sample's corners go, clockwise from the top left: `[count, 4, 2]`."""
    corners = [[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]]
    batch = {
        "image": np.zeros((count, height, width, 1), np.uint8),
        "keypoints": np.tile(np.float64(corners), (count, 1, 1)),
    }
    return augment(transforms, batch, seed)["keypoints"][..., :2]
