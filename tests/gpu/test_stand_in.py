"""What TensorFlow asks of a GPU when gpupipe runs, as a stand-in driver sees it."""

import json
import subprocess
import sys

import pytest

from gpupipe.tools.doctor import doctor_facts
from gpupipe.tools.doctor.diagnosis import diagnose
from tests.gpu import stand_in
from tests.transforms.test_contract import ALL

WHY_NOT = stand_in.why_not()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(WHY_NOT is not None, reason=WHY_NOT or "")]
IS_K80 = stand_in.CARD == stand_in.K80


CHECKS = {}
KERNELS = ("standard_chain", "every_transform", "under_determinism")


def check(function):
    CHECKS[function.__name__] = function


def on_the_stand_in(script, folder, cards, *arguments):
    variables = stand_in.environment(folder / "log", cards)
    command = [sys.executable, stand_in.HERE / script, *arguments]
    return subprocess.check_output(command, env=variables, timeout=1200, text=True)


def measuring(folder, names):
    """A test for each process, or xdist's workers would each start the same one."""
    on_the_stand_in("measure.py", folder, 5, folder / "measured.json", *names)
    results = json.loads((folder / "measured.json").read_text())

    def measured(name):
        if "error" in results[name]:
            pytest.fail(results[name]["error"], pytrace=False)
        return results[name]

    return measured


# Bytes of a batch of 12: its uint8 pixels, and one int64 for each sample.
PIXELS, NUMBER = 12 * 32 * 32 * 3, 12 * 8
KINDS = ("arrays", "memory", "disk", "jpegs", "echo")
# For each way to run: its calls into TensorFlow, its uploads and their bytes, for one step. The
# loader sends label, index, key and weight, and the others only what they read.
COUNTS = {
    # Small batches that need no decoding go up four at a time.
    **{f"loader from {kind}": (1, 0.5, PIXELS + 4 * NUMBER) for kind in KINDS[:3]},
    **{f"loader from {kind}": (1, 2, PIXELS + 4 * NUMBER) for kind in KINDS[3:]},
    "loader from device": (1, 0, 0),
    **{f"fit from {kind}": (1, 2, PIXELS + 2 * NUMBER) for kind in KINDS},
    "fit from device": (1, 0, 0),
    # The second call is the consumer's own, for the dataset's next element.
    **{f"dataset from {kind}": (2, 2, PIXELS + 2 * NUMBER) for kind in KINDS},
    "dataset from device": (2, 1, 3 * NUMBER),
    # Here TensorFlow uploads, one entry at a time.
    **{f"host_dataset from {kind}": (1, 3, PIXELS + 2 * NUMBER) for kind in KINDS},
    "host_dataset from device": (1, 3, 3 * NUMBER),
    **{f"input_fn from {kind}": (1, 5, PIXELS + 3.5 * NUMBER) for kind in KINDS},
    "input_fn from device": (1, 5, 4.5 * NUMBER),
}
OTHER_COUNTS = {
    "readme_iterated": (1, 2, PIXELS + 3 * NUMBER),
    "readme_in_fit": (1, 2, PIXELS + 2 * NUMBER),
    "readme_in_a_custom_loop": (2, 2, PIXELS + 3 * NUMBER),
    "augmented_on_the_host": (1, 2, 4 * PIXELS + 2 * NUMBER),
    "augmented_on_the_host_in_fit": (1, 2, 4 * PIXELS + NUMBER),
    "cache_auto_while_it_fills": (1, 2, PIXELS + 5 * NUMBER),  # a crop's windows are an entry
    "cache_auto_once_on_the_device": (1, 0, 0),
    "cache_on_half_a_card": (1, 0, 0),
    "three_steps_in_a_call": (1 / 3, 2, PIXELS + 2 * NUMBER),
    "three_steps_in_a_call_on_the_device": (1 / 3, 0, 0),
    # Only a compiled function can return int32 on a GPU. Others need an op to rename its type.
    "masks_iterated": (2, 3, PIXELS * 7 / 3 + 3 * NUMBER),
    "masks_on_the_device_without_xla": (2, 0, 0),
    "masks_on_the_device": (1, 0, 0),
    "masks_in_fit": (1, 3, PIXELS * 7 / 3 + 2 * NUMBER),
    "masks_that_fit_does_not_read": (1, 2, PIXELS + 2 * NUMBER),
    "masks_on_the_device_in_fit": (1, 0, 0),
}
FOUR_CARDS = {
    "four_cards_in_fit": (1, 8, PIXELS + 2 * NUMBER),
    "four_cards_three_steps_in_a_call": (1 / 3, 8, PIXELS + 2 * NUMBER),
    "four_cards_on_the_device": (1, 0, 0),
    "four_cards_three_steps_in_a_call_on_the_device": (1 / 3, 0, 0),
    "four_cards_in_a_custom_loop": (1, 16, PIXELS + 3 * NUMBER),
}


def assert_counts(seen, expected):
    # Reading ahead moves a batch or a block across the ends of the window.
    assert (seen["calls"], seen["uploads"], seen["bytes"]) == pytest.approx(expected, rel=0.15)
    assert all(seen.get("entries", {}).values())  # they lie on the GPU
    assert seen["pageable uploads"] == seen["uploads among kernels"] == seen["syncs"] == 0
    assert seen["ahead"] is not False


def test_each_consumer_from_each_cache(tmp_path, subtests):
    measured = measuring(tmp_path, [*COUNTS, "copied_once"])
    for name, expected in COUNTS.items():
        with subtests.test(name):
            assert_counts(seen := measured(name), expected)
            # A dataset's elements live on the host, and a strategy asks if its data has ended.
            back = {"dataset": 4 * PIXELS + NUMBER, "input_fn": 8}.get(name.split()[0], 0)
            assert seen["bytes back"] == pytest.approx(back, rel=0.15)
    assert all(measured("copied_once").values()), measured("copied_once")


def test_other_ways_to_run(tmp_path, subtests):
    others = ["autotune", *["readme_in_an_estimator"] * IS_K80, "cards_with_a_context"]
    measured = measuring(tmp_path, [*OTHER_COUNTS, *FOUR_CARDS, *others])
    for name, expected in OTHER_COUNTS.items():
        with subtests.test(name):
            assert_counts(seen := measured(name), expected)
            assert seen["bytes back"] == seen["largest peer copy"] == 0
    for name, expected in FOUR_CARDS.items():
        with subtests.test(name):
            assert_counts(seen := measured(name), expected)
            assert seen["cards with pixels"] == [1, 2, 3, 4] * bool(expected[1])
            # Only the model's three gradients, and single numbers for its metrics.
            assert seen["largest peer copy"] <= 12 and seen["largest download"] <= 8
    assert measured("cards_with_a_context") == [1, 2, 3, 4]  # a hidden card gets none
    assert {"device", "engine"} <= set(measured("autotune")["best"])
    assert "input_wait" in measured("readme_in_fit")["logs"]
    if IS_K80:  # the other lane has no tf.estimator
        seen = measured("readme_in_an_estimator")
        assert (seen["uploads"], seen["bytes"]) == pytest.approx((3, PIXELS + 2 * NUMBER), rel=0.15)
        assert seen["largest download"] <= 8  # its loss and its step
        assert seen["pageable uploads"] == seen["uploads among kernels"] == 0


def test_a_cache_leaves_a_model_its_room(tmp_path):
    """Megabytes that the loaders hold on a card of 500. The images take 28, and their masks 38."""
    held = json.loads(on_the_stand_in("card_cache.py", tmp_path, 1))
    assert held["passes_before_the_model"] == [0, 0]
    assert held["a_model_that_may_grow"] == 0
    assert held["two_loaders_beside_a_model"] == [0, 28, 0]  # one copy, and no more is sent
    assert held["a_failed_upload"] == [128, 0]  # all the batches came
    moved = {when: megabytes // 28 for when, megabytes in held["under_keras"].items()}
    assert moved == {"evaluated": 0, "one epoch": 0, "another": 1, "a new model": 0}


def test_the_kernels(tmp_path, subtests):
    measured = measuring(tmp_path, KERNELS)
    for name, function in CHECKS.items():
        with subtests.test(name):
            function(measured)


@check
def the_standard_chain_is_one_pass_over_the_pixels(measured):
    seen = measured("standard_chain")["xla"]
    assert (seen["image-sized kernels"], seen["copies"]) == (1, 0)
    assert seen["kernels"] <= 8 and seen["spare bytes"] < 10**6


@check
def the_graph_engine_launches_under_60_kernels(measured):
    seen = measured("standard_chain")["graph"]
    assert 0 < seen["kernels"] < 60 and seen["copies"] == 0


@check
def every_transform_compiles_without_a_loop_over_pixels(measured):
    seen = measured("every_transform")
    assert seen["transforms"] == len(ALL) and seen["modules"] == ["assembled"]
    # A loop would be thousands of launches, or a copy back of its condition.
    assert 0 < seen["kernels"] < 10 * len(ALL) and seen["copies"] == 0


@check
def determinism_brings_no_loop_over_pixels(measured):
    seen = measured("under_determinism")
    assert 0 < seen["kernels"] < 60 and seen["copies"] == 0
    assert seen["spare bytes"] < 8 * 64 * 64 * 3 * 64  # nothing holds a pixel's 256 comparisons


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """What `doctor` finds, where the given shell scripts come first on the PATH."""

    def examine(card, cards, trials=(), **scripts):
        variables = stand_in.environment(tmp_path / "log", cards, card)
        for name, value in (variables | {"PATH": f"{tmp_path}:{variables['PATH']}"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, text in scripts.items():
            (tmp_path / name.replace("_", "-")).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name.replace("_", "-")).chmod(0o755)
        left_out = {"xla", "graph", "convolution"} - {*trials}  # they take most of the time
        monkeypatch.setattr(doctor_facts, "_PROBE", (*doctor_facts._PROBE, *left_out))
        facts = doctor_facts.gather()
        return facts, {problem.kind: problem for problem in diagnose(facts)}

    return examine


LISTS_A_K80 = 'echo "470.256.02, Tesla K80, 11441"'


@pytest.mark.skipif(IS_K80, reason="the current lane's")
def test_doctor_sends_a_k80_to_its_lane(doctor):
    facts, problems = doctor(stand_in.K80, 1, nvidia_smi=LISTS_A_K80)
    assert facts.start_error is None and list(problems) == ["old-card"]
    assert ".[k80-cuda]" in problems["old-card"].remedy


@pytest.mark.skipif(not IS_K80, reason="the K80 lane's")
def test_doctor_finds_a_ptxas_that_has_dropped_the_card(doctor, tmp_path):
    cuda_13 = """case "$*" in *--version*) echo "Cuda compilation tools, release 13.0, V13.0.88";;
    *) echo "ptxas fatal   : Value 'sm_37' is not defined for option 'gpu-name'" >&2; exit 255;;
    esac"""
    facts, problems = doctor(stand_in.K80, 1, ["xla"], nvidia_smi=LISTS_A_K80, ptxas=cuda_13)
    assert [trial.ops.keys() for trial in facts.trials] == [{"GPU:0"}]
    assert f"{tmp_path}/ptxas comes first" in problems["wrong-compiler"].problem
    assert 'PATH="$NVCC/bin:$PATH"' in problems["wrong-compiler"].remedy


def test_doctor_accepts_the_lanes_own_ptxas(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in.environment(tmp_path / "log")["PATH"])

    def error_for(capability):
        facts = doctor_facts.Facts(seen=(doctor_facts.Card("card", capability),))
        return doctor_facts._with_ptxas(facts).ptxas_error

    assert error_for(divmod(stand_in.CARD.capability, 10)) is None
    assert "not defined" in error_for((12, 0) if IS_K80 else (3, 7))


@pytest.mark.skipif(not IS_K80, reason="the K80 lane's")
def test_doctor_names_a_driver_that_is_too_new(doctor, tmp_path, monkeypatch):
    """Such a driver lists no card, so only the PCI bus shows the K80."""
    (tmp_path / "slot").mkdir()
    for name, text in ("vendor", "0x10de"), ("device", "0x102d"), ("class", "0x030200"):
        (tmp_path / "slot" / name).write_text(text)
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15")
    monkeypatch.setattr(doctor_facts, "_PCI", tmp_path)
    monkeypatch.setattr(doctor_facts, "_KERNEL_DRIVER", tmp_path / "version")
    _, problems = doctor(stand_in.K80, 0, nvidia_smi="echo No devices were found; exit 6")
    assert list(problems) == ["new-driver"]
    assert "nvidia-driver-470" in problems["new-driver"].remedy
