"""The programs for a GPU and their checker. Only a few run here, and all in `bench-exported`."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.export_stage import exported
from benchmarks.exported import comparing, folder
from benchmarks.exported.cases import TOLERANCE, checked_cases
from benchmarks.exported.folder import LARGE_STORE, STANDARD
from gpupipe.transforms.catalogue import BUILT_IN

JAX_PYTHON = os.environ.get("GPUPIPE_JAX_PYTHON")
needs_jax = pytest.mark.skipif(not JAX_PYTHON, reason="GPUPIPE_JAX_PYTHON names no Python with JAX")
pytestmark = pytest.mark.skipif(
    tf.__version__.startswith("2.14."), reason="2.14 exports no StableHLO"
)

RIGHT = {
    "image": np.random.default_rng(0).uniform(0, 1, (2, 8, 8, 3)).astype(np.float32),
    "mask": np.tile(np.arange(8, dtype=np.uint8), (2, 8, 1)),
    "box_labels": np.array([[0, 1], [2, -1]]),
}


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in checked_cases()}


def run(path):
    command = [JAX_PYTHON, "-m", "benchmarks.run_exported", path]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


def changed(name, place, value):
    result = RIGHT | {name: RIGHT[name].copy()}
    result[name][place] = value
    return result


def test_every_transform_has_a_program_and_geometry_has_its_targets(cases):
    assert BUILT_IN.keys() - cases.keys() == set()
    for name, kind in BUILT_IN.items():
        case = cases[name]
        assert [type(transform) for transform in case.stage.transforms] == [kind]
        assert case.tolerance == TOLERANCE
        if case.stage.warps():
            assert case.batch.keys() >= {"mask", "boxes", "keypoints", "target"}


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        # float16 keeps as many digits as TF32.
        (RIGHT | {"image": np.float32(np.float16(RIGHT["image"]))}, "image is wrong in"),
        (changed("image", (1, 7, 7, 2), np.nan), "image is wrong in 1 of 384"),
        (changed("mask", (0, 3, 3), 6), "mask is wrong in 1 of 128"),
        (RIGHT | {"mask": np.maximum(RIGHT["mask"], 1) - 1}, "mask is wrong in 112 of 128"),
        (changed("box_labels", (0, 0), 1), "box_labels is wrong in 1 of 4"),
        (RIGHT | {"image": RIGHT["image"][:1]}, "image is (1, 8, 8, 3)"),
        (RIGHT | {"mask": np.int32(RIGHT["mask"])}, "of int32, not"),
        ({"image": RIGHT["image"]}, "gives ['image'], not"),
    ],
)
def test_a_wrong_result_is_a_fault(result, fault):
    assert comparing.faults(RIGHT, RIGHT, TOLERANCE) == []
    [found] = comparing.faults(result, RIGHT, TOLERANCE)
    assert fault in found


@needs_jax
def test_jax_passes_right_programs_and_names_wrong_ones(cases, tmp_path):
    few = [cases["Rotate"], cases[LARGE_STORE], replace(cases[STANDARD], rows=4)]
    rotate, store, standard = map(exported, few)
    folder.write(tmp_path, [rotate, store, standard])
    done = run(tmp_path)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["checked"], summary["wrong"]) == (3, {})
    assert summary["large_store"]["bytes"] > 10 * cases[LARGE_STORE].stored["image"].nbytes
    assert summary["bytes_moved"] == 4 * (256 * 256 * 3 + 8 + 224 * 224 * 3 * 4)
    assert summary["microseconds"].keys() >= {"stage", "copy"}

    wrong = [
        replace(rotate, text=rotate.text.replace("stablehlo.cosine", "stablehlo.sine")),
        replace(store, name="other rows", given=store.given | {"rows": store.given["rows"] // 2}),
        replace(standard, text="no program"),
    ]
    folder.write(tmp_path, [*wrong, store])
    done = run(tmp_path)
    summary = json.loads(done.stdout)
    assert done.returncode == 1
    assert summary["wrong"].keys() == {"Rotate", "other rows", STANDARD}
    assert {fault.split()[0] for fault in summary["wrong"]["Rotate"]} >= {"image", "mask", "boxes"}
    assert "Wrong: other rows: image is wrong" in done.stderr
    assert "microseconds" not in summary


@needs_jax
def test_a_folder_with_nothing_to_check_does_not_pass(tmp_path):
    folder.write(tmp_path, [])
    done = run(tmp_path)
    assert done.returncode == 2
    assert "no program to check" in done.stderr
