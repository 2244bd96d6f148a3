"""One table of calls, made alike to `tfa_image` and to the real `tfa.image`."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

HEIGHT, WIDTH = 7, 9


@dataclass
class Case:
    """The arrays among `args` are the ones that become graph inputs and get gradients."""

    function: str
    label: str
    args: tuple
    kwargs: dict = field(default_factory=dict)
    tolerance: float = 2e-6  # for floats, as a share of the largest expected value
    off_by_one: bool = False  # integers cut from floats, so the last bit of a sum can show
    gradient: bool = False

    @property
    def id(self):
        return f"{self.function}-{self.label}"

    @property
    def arrays(self):
        return [tf.constant(arg) for arg in self.args if isinstance(arg, np.ndarray)]

    def bind(self, module):
        """The call as a function of its arrays, returning a list of tensors."""

        def call(*arrays):
            given = iter(arrays)
            args = [next(given) if isinstance(arg, np.ndarray) else arg for arg in self.args]
            return tf.nest.flatten(getattr(module, self.function)(*args, **self.kwargs))

        return call

    def run(self, module, wrap=lambda call: call):
        """The outputs, then any gradients, as arrays by name."""
        if "seed" in self.kwargs:
            tf.random.set_seed(11)
        arrays = self.arrays
        with tf.GradientTape() as tape:
            if self.gradient:
                tape.watch(arrays)
            outputs = wrap(self.bind(module))(*arrays)
        results = {f"output{i}": output for i, output in enumerate(outputs)}
        if self.gradient:
            weights = tf.constant(noise(*outputs[0].shape, seed=99), outputs[0].dtype)
            for i, slope in enumerate(tape.gradient(outputs[0], arrays, weights)):
                if slope is not None:
                    results[f"gradient{i}"] = tf.convert_to_tensor(slope)
        if "seed" in self.kwargs:
            tf.random.set_seed(None)
        return {name: value.numpy() for name, value in results.items()}


def noise(*shape, low=0.0, high=1.0, dtype="float32", seed=0):
    # RandomState, unlike Generator, promises the same numbers in every NumPy.
    return np.random.RandomState(seed).uniform(low, high, shape).astype(dtype)


def picture(rank=4, dtype="float32", **options):
    shape = {2: (HEIGHT, WIDTH), 3: (HEIGHT, WIDTH, 3), 4: (2, HEIGHT, WIDTH, 3)}[rank]
    if not dtype.startswith("float"):
        options.setdefault("high", 256)
    return noise(*shape, dtype=dtype, **options)


def f32(*values):
    return np.array(values, np.float32)


CASES = []


def case(function, label, *args, **kwargs):
    names = ("tolerance", "off_by_one", "gradient")
    checks = {name: kwargs.pop(name) for name in names if name in kwargs}
    if isinstance(args[0], np.ndarray) and args[0].dtype == np.float16:
        checks.setdefault("tolerance", 4e-3)
    CASES.append(Case(function, label, args, kwargs, **checks))


# The first case of each function is the one that the slower tests take.
TILT = f32(0.9, 0.2, -0.7, -0.1, 1.1, 0.4, 0.01, -0.02)
TWO_WARPS = np.stack([TILT, f32(1.2, -0.3, 1.1, 0.2, 0.8, -1.3, 0, 0)])
case("transform", "batch", picture(), TWO_WARPS, "bilinear", gradient=True)
case("transform", "resized", picture(2), TILT, output_shape=(4, 11), fill_value=0.5)
for mode in ("reflect", "wrap", "nearest"):
    case("transform", mode, picture(3), TILT * 1.5, "BILINEAR", mode)
for dtype in ("uint8", "int32", "int64", "float16", "float64"):
    case("transform", dtype, picture(2, dtype), TILT, "bilinear", off_by_one=True)
case("rotate", "batch", picture(), f32(0.4, -2), "bilinear", gradient=True, tolerance=1e-5)
case("rotate", "hw", picture(2, "uint8"), 0.7, fill_value=9)
case("rotate", "hwc", picture(3, "uint8"), np.pi / 2, fill_mode="reflect")
case("translate", "batch", picture(), f32([1.5, -2], [0, 0.25]), "bilinear", gradient=True)
case("translate", "hw", picture(2, "uint8"), [2, -1], fill_value=4)
case("translate", "wrap", picture(3, "int32"), [2.5, 3], fill_mode="wrap")
case("translate_xy", "colour", picture(3, "uint8"), f32(2, -1), [10, 20, 30])
case("translate_xy", "float", picture(3), [-1.5, 0.4], 0.5, gradient=True)
for shear in ("shear_x", "shear_y"):
    case(shear, "colour", picture(3, "uint8"), np.array(0.5, "float32"), [10, 20, 30])
    case(shear, "float", picture(3), -0.3, 0.5, gradient=True)
case("angles_to_projective_transforms", "many", f32(0.3, -1, 3), 7.0, 9.0, gradient=True)
case("angles_to_projective_transforms", "one", 0.3, 131, 111)
case("translations_to_projective_transforms", "many", f32([1, 2], [-3, 0.5]), gradient=True)
case("translations_to_projective_transforms", "one", [1, 2])
case("compose_transforms", "three", [TILT, TWO_WARPS, TWO_WARPS[::-1]])
case("compose_transforms", "one", [TILT])

for name in ("mean_filter2d", "gaussian_filter2d", "median_filter2d"):
    cut = name != "median_filter2d"
    case(name, "defaults", picture(), gradient=True)
    case(name, "even", picture(2), (2, 4), padding="symmetric", gradient=True)
    case(name, "uint8", picture(3, "uint8"), 5, off_by_one=cut)
    case(name, "int32", picture(2, "int32", low=-256), 2, off_by_one=cut)
    case(name, "float16", picture(2, "float16"), [1, 3])
    padding = {"padding": "CONSTANT", "constant_values": 0.1}
    case(name, "float64", picture(2, "float64"), (5, 3), **padding, tolerance=1e-12)
case("gaussian_filter2d", "two-sigmas", picture(2), (3, 5), (0.5, 3.0))
case("median_filter2d", "uint16", picture(2, "uint16", high=65536))

BRIGHT, OTHER = picture(3, high=300), picture(3, high=300, seed=1)
case("blend", "tensor-factor", BRIGHT, OTHER, np.array(0.3, "float32"))
for factor in (0.0, 1.0, 1.7, -0.4):
    case("blend", f"tensor-{factor}", BRIGHT[0], OTHER[0], np.array(factor, "float32"))
for factor in (0.0, 0.5, 1.0, 2.5):
    case("blend", f"uint8-{factor}", picture(2, "uint8"), picture(2, "uint8", seed=1), factor)
case("sharpness", "uint8", picture(4, "uint8"), 1.8, off_by_one=True)
case("sharpness", "smooth", picture(3, high=255), 0.0, gradient=True)
case("sharpness", "float", picture(2, high=255), np.array(0.37, "float32"))
case("sharpness", "int32", picture(2, "int32"), 0.5, off_by_one=True)
case("equalize", "uint8", noise(2, 23, 25, 2, low=40, high=90, dtype="uint8"))
case("equalize", "float", noise(23, 25, high=14) ** 2)
case("equalize", "bins", picture(3, "int32", low=2, high=13), 16)
case("equalize", "too-few-pixels", picture(2, "uint8"))
case("equalize", "flat", np.full((23, 25), 7.5))
case("adjust_hsv_in_yiq", "float32", picture(), np.array(0.8, "float32"), 1.3, 0.9)
case("adjust_hsv_in_yiq", "defaults", picture(3))
case("adjust_hsv_in_yiq", "uint8", picture(3, "uint8"), -0.5, 0.4, 0.7, off_by_one=True)
case("adjust_hsv_in_yiq", "wrapping", picture(3, "uint8"), 1.0, 2.0, 1.5, off_by_one=True)
case("adjust_hsv_in_yiq", "float16", picture(3, "float16"), 2.0)
# The add-ons have this gradient only in their Python fallback, which float64 switches on.
case("adjust_hsv_in_yiq", "float64", picture(3, "float64"), 2.0, 0.5, gradient=True)
case("random_hsv_in_yiq", "all", picture(3), 0.9, 0.5, 1.5, 0.7, 1.2, seed=3)
case("random_hsv_in_yiq", "value", picture(3), 0, 0.5, 0.5, 0.7, 1.2, seed=3)

case("cutout", "each", picture(), np.int32([2, 4]), np.int32([[3, 4], [6, 0]]), 0.5)
case("cutout", "defaults", picture(), 4, gradient=True)
case("cutout", "colour", picture(4, "uint8"), (4, 2), (2, 8), [1, 2, 3])
case("cutout", "nothing", picture(4, "uint16"), 0, (2, 2))
STACK = noise(6, HEIGHT, WIDTH, 1, low=1, high=3, dtype="uint8")
case("random_cutout", "fits", STACK, (2, 4), 9, seed=3)
case("random_cutout", "too-tall", STACK, (8, 2), seed=3)

POINTS = noise(2, 20, 2, low=-2, high=10, seed=2)
WHOLE = np.round(POINTS)
for name in ("interpolate_bilinear", "resampler"):
    case(name, "anywhere", picture(), POINTS, gradient=True)
    case(name, "whole", picture(), WHOLE, gradient=True)
    case(name, "float16", picture(4, "float16"), POINTS.astype("float16"))
    case(name, "float64", picture(4, "float64"), POINTS.astype("float64"), tolerance=1e-12)
case("interpolate_bilinear", "xy", picture(), POINTS, "xy")
case("resampler", "grid", picture(), POINTS.reshape(2, 4, 5, 2))
case("resampler", "one-point", picture(), POINTS[:, 1])
FLOW = noise(2, HEIGHT, WIDTH, 2, low=-3, high=3, seed=3)
case("dense_image_warp", "float32", picture(), FLOW, gradient=True)
case("dense_image_warp", "mixed", picture(4, "float16"), FLOW.astype("float64"))

KNOWN, VALUES, WANTED = noise(2, 8, 3, seed=4), noise(2, 8, 2, seed=5), noise(2, 5, 3, seed=6)
SPLINE = [array.astype("float64") for array in (KNOWN, VALUES, WANTED)]
case("interpolate_spline", "float32", KNOWN, VALUES, WANTED, 2, gradient=True, tolerance=2e-4)
for order in (1, 2, 3, 4, 5, 6):
    case("interpolate_spline", f"order{order}", *SPLINE, order, 0.01, gradient=True, tolerance=1e-8)
SOURCE = noise(2, 5, 2, low=1, high=6, seed=7)
DEST = SOURCE + noise(2, 5, 2, low=-0.5, high=0.5, seed=8)
LOOSE = {"tolerance": 5e-4}  # a float32 solve
case("sparse_image_warp", "pinned", picture(), SOURCE, DEST, num_boundary_points=2, **LOOSE)
case("sparse_image_warp", "defaults", picture(), SOURCE, DEST, gradient=True, **LOOSE)
case("sparse_image_warp", "hw", picture(2), SOURCE[:1], DEST[:1], 3, 0.1, 1, **LOOSE)
case("sparse_image_warp", "hwc", picture(3), SOURCE[:1], DEST[:1], 2, 0.0, 3, **LOOSE)

case("connected_components", "int32", noise(3, 13, 11, high=3, dtype="int32"))
case("connected_components", "bool", noise(23, 25) < 0.6)
case("connected_components", "nan", f32([np.nan, np.nan, 0.5], [-0.0, 0.5, 0.5]))
case("connected_components", "blank", np.zeros((2, 3), "uint8"))
HOLES = (noise(2, 13, 11, 2) > 0.03).astype("uint8") * 200
HOLES[1, :, :, 0] = 1
case("euclidean_dist_transform", "batch", HOLES)
case("euclidean_dist_transform", "float16", HOLES[1], tf.float16)
case("euclidean_dist_transform", "float64", HOLES[0, :, :, 0], tf.float64)

FIRST_CASES = list({c.function: c for c in reversed(CASES)}.values())[::-1]
