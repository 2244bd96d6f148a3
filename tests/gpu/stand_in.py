"""Runs Python while TensorFlow sees GPUs that aren't there. See docs/stand-in-gpu.md.

python -m tests.gpu.stand_in [--cards N] SCRIPT [ARGUMENTS]
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import filelock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    driver: str


K80, A100 = Card("Tesla K80", 37, "470.256.02"), Card("NVIDIA A100", 80, "575.57.08")
VERSION = importlib.metadata.version("tensorflow")
CARD = K80 if VERSION.startswith("2.14.") else A100

_PTXAS = "nvidia-cuda-nvcc-cu11==11.8.89" if CARD == K80 else "nvidia-cuda-nvcc-cu12==12.9.86"
_TENSORFLOW = Path(importlib.util.find_spec("tensorflow").origin).parent
_INCLUDE = _TENSORFLOW / "include/third_party/gpus/cuda/include"
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h")
_NOT_IN_HEADERS = (
    *("__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary", "__cudaRegisterVar"),
    *("cudnnSetStream", "cudnnDestroy", "nvmlInit_v2", "nvmlShutdown"),
)
_LIBRARIES = {
    "cuda": ["1"],
    "nvidia-ml": ["1"],
    "cudart": ["11.0", "12"],
    "cublas": ["11", "12"],
    "cublasLt": ["11", "12"],
    "cufft": ["10", "11"],
    "cusolver": ["11"],
    "cusparse": ["11", "12"],
    "cudnn": ["8", "9"],
}
# CUDA graphs would hide the launches, and autotuning would time kernels that don't run.
_XLA_FLAGS = (
    "--xla_gpu_graph_level=0"
    if CARD == K80
    else "--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0"
)
# The code never runs, so it needn't be fast. XLA still fuses and plans memory as usual.
_SOONER = (
    "--xla_gpu_disable_gpuasm_optimizations=true --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true"
)


def why_not() -> str | None:
    """Why the stand-in can't be built here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the stand-in GPU needs Linux on x86-64"
    if not (_INCLUDE / "cuda.h").exists():
        return "the stand-in GPU needs a TensorFlow wheel with CUDA's headers"
    if not (shutil.which("g++") and shutil.which("gcc")):
        return "the stand-in GPU needs a compiler: install g++"
    return None


def built() -> Path:
    """The folder of the libraries and of ptxas, which is filled on first use."""
    sources = b"".join((HERE / name).read_bytes() for name in ("driver.cc", "stand_in.py"))
    folder = ROOT / "build" / "stand-in" / f"{VERSION}-{hashlib.sha256(sources).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "done").exists():
            _build(folder)
            (folder / "done").touch()
    return folder


def _build(folder: Path) -> None:
    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    # A function that driver.cc leaves out does nothing, and succeeds.
    declared = " ".join((_INCLUDE / name).read_text() for name in _HEADERS)
    names = {*re.findall(r"\bcu(?:da|blas)?[A-Z]\w+", declared), *_NOT_IN_HEADERS}
    aliases = (f'int {name}() __attribute__((weak, alias("succeed")));\n' for name in names)
    (folder / "rest.c").write_text("int succeed() { return 0; }\n" + "".join(aliases))
    run("gcc", "-fPIC", "-c", "rest.c")
    linking = ("-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", "driver.so")
    run("g++", "-w", f"-I{_INCLUDE}", HERE / "driver.cc", "rest.o", *linking)
    for name, versions in _LIBRARIES.items():
        for version in versions:
            run("ln", "-sf", "driver.so", f"lib{name}.so.{version}")
    # Not into the environment: CUDA 11's and 12's packages overwrite each other.
    uv = (sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable)
    run(*uv, "--no-deps", "--target", "site", _PTXAS)


def environment(log: Path, cards: int = 1, card: Card = CARD) -> dict[str, str]:
    """The variables under which a new process sees the cards, and logs their use to `log`."""
    folder = built()
    nvcc = folder / "site/nvidia/cuda_nvcc"
    log.touch()
    inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    return inherited | {
        "STAND_IN_LOG": str(log),
        "STAND_IN_CARDS": str(cards),
        "STAND_IN_NAME": card.name,
        "STAND_IN_CAPABILITY": str(card.capability),
        "STAND_IN_DRIVER": card.driver,
        # On by default on newer Intel CPUs only. Pinning is harder with it, so default to it.
        "TF_ENABLE_ONEDNN_OPTS": os.environ.get("STAND_IN_ONEDNN", "1"),
        "LD_LIBRARY_PATH": str(folder),
        "PATH": f"{nvcc}/bin{os.pathsep}{os.defpath}",
        "PYTHONPATH": str(ROOT),
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={nvcc} {_XLA_FLAGS} {_SOONER}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a script on stand-in GPUs.")
    parser.add_argument("--cards", type=int, default=1, choices=range(9))
    parser.add_argument("script", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if reason := why_not():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as scratch:
        variables = environment(Path(scratch, "log"), given.cards)
        sys.exit(subprocess.run([sys.executable, *given.script], env=variables).returncode)
