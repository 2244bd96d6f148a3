import json
import os
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import export_stage

JAX_PYTHON = os.environ.get("GPUPIPE_JAX_PYTHON")


@pytest.mark.skipif(not JAX_PYTHON, reason="GPUPIPE_JAX_PYTHON names no Python that has JAX")
@pytest.mark.skipif(tf.__version__.startswith("2.14."), reason="2.14 exports no StableHLO")
def test_jax_runs_the_exported_stage_and_refuses_a_wrong_result(tmp_path):
    export_stage.export(tmp_path, 2)
    runner = os.path.join(os.path.dirname(export_stage.__file__), "run_exported.py")
    command = [JAX_PYTHON, runner, tmp_path]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert summary["max_error"] < 1e-3
    assert summary["images_per_second"].keys() >= {"stage", "copy"}

    arrays = dict(np.load(tmp_path / "arrays.npz"))
    np.savez(tmp_path / "arrays.npz", **arrays | {"key": arrays["key"] + 1})
    assert "wrong by" in subprocess.run(command, capture_output=True, text=True).stderr
