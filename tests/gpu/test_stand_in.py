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


def check(function):
    CHECKS[function.__name__] = function


def test_what_the_driver_sees(tmp_path, subtests):
    """One test for all the checks below, or xdist's workers would wait for each other's process."""
    path = tmp_path / "measured.json"
    variables = stand_in.environment(tmp_path / "log", cards=5)
    command = [sys.executable, stand_in.HERE / "measure.py", path]
    subprocess.run(command, env=variables, check=True, timeout=1200)
    results = json.loads(path.read_text())

    def measured(name):
        if "error" in results[name]:
            pytest.fail(results[name]["error"], pytrace=False)
        return results[name]

    for name in UPLOADS:
        with subtests.test(name):
            each_entry_goes_up_once_and_nothing_comes_back(measured(name), *UPLOADS[name])
    for name, function in CHECKS.items():
        with subtests.test(name):
            function(measured)


# Each way to run, with its uploads in a step, and how many of those are pixels. A batch's entries
# are image, label, index and key, and `gp.fit` uploads only those that it uses.
UPLOADS = {
    "readme_iterated": (4, 1),
    "readme_in_fit": (3, 1),
    "readme_in_a_custom_loop": (4, 1),
    "from_arrays": (4, 1),
    "augmented_on_the_host": (3, 1),
    "augmented_on_the_host_in_fit": (2, 1),
    "cache_in_memory": (4, 1),
    "cache_on_disk": (4, 1),
    "cache_auto_while_it_fills": (5, 1),  # under a random crop, whose windows are an entry
    "cache_auto_once_on_the_device": (5, 0),
    "cache_of_jpegs": (4, 1),
    "echoed_and_padded": (5, 1),
    "cache_on_the_device": (4, 0),
    "cache_on_half_a_card": (4, 0),
    "masks_iterated": (5, 2),
    "masks_in_fit": (3, 2),
}


def assert_overlaps_the_steps(seen):
    assert seen["pageable uploads"] == seen["uploads among kernels"] == 0
    assert seen["ahead"] is not False


def each_entry_goes_up_once_and_nothing_comes_back(seen, uploads, pixel_uploads):
    assert (seen["uploads"], seen["pixel uploads"]) == (uploads, pixel_uploads)
    assert seen["downloads"] == seen["syncs"] == 0
    assert all(seen.get("entries", {}).values())  # they lie on the GPU
    assert_overlaps_the_steps(seen)


def an_estimator_reads_back_only_its_loss_and_step(measured):
    seen = measured("readme_in_an_estimator")
    assert (seen["uploads"], seen["pixel uploads"]) == (3, 1)
    assert seen["largest download"] <= 8
    assert_overlaps_the_steps(seen)


if IS_K80:  # the other lane has no tf.estimator
    check(an_estimator_reads_back_only_its_loss_and_step)


@check
def each_replicas_pixels_go_straight_to_its_card(measured):
    for seen in map(measured, ["four_cards_in_fit", "four_cards_in_a_custom_loop"]):
        assert (seen["pixel uploads"], seen["cards with pixels"]) == (4, [1, 2, 3, 4])
        assert seen["largest peer copy"] <= 12  # the model's three gradients
        assert seen["largest download"] <= 8 and seen["syncs"] == 0
        assert_overlaps_the_steps(seen)


@check
def a_hidden_card_gets_no_context(measured):
    assert measured("cards_with_a_context") == [1, 2, 3, 4]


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


@check
def the_tuner_and_the_monitor_run(measured):
    assert {"device", "engine"} <= set(measured("autotune")["best"])
    assert "input_wait" in measured("readme_in_fit")["logs"]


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
