import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tensorflow as tf

from gpupipe.base.cuda.cudnn import Cudnn
from gpupipe.tools.doctor import doctor_facts, doctor_probe, ptxas
from gpupipe.tools.doctor.architectures import Code
from gpupipe.tools.doctor.diagnosis import diagnose, passes
from gpupipe.tools.doctor.doctor_facts import Card, Facts, Trial

K80, T4 = Card("Tesla K80", (3, 7), 11441), Card("Tesla T4", (7, 5), 15360)
M40, P100 = Card("Tesla M40", (5, 2)), Card("Tesla P100", (6, 0))
CURRENT = {"tensorflow": "2.20.0", "cuda": 12, "built_for": ()}
OLD = {"tensorflow": "2.14.1", "cuda": 11, "built_for": ("sm_35", "sm_50", "compute_80")}


def trials(device="GPU:0", **changed):
    names = ("xla", "graph", "convolution")[: 2 + device.startswith("GPU")]
    fine = {name: Trial(name, device, None, 1e-6, {device: 5}) for name in names}
    return tuple(replace(fine[name], **changed.get(name, {})) for name in names)


def unseen(machine, **changes):
    return replace(machine, seen=(), trials=trials("CPU:0"), **changes)


def failing(machine, **errors):
    return replace(machine, trials=trials(**{k: {"error": v} for k, v in errors.items()}))


GOOD_K80 = Facts(driver="470.256.02", cards=(K80, K80), seen=(K80, K80), trials=trials(), **OLD)
GOOD_T4 = Facts(driver="550.54.15", cards=(T4,), seen=(T4,), trials=trials(), **CURRENT)
LAPTOP = Facts(trials=trials("CPU:0"), missing_libraries=("libcuda.so.1",), **CURRENT)
V100 = Card("Tesla V100", (7, 0))
GOOD_V100 = replace(GOOD_T4, driver="580.65.06", cards=(V100,), seen=(V100,))
CUDNN = Cudnn(Path("lib/libcudnn.so.9"), "9.29.0")
ABORTING = replace(CUDNN, last_words="libnvrtc.so: cannot open shared object file")
# As in cuDNN 9.29, of whose parts only one still has code for the older cards.
CUDNN_CODE = tuple(Code(frozenset(sm), frozenset({120})) for sm in ({60, 70, 75, 80}, {75, 80}))


def on_bus(*devices, **changes):
    """A machine whose driver lists no card."""
    cards = tuple(Card(f"NVIDIA device {device:#06x}") for device in devices)
    return unseen(GOOD_T4, cards=cards, **changes)


IGNORED = {"driver": "590.48.01", "driver_error": "No devices were found"}
HEALTHY = {
    "a V100 on its last driver": GOOD_V100,
    "a T4 on a later driver": replace(GOOD_T4, driver="590.48.01"),
    "a T4 with the newest cuDNN": replace(GOOD_T4, cudnn=CUDNN, cudnn_code=CUDNN_CODE),
    "a K80 on its lane": GOOD_K80,
    "a K80 that works on driver 450": replace(GOOD_K80, driver="450.203.08"),
    "a T4": GOOD_T4,
    "a P100": replace(GOOD_T4, cards=(P100,), seen=(P100,)),
    "an M40 on the K80 lane": replace(GOOD_K80, cards=(M40,), seen=(M40,)),
    "no GPU": LAPTOP,
    "a job that was given one of two cards": replace(GOOD_K80, seen=(K80,), visible_devices="1"),
}
# Each machine, the kinds of its problems, and a part of the first remedy.
AILING = {
    "a K80 under a current TensorFlow": (
        unseen(GOOD_K80, missing_libraries=("libcudart.so.12",), **CURRENT),
        ["old-card"],
        'pip install ".[k80-cuda]"\ngpupipe doctor --fix',
    ),
    "a K80 that a current TensorFlow lists but can't run": (
        failing(replace(GOOD_K80, **CURRENT), xla="no kernel image", graph="no kernel image"),
        ["old-card"],
        ".[k80-cuda]",
    ),
    "a card of capability 5.2, below the current wheel's kernels": (
        replace(GOOD_T4, cards=(M40,), seen=(M40,)),
        ["old-card"],
        ".[k80-cuda]",
    ),
    "a K80 whose trials pass on the driver's compiler": (
        replace(GOOD_K80, ptxas="/usr/bin/ptxas", ptxas_error="the Tesla K80"),
        ["wrong-compiler"],
        'PATH="$NVCC/bin:$PATH"',
    ),
    "a K80 with no driver": (unseen(GOOD_K80, driver=None), ["no-driver"], "nvidia-driver-470"),
    "a K80 with everything new": (
        unseen(GOOD_K80, driver="550.54.15", driver_error="No devices were found", **CURRENT),
        ["new-driver", "old-card"],
        "driver 470",
    ),
    "a K80 whose cuDNN fails on driver 450": (
        failing(replace(GOOD_K80, driver="450.203.08"), convolution="DNN library is not found"),
        ["old-driver", "no-cudnn"],
        "driver 470",
    ),
    "a K80 with too new a cuDNN": (
        failing(GOOD_K80, convolution="No algorithm worked"),
        ["no-cudnn"],
        "install 8.7",
    ),
    "a K80 without CUDA's libraries": (
        unseen(GOOD_K80, missing_libraries=("libcudnn.so.8",)),
        ["missing-library"],
        ".[k80-cuda]",
    ),
    "a K80 without libdevice": (
        failing(GOOD_K80, xla="libdevice not found at ./libdevice.10.bc"),
        ["no-compiler"],
        'options(engine="graph") works',
    ),
    "a T4 without ptxas": (
        failing(GOOD_T4, xla="Failed to launch ptxas", graph="JIT compilation failed"),
        ["no-compiler", "no-compiler"],
        "--xla_gpu_cuda_data_dir=",
    ),
    "a T4 without CUDA's libraries": (
        unseen(GOOD_T4, missing_libraries=("libcublas.so.12",)),
        ["missing-library"],
        'pip install ".[cuda]"',
    ),
    "a container without the driver's library": (
        unseen(GOOD_T4, missing_libraries=("libcuda.so.1",)),
        ["missing-library"],
        "--gpus all",
    ),
    "a T4 on an old driver": (unseen(GOOD_T4, driver="470.82"), ["old-driver"], "525 or newer"),
    "a driver updated since boot": (
        unseen(GOOD_T4, driver_error="Driver/library version mismatch"),
        ["broken-driver"],
        "Reboot",
    ),
    "hidden cards": (unseen(GOOD_T4, visible_devices=""), ["hidden"], "unset CUDA_VISIBLE"),
    "a card that isn't there": (unseen(GOOD_T4, visible_devices="3"), ["hidden"], "nvidia-smi -L"),
    "unseen for no known reason": (unseen(GOOD_T4), ["unseen"], "/dev/nvidia0"),
    "a CPU build": (
        unseen(GOOD_T4, cuda=None),
        ["cpu-build"],
        'uninstall tensorflow tensorflow-cpu\npip install ".[cuda]"',
    ),
    "Windows": (unseen(GOOD_T4, cuda=None, system="Windows"), ["cpu-build"], "WSL"),
    "a full card": (failing(GOOD_T4, graph="CUDA_ERROR_OUT_OF_MEMORY"), ["busy"], "nvidia-smi"),
    "a result of NaN": (
        replace(GOOD_T4, trials=trials(xla={"difference": float("nan")})),
        ["wrong-result"],
        'engine="graph"',
    ),
    "an op on the host": (
        replace(GOOD_T4, trials=trials(graph={"ops": {"GPU:0": 9, "CPU:0": 1}})),
        ["wrong-device"],
        'engine="xla"',
    ),
    "a K80 lane that was given NumPy 2": (
        Facts(start_error="_ARRAY_API not found", k80_lane=True),
        ["no-start"],
        'pip install ".[k80]"',
    ),
    "a NumPy that is too new": (
        Facts(start_error="'builtin_function_or_method' object has no attribute '_tf_api_names'"),
        ["no-start"],
        "NumPy is too new",
    ),
    "a V100 with no driver": (on_bus(0x1DB4, driver=None), ["no-driver"], "driver-580"),
    "a V100 in a container": (on_bus(0x1DB4, driver=None), ["no-driver"], "--gpus all"),
    "a V100 on too new a driver": (on_bus(0x1DB4, **IGNORED), ["new-driver"], "driver-580"),
    "a GTX 1080 on too new a driver": (on_bus(0x1B80, **IGNORED), ["new-driver"], "driver-580"),
    "an M40 on too new a driver": (on_bus(0x17FD, **IGNORED), ["new-driver"], "driver-580"),
    "a K40 on too new a driver": (on_bus(0x1023, **IGNORED), ["new-driver"], "driver-470"),
    "an M2090 on too new a driver": (on_bus(0x1091, **IGNORED), ["new-driver"], "driver-390"),
    "a T4 that its driver doesn't list": (
        on_bus(0x1EB8, **IGNORED),
        ["broken-driver"],
        "reinstall",
    ),
    "a P100 under the open kernel modules": (
        on_bus(0x15F8, driver="580.65.06", driver_error="No devices were found"),
        ["broken-driver"],
        "proprietary",
    ),
    "an A100 beside a Kepler card for the screen": (
        on_bus(0x128B, 0x20B0, driver=None),
        ["no-driver"],
        "525 or newer",
    ),
    "a V100 on an old driver": (unseen(GOOD_V100, driver="470.82"), ["old-driver"], "driver 580"),
    "a V100 whose convolution fails": (
        failing(GOOD_V100, convolution="No DNN in stream executor."),
        ["no-cudnn"],
        "install 9.10",
    ),
    "a second card for which cuDNN has no code": (
        replace(GOOD_T4, cards=(T4, V100), seen=(T4, V100), cudnn=CUDNN, cudnn_code=CUDNN_CODE),
        ["wrong-cudnn"],
        "install 9.10",
    ),
    "a K80 whose cuDNN ends the process": (
        failing(replace(GOOD_K80, cudnn=ABORTING), convolution="the process died of signal 6"),
        ["cudnn-aborts"],
        '".[k80-cuda]"\ngpupipe doctor --fix',
    ),
    "such a cuDNN with no card": (replace(LAPTOP, cudnn=ABORTING), ["cudnn-aborts"], "--fix"),
    "a broken install": (Facts(start_error="ImportError"), ["no-start"], "new environment"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_machine_has_no_problems(name):
    assert diagnose(HEALTHY[name]) == []


@pytest.mark.parametrize("name", AILING)
def test_each_problem_gets_its_remedy(name):
    facts, kinds, remedy = AILING[name]
    problems = diagnose(facts)
    assert [problem.kind for problem in problems] == kinds
    assert remedy in problems[0].remedy


@pytest.mark.parametrize("name", ["xla", "graph", "convolution"])
def test_a_trial_sees_where_its_ops_ran(name):
    trial = doctor_probe.run_trial(name, "/device:CPU:1")
    assert passes(trial) and trial.ops.keys() == {"CPU:1"}


def test_a_trial_catches_a_stray_op_and_a_wrong_result(monkeypatch):
    def compile_augmentation(stage, engine):
        def work(batch):
            image = tf.cast(batch["image"], tf.float32)
            with tf.device("CPU:2"):
                return {"image": tf.sin(image) + (engine == "xla")}

        return work

    monkeypatch.setattr(doctor_probe, "compile_augmentation", compile_augmentation)
    trial = doctor_probe.run_trial("xla", "/device:CPU:1")
    assert "CPU:2" in trial.ops and trial.difference == pytest.approx(1)


NVIDIA_SMI_470 = """#!/bin/sh
case "$1" in *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;; esac
echo "470.256.02, Tesla K80, 11441"; echo "470.256.02, Tesla K80, [N/A]"
"""
DYING_PROBE = f"""
import json, os, sys
def report(**event): print({doctor_facts.MARK!r} + json.dumps(event), flush=True)
report(build=dict(tensorflow="2.14.1", is_cuda_build=True, cuda_version="11.8"))
report(seen=[["Tesla K80", [3, 7]]])
for library in "libnvinfer.so.8", "libcudnn.so.8":
    print(f"I loader.cc:66] Could not load dynamic library '{{library}}'; dlerror", file=sys.stderr)
if "xla" not in sys.argv:
    report(running=dict(name="xla", device="GPU:0"))
    print("2024-01-31 12:00:00.1: F compiler.cc:5] ptxas returned an error\\nmore", file=sys.stderr)
    os.kill(os.getpid(), 9)
report(running=dict(name="graph", device="GPU:0"))
report(trial=dict(name="graph", device="GPU:0", difference=0, ops={{"GPU:0": 3}}))
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """An empty PATH and PCI bus, both in `tmp_path`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(doctor_facts, "_PCI", tmp_path)
    monkeypatch.setattr(doctor_facts, "_KERNEL_DRIVER", tmp_path / "version")
    return lambda code: monkeypatch.setattr(doctor_facts, "_PROBE", (sys.executable, "-c", code))


def test_facts_are_gathered_past_a_trial_that_ends_its_process(tmp_path, stand_ins):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI_470)
    os.chmod(tmp_path / "nvidia-smi", 0o755)
    stand_ins(DYING_PROBE)
    facts = doctor_facts.gather()
    assert (facts.driver, facts.cuda) == ("470.256.02", 11)
    assert facts.cards == (K80, Card("Tesla K80", (3, 7)))
    assert facts.missing_libraries == ("libcudnn.so.8",)
    assert facts.trials[0].error == "the process died of signal 9: ptxas returned an error"
    assert passes(facts.trials[1])


def test_a_card_without_a_driver_is_found_on_the_bus(tmp_path, stand_ins):
    for slot, kind in ("gpu", "0x030200"), ("audio", "0x040300"):
        (tmp_path / slot).mkdir()
        for name, text in ("vendor", "0x10de"), ("device", "0x102d"), ("class", kind):
            (tmp_path / slot / name).write_text(text + "\n")
    stand_ins("import no_such_tensorflow")
    facts = doctor_facts.gather()
    assert (facts.driver, facts.cards) == (None, (Card("Tesla K80", (3, 7)),))
    assert "No module named 'no_such_tensorflow'" in facts.start_error


@pytest.fixture
def ptxas_for(tmp_path, monkeypatch):
    """Which of some folders' ptxas a version of TensorFlow takes. Each folder names its version."""
    monkeypatch.setattr(ptxas, "_SYSTEM_CUDA", str(tmp_path / "system"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={tmp_path / 'flag'}")

    def chosen(tensorflow, **versions):
        for folder, version in versions.items():
            (tmp_path / folder / "bin").mkdir(parents=True)
            (tmp_path / folder / "bin" / "ptxas").write_text(f"#!/bin/sh\necho V{version}\n")
            (tmp_path / folder / "bin" / "ptxas").chmod(0o755)
        found = doctor_facts._with_ptxas(Facts(tensorflow=tensorflow, seen=(V100,))).ptxas
        return Path(found).parents[1].name

    return chosen


@pytest.mark.parametrize(
    ("tensorflow", "versions", "expected"),
    [
        ("2.14.1", {"path": "11.5.1", "flag": "11.8.89"}, "path"),
        ("2.16.2", {"path": "12.9.86", "flag": "12.9.86"}, "path"),
        ("2.17.0", {"path": "12.9.86", "flag": "12.9.86"}, "flag"),
        ("2.22.1", {"path": "12.9.86", "flag": "12.9.86"}, "flag"),
        ("2.22.1", {"path": "11.5.1", "system": "13.0.88"}, "system"),
        ("2.22.1", {"home": "12.9.86", "system": "13.0.88"}, "home"),
        ("2.14.1", {"home": "11.8.89", "system": "13.0.88"}, "system"),
        ("2.14.1", {"system-11.8": "11.8.89", "system": "13.0.88"}, "system-11.8"),
    ],
)
def test_ptxas_is_sought_in_the_order_of_the_tensorflow(ptxas_for, tensorflow, versions, expected):
    assert ptxas_for(tensorflow, **versions) == expected
