"""Run in a new install: every CUDA library loads, and has code for every card that TensorFlow has.

The stand-in GPU replaces these libraries, so nothing else tests them without a card.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from gpupipe.base.cuda import cudnn, libraries
from gpupipe.errors import on_k80_lane
from gpupipe.tools.doctor import doctor_facts, repairs
from gpupipe.tools.doctor.architectures import code_in
from gpupipe.tools.doctor.doctor_facts import Card, Facts

CARDS = {
    "K40": (3, 5),
    "K80": (3, 7),
    "M40": (5, 2),
    "P100": (6, 0),
    "GTX 1080": (6, 1),
    "V100": (7, 0),
    "T4": (7, 5),
    "A100": (8, 0),
    "RTX 3090": (8, 6),
    "RTX 4090": (8, 9),
    "H100": (9, 0),
    "B200": (10, 0),
    "B300": (10, 3),
    "RTX 5090": (12, 0),
    "GB10": (12, 1),
}
NEWEST_FOR_CUDA_11 = (9, 0)
# They hold code too, but serve profilers, FFTW's callers and NVSHMEM's, which a model is none of.
NOT_FOR_MODELS = ("libcupti", "libcheckpoint", "libcufftw", "libnvshmem")
LOAD = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
COMPILE = """
import ctypes, sys
nvrtc, program = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void f() {}", b"f.cu", 0, None, None)
if status := nvrtc.nvrtcCompileProgram(program, 0, None):
    sys.exit(f"NVRTC's status is {status}")
"""


def failure(code: str, library: Path) -> str | None:
    done = subprocess.run([sys.executable, "-c", code, library], capture_output=True, text=True)
    return (done.stderr.splitlines() or ["it died"])[-1] if done.returncode else None


def library_faults(nvidia: Path, cards: list[Card]) -> Iterator[str]:
    for library in sorted({path.resolve() for path in nvidia.glob("*/lib/lib*.so*")}):
        error, code = failure(LOAD, library), code_in(library)
        is_for_models = not library.name.startswith(NOT_FOR_MODELS)
        needs_driver = error is not None and "libcuda.so.1" in error
        state = "needs the driver" if needs_driver else "FAILS" if error else "loads"
        print(f"{library.name:40} {state:17} {code}".rstrip())
        if error and not needs_driver:
            yield f"{library.name} doesn't load: {error}"
        unserved = [card.name for card in cards if not code.runs_on(card.capability)]
        if code and is_for_models and unserved:
            yield f"{library.name} holds no code for: {', '.join(unserved)}"


def cudnn_faults(nvidia: Path) -> Iterator[str]:
    # A program may load cuDNN before cuBLAS, though TensorFlow doesn't.
    for order in libraries.installed(), libraries.installed()[::-1]:
        tried = cudnn.try_loading(order)
        if tried is None or tried.last_words or not tried.version:
            yield f"cuDNN doesn't load its parts: {tried}"
    if not any(map(code_in, nvidia.glob("cudnn/lib/libcudnn_*"))):
        yield "No code was found in cuDNN. Has the format of its files changed?"
    if error := failure(COMPILE, nvidia / "cudnn" / "lib" / "libnvrtc.so"):
        yield f"cuDNN's NVRTC doesn't compile: {error}"


def compiler_faults(cards: list[Card]) -> Iterator[str]:
    facts = doctor_facts._with_ptxas(Facts(tensorflow=version("tensorflow"), seen=tuple(cards)))
    print(f"TensorFlow takes {facts.ptxas}")
    if facts.ptxas is None or facts.ptxas_error:
        yield f"ptxas doesn't compile for {facts.ptxas_error or 'any card'}"


def main() -> str | None:
    nvidia = libraries.pip_folder()
    if nvidia is None:
        return "There are no CUDA libraries beside TensorFlow."
    wheel = code_in(nvidia.parent / "tensorflow" / "libtensorflow_cc.so.2")
    cards = [
        Card(name, capability)
        for name, capability in CARDS.items()
        if wheel.runs_on(capability) and not (on_k80_lane() and capability > NEWEST_FOR_CUDA_11)
    ]
    if not cards:
        return "No code was found in TensorFlow. Has the format of its files changed?"
    print(f"TensorFlow {version('tensorflow')} holds {wheel}")
    print("Checking for:", ", ".join(card.name for card in cards))
    faults = [*library_faults(nvidia, cards), *cudnn_faults(nvidia), *compiler_faults(cards)]
    faults += [f"{link.path} is still missing" for link in repairs.missing_links()]
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
