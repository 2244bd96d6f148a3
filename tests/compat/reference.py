"""What the real add-ons return for each case, kept in a file for the lane that can't import them.

After changing cases.py, record it again on the K80 lane: python -m tests.compat.reference
"""

import functools
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.compat.cases import CASES

PATH = Path(__file__).with_name("reference.npz")
VERSION = 1


def addons():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the end-of-life notice
        import tensorflow_addons as tfa
    return tfa


def run_addons(case):
    tfa = addons()
    # One fallback to Python turns the compiled ops off for good, and cases must not affect others.
    tfa.options.enable_custom_kernel()
    tf.config.run_functions_eagerly(True)  # tracing each call would take most of the tests' time
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return case.run(tfa.image)
    finally:
        tf.config.run_functions_eagerly(False)


@functools.cache
def recorded():
    """Each case's arrays by name, by the case's id."""
    results = {}
    with np.load(PATH) as arrays:
        assert arrays["version"] == VERSION
        for key in set(arrays) - {"version"}:
            case, name = key.split(":")
            results.setdefault(case, {})[name] = arrays[key]
    return results


def assert_agrees(case, actual, expected):
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if want.dtype.kind == "f":
            # The distance transform's stand-in for infinity must not loosen the test.
            scale = np.abs(want[np.abs(want) < 255]).max()
            slack = {"rtol": case.tolerance, "atol": case.tolerance * scale}
            np.testing.assert_allclose(got, want, **slack, equal_nan=False, err_msg=name)
        else:
            errors = np.abs(got.astype(np.int64) - want)
            assert errors.max() <= case.off_by_one, name
            assert errors.mean() < 0.05, name


if __name__ == "__main__":
    results = {f"{c.id}:{name}": value for c in CASES for name, value in run_addons(c).items()}
    np.savez_compressed(PATH, version=VERSION, **results)
