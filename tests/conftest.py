import fnmatch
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

_PLAIN_PAGES = ("caching", "detection", "everyday", "images", "scans", "shards", "tuning")

# Markers for whole groups of tests, as globs of their ids below tests/. A test that matches none,
# and has no marker of its own, runs in `make quick` and on both lanes.
GROUPS = {
    "slow": [
        "training/*",
        "combinations/*",
        "compat/test_tfa_image.py*",
        "cli/test_commands.py*",
        "cli/test_process.py*",
        "decoding/test_decode.py::test_a_random_crop*",
        "decoding/test_decode.py::test_pngsuite*",
        "decoding/test_decode.py::test_sixteen_bits*",
        "decoding/test_plain_jpeg.py::test_it_gives_the_full*",
        "decoding/test_annotations.py*",
        "device/test_gpu_kernels.py*",
        "device/test_annotations.py*",
        "device/test_engines.py::test_the_engines_agree*",
        "docs/*::test_examples_run*",
        "host/test_service.py*",
        "host/test_bad_data.py*",
        "host/test_blocks.py*",
        "host/test_auto_cache.py*",
        "host/test_cached_crops.py*",
        "host/test_changed_shards.py::test_a_live_loader*",
        "host/test_echo.py::test_each_sample_comes*",
        "host/test_cache.py::test_files_are_decoded_once*",
        "host/test_cache.py::test_a_file_that_was_away*",
        "host/test_cache.py::test_a_damaged_store*",
        "plan/test_state.py::test_every_position_resumes*",
        "plan/test_state.py::test_a_change_is_refused*",
        "plan/test_state.py::test_speed_settings_may_change*",
        "sources/shards/*::test_streams_interleave*",
        "tools/test_check.py::test_it_finds_exactly*",
        "tools/test_doctor.py::test_a_trial_sees*",
        "transforms/test_policies.py*",
        "tuning/test_autotune.py*",
        "tuning/test_consumers.py*",
        "test_exported.py*",
        "test_notebooks.py::test_it_runs*",
        "*::test_engines_agree*",
        "*::*compiled*",
        "*::*xla*",
        "*::*new_process*",
        "*::*_real_*",
        "*::test_damage_is_never_silent*",
        "*::test_every_way_of_installing*",
    ],
    "one_lane": [
        "base/test_machine.py*",
        "docs/*::test_links*",
        "installs/test_architectures.py*",
        "sources/detection/*",
        "sources/files/test_csv.py*",
        "sources/test_selection.py*",
        "tools/test_sample.py*",
        "tuning/test_measure.py*",
        "tuning/test_search.py*",
        "test_notebooks.py*",
        # These run TensorFlow, but only ops that other tests run on both lanes.
        "cli/test_commands.py*",
        "cli/test_process.py*",
        "decoding/test_labels_of_files.py*",
        "decoding/test_shorter.py*",
        "decoding/test_annotations.py::test_boxes_and_keypoints*",
        *(f"docs/*::test_examples_run?{page}.md?" for page in _PLAIN_PAGES),
        "host/test_auto_cache.py::test_the_batches_are_the_same*dataset*",
        "host/test_bad_data.py::test_the_error_names_the_file_whichever*",
        "host/test_blocks.py::test_every_end*",
        "host/test_cache.py*",
        "host/test_cached_crops.py*",
        "host/test_pairs_and_bands.py*",
        "host/test_patches.py::test_patches_of_mixed_sizes*",
        "host/test_patches.py::test_turned_jpegs*",
        "plan/test_state.py::test_a_change_is_refused*",
        "plan/test_state.py::test_every_position_resumes*",
        "plan/test_state.py::test_speed_settings_may_change*",
        "show/*",
        "test_package.py*",
        "tools/test_check.py*",
        "training/test_learning.py*",
        "tuning/test_autotune.py*",
    ],
}


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, patterns in GROUPS.items():
            if any(fnmatch.fnmatchcase(item.nodeid, f"tests/{each}") for each in patterns):
                item.add_marker(marker)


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
