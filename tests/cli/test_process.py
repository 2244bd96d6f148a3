"""What only a real process shows: its imports, and its file descriptors."""

import json
import os
import subprocess
import sys

import pytest

from gpupipe.cli.chatter import without_chatter

CHATTER = b"""\
WARNING: All log messages before absl::InitializeLog() is called are written to STDERR
I0000 00:00:1700000000.314571    5357 cpu_feature_guard.cc:227] This TensorFlow binary is optimized
To enable the following instructions: AVX2 FMA, in other operations, rebuild TensorFlow
E0000 00:00:1700000000.258469 2104 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)
=== Source Location Trace: ===
external/xla/xla/stream_executor/cuda/cuda_status.cc:50

2024-01-31 06:05:25.545475: E xla/cuda_dnn.cc:9342] Unable to register cuDNN factory: Attempting
2024-01-31 06:08:14.293880: W tf2tensorrt/py_utils.cc:38] TF-TRT Warning: Could not find TensorRT
"""
REAL = [
    b"2024-01-31 06:08:14.293880: W gpu_device.cc:2211] Cannot dlopen some GPU libraries.\n",
    b"E0000 00:00:1700000000.2 21 cuda_platform.cc:57] failed call to cuInit: CUDA_ERROR_UNKNOWN\n"
    b"=== Source Location Trace: ===\n",
    b"F0000 00:00:1700000000.2    21 op.cc:57] Check failed: OP_REQUIRES failed\n",
    b"Segmentation fault \xff\n",
]


def python(*arguments, **options):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, **options
    )


@pytest.mark.parametrize("real", REAL)
def test_only_chatter_is_dropped(real):
    lines = (CHATTER + real + CHATTER).splitlines(keepends=True)
    assert b"".join(without_chatter(lines)) == real


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "gpupipe", "bench", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "--compare" in done.stdout
    assert "typer" in imported and imported.isdisjoint({"tensorflow", "numpy", "PIL"})


def test_the_last_words_of_a_process_that_dies_get_through():
    done = python(
        "-c",
        "import os; from gpupipe.cli import streams\n"
        "with streams.without_chatter(): os.write(2, b'Check failed'); os._exit(134)",
    )
    assert (done.returncode, done.stderr) == (134, "Check failed")


def test_stdout_is_one_object_and_stderr_only_what_matters(photos, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import os, gpupipe as gp\n"
        "print('from Python'); os.write(1, b'native 1\\n'); os.write(2, b'native 2\\n')\n"
        "data = gp.from_folder('photos')\n"
    )
    done = python("-m", "gpupipe", "check", "noisy.py:data", "--json", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["samples"]) == (0, 8)
    assert sorted(done.stderr.splitlines()) == ["from Python", "native 1", "native 2"]
