import collections
import fnmatch
import gc
import importlib.util
import itertools
import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if not os.environ.get("EVERY_TEST"):
    # On Intel processors oneDNN rewrites every small graph, which takes a third of the tests' time.
    # The stand-in GPU's tests turn it on again.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import hypothesis
import pytest
import tensorflow as tf
from hypothesis.internal.conjecture import providers

gc.set_threshold(50_000)  # tracing makes objects by the million, and each collection walks them
if not os.environ.get("EVERY_TEST") and not importlib.util.find_spec("tensorflow_addons"):
    # Optimising graphs that run only a few times takes a seventh of the tests' time. It stays on in
    # the K80 lane, and in every test that starts a process.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
# Several logical CPUs stand in for accelerators, so that placement and replicas can be tested.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
if jax := sys.modules.get("jax"):  # which TensorFlow imports where it is installed
    jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants that it finds in our source, so any edit would reseed it.
providers._get_local_constants = lambda: providers._local_constants

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"

# Left out of `make quick`, as globs of their ids below tests/.
SLOW = [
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
    "decoding/test_as_drawn.py*",
    "device/test_gpu_kernels.py*",
    "device/test_annotations.py*",
    "device/test_engines.py::test_the_engines_agree*",
    "docs/*::test_examples_run*",
    "docs/test_porting.py::test_a_recipe*",
    "docs/test_docstrings.py::test_its_example*",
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
    "plan/test_corrected_defaults.py*",
    "plan/test_state.py::test_every_position_resumes*",
    "plan/test_state.py::test_a_change_is_refused*",
    "plan/test_state.py::test_speed_settings_may_change*",
    "sources/shards/*::test_streams_interleave*",
    "tools/test_check.py::test_it_finds_exactly*",
    "tools/test_doctor.py::test_a_trial_sees*",
    "transforms/test_policies.py*",
    "tuning/test_autotune.py*",
    "tuning/test_consumers.py*",
    "tuning/test_dataset_tuning.py*",
    "tuning/test_diagnosis.py*",
    "tools/test_compare.py*",
    "test_exported.py*",
    "test_notebooks.py::test_it_runs*",
    "*::test_engines_agree*",
    "*::*compiled*",
    "*::*xla*",
    "*::*new_process*",
    "*::*_real_*",
    "*::test_damage_is_never_silent*",
    "*::test_every_way_of_installing*",
]
# What can differ on the K80 lane: Keras 2, the older kernels, XLA and tf.data, and placement. The
# number says that every nth case of a test runs there. The first glob that matches counts, and a
# test that matches none runs on the current lane alone, unless it is marked `k80`.
ON_BOTH_LANES = {
    "base/*": 1,
    "combinations/*": 49,
    "compat/*": 1,
    "decoding/test_as_drawn.py::*png*": 1,
    "decoding/test_as_drawn.py::*half_turn*": 3,
    "decoding/test_decode.py*": 3,
    "decoding/test_fallback.py*": 1,
    "decoding/test_jpeg.py*": 1,
    "decoding/test_like_tensorflow.py*": 2,
    "decoding/test_measured_values.py*": 2,
    "decoding/test_plain_jpeg.py*": 3,
    "docs/test_porting.py::test_a_row*": 1,
    "decoding/test_tiff.py*": 1,
    "device/*": 3,
    **{
        f"docs/*::test_examples_run?{page}.md?": 1
        for page in ("guides/custom-loops", "guides/port")
    },
    "gpu/test_stand_in.py::test_other_ways_to_run": 0,
    "gpu/test_stand_in.py::test_a_cache_leaves*": 0,
    "gpu/*": 1,
    "host/test_blocks.py::test_batches_draws*": 4,
    "host/test_positions.py::*dataset*": 1,
    "host/test_positive_patches.py::*exact_share*": 2,
    "host/test_whole_images.py::test_a_disk_holds*": 1,
    "installs/*": 1,
    "plan/test_identity.py*": 1,
    "sources/shards/*": 2,
    "sources/test_dataset.py*": 1,
    "test_exit.py*": 1,
    "test_loader.py*": 1,
    "tools/test_doctor.py*": 1,
    "training/test_layer.py::*seed*": 1,
    "training/test_jax.py*": 0,
    "training/test_learning.py*": 0,
    "training/test_distribute.py*": 7,
    "training/*::test_two_worker_processes*": 0,
    "training/test_step_calls.py::test_a_file_that_fails*": 0,
    "training/test_step_calls.py*": 7,
    "training/*": 3,
    "transforms/*": 2,
    "tuning/test_consumers.py*": 1,
    "tuning/test_dataset_tuning.py::*made_again*": 1,
    "tuning/test_diagnosis.py*": 2,
    "tools/test_compare.py::*any_form*": 1,
}
# What `make test` leaves to `EVERY_TEST=1`, to end within half an hour on two slow cores. Every nth
# case of a test stays, and with 0 none does.
THINNED = {
    "combinations/*": 7,
    "gpu/test_stand_in.py::test_other_ways_to_run": 0,
    "gpu/test_stand_in.py::test_a_cache_leaves*": 0,
    "host/test_whole_images.py::test_a_cached_map_changes_no_window*": 0,
    "host/test_patches.py::test_each_echo_and_view*": 0,
    "training/*::test_two_worker_processes*": 0,
    "training/test_step_calls.py::test_seeded_dropout*": 0,
    "decoding/test_plain_jpeg.py::test_it_gives_the_full*": 2,
    "host/test_auto_cache.py*": 2,
    "plan/test_state.py*": 2,
    "training/test_[df]*": 2,
    "transforms/test_contract.py*": 2,
    "host/test_bad_data.py::*whichever_crop*": 0,
    "host/test_blocks.py*": 2,
    "host/test_cached_crops.py*": 2,
    "host/test_echo.py*": 2,
    "host/test_patches.py*": 2,
    "test_notebooks.py::test_it_runs*": 0,
    "training/test_step_calls.py*": 2,
}


def matches(item, glob):
    return fnmatch.fnmatchcase(item.nodeid, f"tests/{glob}")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(itertools.count)
    for item in items:
        if any(matches(item, glob) for glob in SLOW):
            item.add_marker("slow")
        nth = next((n for glob, n in ON_BOTH_LANES.items() if matches(item, glob)), 0)
        is_chosen = nth and next(cases[item.nodeid.partition("[")[0]]) % nth == 0
        if not (is_chosen or item.get_closest_marker("k80")):
            item.add_marker("one_lane")
        for glob, nth in THINNED.items():
            test = glob, item.nodeid.partition("[")[0]
            if matches(item, glob) and (not nth or next(cases[test]) % nth):
                item.add_marker("thorough")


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
