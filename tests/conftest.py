import gc
import importlib.util
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import pytest
import tensorflow as tf
from hypothesis.internal.conjecture import providers

gc.set_threshold(50_000)  # tracing makes objects by the million, and each collection walks them
# Several logical CPUs stand in for accelerators, so that placement and replicas can be tested.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants that it finds in our source, so any edit would reseed it.
providers._get_local_constants = lambda: providers._local_constants

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("no GPU")
    if item.get_closest_marker("k80") and not importlib.util.find_spec("tensorflow_addons"):
        pytest.skip("needs the K80 lane")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real public files that may lie beside the checkout."""
    if not REAL_DATA.is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return REAL_DATA


@pytest.fixture(scope="session", autouse=True)
def _session_cache_folder(tmp_path_factory):
    """Fixtures of a wider scope must not write to the user's own cache either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUPIPE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GPUPIPE_CACHE_DIR", str(folder))
    return folder
