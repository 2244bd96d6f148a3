"""`doctor --fix` and `build()`, beside a small cuDNN that aborts as the real one does."""

import errno
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import gpupipe as gp
from gpupipe.base.cuda import guard, libraries
from gpupipe.cli.app import run
from gpupipe.tools.doctor import doctor_facts, repairs

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc"
)

# It seeks a name that no real CUDA on this machine could offer.
CUDNN = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
size_t cudnnGetVersion() { return 8700; }
int cudnnCnnInferVersionCheck() {
    if (dlopen("libnvrtc-builtins.so.11.test", RTLD_NOW)) return 0;
    fprintf(stderr, "Could not load library. Error: %s", dlerror());
    abort();
}
"""


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, "-Wl,-rpath,$ORIGIN", *flags]
    subprocess.run([*command, "-ldl"], input=source, text=True, check=True)


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    """NVIDIA's packages, as pip leaves them in a new environment on the K80 lane."""
    home = tmp_path / "venv"
    folder = home / "lib" / "nvidia"
    compile_library(folder / "cudnn/lib/libcudnn.so.8", CUDNN)
    for name in "libnvrtc.so.11.2", "libnvrtc-builtins.so.11.test", "libnvrtc.so.12":
        compile_library(folder / "cuda_nvrtc/lib" / name, "")
    for each in folder / "cublas/lib", folder / "cuda_nvcc/bin", home / "bin":
        each.mkdir(parents=True)
    (folder / "cuda_nvcc/bin/ptxas").touch()
    monkeypatch.setattr(libraries, "pip_folder", lambda: folder)
    monkeypatch.setattr(repairs, "on_k80_lane", lambda: True)
    monkeypatch.setattr(repairs, "sys", SimpleNamespace(prefix=str(home), base_prefix="/usr"))
    monkeypatch.setitem(sysconfig.get_config_vars(), "base", str(home))
    return folder


@pytest.fixture
def doctor(capsys, monkeypatch):
    """The command's exit code, kinds of problem and JSON, without the engines' slow trials."""
    monkeypatch.setattr(doctor_facts, "_ask_driver", lambda: (None, None, ()))
    monkeypatch.setattr(doctor_facts, "_cards_on_bus", tuple)
    monkeypatch.setattr(doctor_facts, "_with_tensorflow", lambda facts: facts)

    def command(*options):
        code = run(["doctor", "--json", *options])
        said = json.loads(capsys.readouterr().out)
        return code, [problem["kind"] for problem in said["problems"]], said

    return command


def links_below(folder):
    return {
        str(p.relative_to(folder)): p.resolve().name for p in folder.rglob("*") if p.is_symlink()
    }


def test_fix_repairs_what_doctor_finds_and_is_safe_to_repeat(nvidia, doctor):
    home = nvidia.parents[1]
    code, kinds, said = doctor()
    assert (code, kinds, said["cudnn"], links_below(home)) == (1, ["cudnn-aborts"], "8.7.0", {})
    assert "libnvrtc" in said["problems"][0]["problem"]

    code, kinds, said = doctor("--fix")
    links = links_below(home)
    assert (code, kinds) == (0, [])
    assert {os.path.relpath(each["path"], home) for each in said["repairs"]} == links.keys()
    for user in "cudnn", "cublas":
        assert links[f"lib/nvidia/{user}/lib/libnvrtc.so"] == "libnvrtc.so.11.2"
    assert links["bin/ptxas"] == "ptxas"

    assert doctor("--fix")[2]["repairs"] == [] and links_below(home) == links
    moved = home.rename(home.with_name("moved"))
    assert all((moved / link).exists() for link in links)


def test_the_current_lanes_cudnn_gets_cuda_12s_nvrtc(nvidia, monkeypatch):
    monkeypatch.setattr(repairs, "on_k80_lane", lambda: False)
    targets = {link.path: link.target.name for link in repairs.missing_links()}
    assert targets[nvidia / "cudnn/lib/libnvrtc.so.12"] == "libnvrtc.so.12"
    assert "libnvrtc.so.11.2" not in targets.values()


def test_fix_replaces_a_dead_link_but_no_file(nvidia, doctor):
    own, dead = nvidia.parents[1] / "bin/ptxas", nvidia / "cudnn/lib/libnvrtc.so"
    own.write_text("mine")
    dead.symlink_to("gone")
    doctor("--fix")
    assert own.read_text() == "mine" and dead.exists()


def test_a_systems_python_gets_no_ptxas_among_its_commands(nvidia):
    repairs.sys.base_prefix = repairs.sys.prefix
    assert {link.path.parent.name for link in repairs.missing_links()} == {"lib"}


def test_fix_says_that_an_environment_is_read_only(nvidia, doctor, monkeypatch):
    def refuse(*_):  # Permissions wouldn't stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "symlink_to", refuse)
    code, kinds, said = doctor("--fix")
    assert (code, kinds, said["repairs"]) == (1, ["read-only", "cudnn-aborts"], [])
    assert "Read-only file system" in said["problems"][0]["problem"]


def test_fix_leaves_another_environments_packages_alone(nvidia, doctor, tmp_path):
    repairs.sys.prefix = str(tmp_path / "other")
    assert "outside this Python environment" in doctor("--fix")[2]["problems"][0]["problem"]
    assert links_below(tmp_path) == {}


@pytest.fixture
def build():
    guard.check_cuda.cache_clear()
    yield gp.from_arrays(np.zeros((2, 4, 4, 3), np.uint8)).batch(2).options(engine="graph").build
    guard.check_cuda.cache_clear()


def test_build_refuses_a_cudnn_that_would_abort_until_it_is_fixed(
    nvidia, doctor, build, monkeypatch
):
    config = SimpleNamespace(get_visible_devices=lambda kind: ["a card"])
    monkeypatch.setattr(guard, "tf", SimpleNamespace(config=config))
    monkeypatch.setattr(libraries, "loaded", libraries.installed)
    with pytest.raises(RuntimeError, match=r"(?s)libnvrtc.*cuda\]\" && gpupipe doctor --fix"):
        build()
    doctor("--fix")
    assert len(next(iter(build()))["image"]) == 2


@pytest.mark.parametrize("cards", [0, 1])
def test_build_warns_of_a_card_that_tensorflow_passed_over(build, monkeypatch, recwarn, cards):
    def count(pointer):
        pointer._obj.value = cards
        return 0

    if tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow sees a GPU")
    monkeypatch.setattr(libraries, "if_loaded", lambda _: SimpleNamespace(cuDeviceGetCount=count))
    build(), build()
    assert sum("gpupipe doctor --fix" in str(each.message) for each in recwarn) == cards


def test_a_loaded_library_is_found_by_the_link_that_it_came_through(tmp_path):
    compile_library(tmp_path / "store" / "file", CUDNN, "-Wl,-soname,libcudnn.so.8")
    (link := tmp_path / "libcudnn.so.8").symlink_to("store/file")
    script = (
        "import ctypes, sys; from gpupipe.base.cuda.libraries import loaded\n"
        "assert loaded() == []; kept = ctypes.CDLL(sys.argv[1]); print(*loaded())"
    )
    root = Path(gp.__file__).parents[1]
    said = subprocess.check_output([sys.executable, "-c", script, link], cwd=root, text=True)
    assert said.strip() == str(link)
