"""Gathers facts for `doctor`, without importing TensorFlow, which a bad CUDA set-up can crash."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpupipe.base.cuda import libraries
from gpupipe.base.cuda.cudnn import Cudnn, try_loading
from gpupipe.errors import on_k80_lane
from gpupipe.tools.doctor import ptxas as ptxas_search
from gpupipe.tools.doctor.architectures import Code, code_in

Capability = tuple[int, int]

MARK = "gpupipe-doctor "  # starts each line in which the probe reports
_PROBE = (sys.executable, "-m", "gpupipe.tools.doctor.doctor_probe")
_PROBE_SECONDS = 600
_PCI = Path("/sys/bus/pci/devices")
_KERNEL_DRIVER = Path("/proc/driver/nvidia/version")
_EMPTY_KERNEL = ".version 6.0\n.target sm_35\n.address_size 64\n.entry nothing() { ret; }\n"
_NVIDIA, _DISPLAY_CLASS, _K80_DEVICE = "0x10de", "0x03", "0x102d"
# The drivers that run these cards are too old to report a compute capability.
_KEPLER = {"Tesla K80": (3, 7), "Tesla K40": (3, 5), "Tesla K20": (3, 5)}


@dataclass(frozen=True)
class Card:
    name: str
    capability: Capability | None = None
    memory_mib: int | None = None


@dataclass(frozen=True)
class Trial:
    """One engine, or a convolution, run on a device and compared with the CPU's result."""

    name: str
    device: str
    error: str | None = None
    difference: float | None = None  # the largest, in pixel values from 0 to 1
    ops: dict[str, int] = field(default_factory=dict)  # how many ran on each device


@dataclass(frozen=True)
class Facts:
    system: str = "Linux"
    python: str = ""
    driver: str | None = None
    driver_error: str | None = None  # what nvidia-smi said, if it failed
    cards: tuple[Card, ...] = ()  # as the driver sees them, or else the PCI bus
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES
    k80_lane: bool = False  # by what is installed, whether or not it starts
    tensorflow: str | None = None
    start_error: str | None = None
    cuda: int | None = None  # the major version that TensorFlow was built for
    built_for: tuple[str, ...] = ()  # such as "sm_35"; newer builds don't say
    seen: tuple[Card, ...] = ()  # by TensorFlow
    missing_libraries: tuple[str, ...] = ()
    loaded_libraries: tuple[Path, ...] = ()  # the cuBLAS and the cuDNN that TensorFlow took
    trials: tuple[Trial, ...] = ()
    cudnn: Cudnn | None = None
    cudnn_code: tuple[Code, ...] = ()  # of each of its parts that holds any
    ptxas: str | None = None  # the one that TensorFlow takes
    ptxas_error: str | None = None  # the card that it can't compile for, and what it said


def gather() -> Facts:
    driver, driver_error, cards = _ask_driver()
    machine = Facts(
        system=platform.system(),
        python=platform.python_version(),
        driver=driver or _kernel_driver(),
        driver_error=driver_error,
        cards=cards or _cards_on_bus(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        k80_lane=on_k80_lane(),
    )
    return _with_ptxas(_with_cudnn(_with_tensorflow(machine)))


def _with_cudnn(facts: Facts) -> Facts:
    """Without a card TensorFlow loads no cuDNN, and then pip's is tried."""
    cudnn = try_loading(facts.loaded_libraries or libraries.installed())
    if cudnn is None:
        return facts
    parts = cudnn.path.parent.glob(cudnn.path.name.replace("libcudnn", "libcudnn_*"))
    return replace(facts, cudnn=cudnn, cudnn_code=tuple(filter(None, map(code_in, parts))))


def _with_ptxas(facts: Facts) -> Facts:
    """Try the compiler on each card. XLA hides its failure by falling back on the driver's."""
    ptxas = _chosen_ptxas(facts.tensorflow) if facts.seen else None
    if ptxas is None:
        return facts
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "empty.ptx")
        source.write_text(_EMPTY_KERNEL)
        for name, capability in {c.name: c.capability for c in facts.seen if c.capability}.items():
            target = "sm_{}{}".format(*capability)
            code, out, err = _run([ptxas, str(source), "-o", f"{source}.o", f"-arch={target}"], 60)
            if code != 0:
                said = " ".join((out + err).split())[:200] or "it doesn't run"
                return replace(facts, ptxas=ptxas, ptxas_error=f"the {name} ({target}): {said}")
    return replace(facts, ptxas=ptxas)


def _chosen_ptxas(tensorflow: str | None) -> str | None:
    for path in ptxas_search.candidates(tensorflow):
        if not ptxas_search.is_passed_over(tensorflow, _run([path, "--version"], 60)[1]):
            return path
    return None


def _ask_driver() -> tuple[str | None, str | None, tuple[Card, ...]]:
    """The driver's version, any complaint of nvidia-smi's, and the cards."""
    for extra in (",compute_cap", ""):
        query = f"--query-gpu=driver_version,name,memory.total{extra}"
        code, out, err = _run(["nvidia-smi", query, "--format=csv,noheader,nounits"], 60)
        if code == 0:
            break
    else:
        return None, " ".join((out + err).split())[:300] or None, ()
    rows = [[*map(str.strip, row.split(",")), ""] for row in out.splitlines() if row.count(",") > 1]
    cards = (
        Card(name, _capability(name, capability), int(memory) if memory.isdigit() else None)
        for _, name, memory, capability, *_ in rows
    )
    return rows[0][0] if rows else None, None, tuple(cards)


def _capability(name: str, text: str) -> Capability | None:
    if found := re.fullmatch(r"(\d+)\.(\d+)", text):
        return int(found[1]), int(found[2])
    return next((known for prefix, known in _KEPLER.items() if name.startswith(prefix)), None)


def _kernel_driver() -> str | None:
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?", _text(_KERNEL_DRIVER))
    return found[0] if found else None


def _cards_on_bus() -> tuple[Card, ...]:
    cards = []
    for slot in sorted(_PCI.glob("*")):
        if _text(slot / "vendor") == _NVIDIA and _text(slot / "class").startswith(_DISPLAY_CLASS):
            device = _text(slot / "device")
            name = "Tesla K80" if device == _K80_DEVICE else f"NVIDIA device {device}"
            cards.append(Card(name, _capability(name, "")))
    return tuple(cards)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _with_tensorflow(facts: Facts) -> Facts:
    """Run the probe. If a trial crashes it, record that and run it again without that trial."""
    while True:
        # At this level TensorFlow names each library that it failed to load.
        logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
        done = [trial.name for trial in facts.trials]
        code, out, log = _run([*_PROBE, *done], _PROBE_SECONDS, logging)
        missing = re.findall(r"Could not load dynamic library '(?!libnvinfer)([^']+)'", log)
        facts = replace(facts, missing_libraries=tuple(dict.fromkeys(missing)))
        running = None
        for line in out.splitlines():
            if line.startswith(MARK):
                event = json.loads(line.removeprefix(MARK))
                running, facts = event.get("running"), _updated(facts, event)
        if running is None:
            started = facts.tensorflow is not None and (code == 0 or bool(facts.trials))
            return facts if started else replace(facts, start_error=_last_words(code, log))
        facts = _updated(facts, {"trial": running | {"error": _last_words(code, log)}})


def _updated(facts: Facts, event: dict[str, Any]) -> Facts:
    if "build" in event:
        build = event["build"]
        return replace(
            facts,
            tensorflow=build["tensorflow"],
            cuda=_cuda_major(build),
            built_for=tuple(build.get("cuda_compute_capabilities", ())),
        )
    if "seen" in event:
        cards = (Card(name, capability and tuple(capability)) for name, capability in event["seen"])
        return replace(facts, seen=tuple(cards))
    if "loaded" in event:
        return replace(facts, loaded_libraries=tuple(map(Path, event["loaded"])))
    if "trial" in event:
        return replace(facts, trials=(*facts.trials, Trial(**event["trial"])))
    return facts


def _cuda_major(build: dict[str, Any]) -> int | None:
    """The build's major CUDA version. Newer builds give it only in their requirements."""
    if not build.get("is_cuda_build"):
        return None
    try:
        wanted = " ".join(importlib.metadata.requires("tensorflow") or ())
    except importlib.metadata.PackageNotFoundError:
        wanted = ""
    found = re.match(r"(\d\d)\.", build.get("cuda_version", "")) or re.search(r"-cu(\d\d)", wanted)
    return int(found[1]) if found else 12


def _last_words(code: int | None, log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    fatal = [line.partition("] ")[2] for line in lines if re.match(r"(.*: )?F(\d{4})? .*\] ", line)]
    how = "hung" if code is None else f"died of signal {-code}" if code < 0 else "failed"
    return ": ".join([f"the process {how}", *(fatal or lines)[-1:]])[:400]


def _run(
    command: Sequence[str], seconds: float, settings: dict[str, str] | None = None
) -> tuple[int | None, str, str]:
    """The exit status, stdout and stderr. The status is None if it hung or couldn't start."""
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=seconds, env=os.environ | (settings or {})
        )
        code, out, err = done.returncode, done.stdout, done.stderr
    except subprocess.TimeoutExpired as error:
        code, out, err = None, error.stdout or b"", error.stderr or b""
    except OSError:
        return None, "", ""
    return code, out.decode(errors="replace"), err.decode(errors="replace")
