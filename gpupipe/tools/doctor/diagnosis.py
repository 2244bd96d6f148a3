"""From the facts about a machine to what is wrong with it, and the remedy. Pure functions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpupipe.errors import cuda_commands
from gpupipe.tools.doctor.doctor_facts import Capability, Card, Facts, Trial
from gpupipe.tools.doctor.generations import (
    BEFORE_TURING,
    FERMI,
    KEPLER,
    Generation,
    deciding_generation,
    old_generation,
)

# A convolution may round to TF32, which keeps three digits.
TOLERANCE = 5e-3

_K80_LANE = (
    "In gpupipe's folder, make an environment with TensorFlow 2.14 and CUDA 11.8:\n"
    "python3.11 -m venv .venv-k80 && . .venv-k80/bin/activate\n"
) + "\n".join(cuda_commands(k80=True))
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
# Where the kernels in TensorFlow's wheels start, for each major version of CUDA.
_LEAST_CAPABILITY = {11: (3, 5), 12: (6, 0), 13: (7, 5)}
_REPORT_IT = "Report it, with the output of `gpupipe doctor --json`."


@dataclass(frozen=True)
class Problem:
    kind: str
    problem: str
    remedy: str  # a sentence, then any commands, one to a line


def diagnose(facts: Facts) -> list[Problem]:
    """What to fix, in the order to fix it. Having no GPU is no problem."""
    if facts.start_error is not None:
        return [_no_start(facts)]
    found = [*_driver_problems(facts), *_build_problems(facts)] if facts.cards else []
    if facts.cards and not facts.seen:
        found += _reasons_unseen(facts, explained=bool(found))
    # If the card is too old for the build, every trial fails, so don't report those too.
    if not any(problem.kind == "old-card" for problem in found):
        if facts.ptxas_error is not None:
            problem = f"{facts.ptxas} comes first, and can't compile for {facts.ptxas_error}"
            found.append(Problem("wrong-compiler", problem, _install_compiler(facts)))
        found += (of_cudnn := [*_cudnn_problems(facts)])
        for trial in facts.trials:
            if not (of_cudnn and trial.name == "convolution"):
                found += _trial_problems(facts, trial)
    return found


def can_run(facts: Facts, card: Card) -> bool | None:
    """Whether this TensorFlow has code for the card. None if that can't be told."""
    if facts.tensorflow is None or (facts.cuda is not None and card.capability is None):
        return None
    return facts.cuda is not None and (card.capability or (0, 0)) >= _least_capability(facts)


def _least_capability(facts: Facts) -> Capability:
    numbers = [int(found[0]) for name in facts.built_for if (found := re.search(r"\d+", name))]
    if numbers:
        return divmod(min(numbers), 10)
    return _LEAST_CAPABILITY.get(facts.cuda or 0, max(_LEAST_CAPABILITY.values()))


def _has_kepler(facts: Facts) -> bool:
    return deciding_generation(facts.cards) == KEPLER


def _install_cuda(facts: Facts, purpose: str) -> str:
    commands = cuda_commands(k80=facts.cuda == 11 or facts.k80_lane)
    return "\n".join([f"{purpose}. In gpupipe's folder:", *commands])


def _install_compiler(facts: Facts) -> str:
    package = "print(list(nvidia.cuda_nvcc.__path__)[0])"
    return (
        _install_cuda(facts, "Install CUDA's compiler, and say where it is")
        + f"\nNVCC=$(python -c 'import nvidia.cuda_nvcc; {package}')\n"
        'export XLA_FLAGS="--xla_gpu_cuda_data_dir=$NVCC" PATH="$NVCC/bin:$PATH"'
    )


def _install_cudnn(facts: Facts) -> str:
    generations = {old_generation(card) for card in facts.cards or facts.seen}
    which = "the matching one"
    if KEPLER in generations:
        which = "8.7, as 8.9 and later don't support Kepler"
    elif BEFORE_TURING in generations and facts.cuda == 12:
        which = f"9.10, the last that supports {BEFORE_TURING.name}"
    return _install_cuda(facts, f"Take any other cuDNN off LD_LIBRARY_PATH, and install {which}")


def _right_driver(old: Generation | None, least: int) -> str:
    """What follows the word "install" in a remedy."""
    if old is None:
        return f"NVIDIA's driver, {least or 525} or newer, and reboot."
    where = "On Ubuntu 20.04 or 22.04"
    if old == BEFORE_TURING:
        where = 'It needs the proprietary kernel modules, not the "open" ones. On Ubuntu'
    package = f"nvidia-driver-{old.last_driver}" + "-server" * (old != FERMI)
    return (
        f"driver {old.last_driver}, the last that runs this card, and reboot. {where}:\n"
        f"sudo apt install {package}"
    )


def _no_start(facts: Facts) -> Problem:
    if facts.k80_lane:  # most often after another package has brought NumPy 2
        remedy = 'Put back the versions that it needs. In gpupipe\'s folder:\npip install ".[k80]"'
    elif _has_kepler(facts):
        remedy = _K80_LANE
    elif "_tf_api_names" in (facts.start_error or ""):  # how it fails under NumPy 2.6
        remedy = (
            "Its NumPy is too new. To put back an older one, in gpupipe's folder:\npip install ."
        )
    else:
        remedy = _install_cuda(facts, "Install gpupipe into a new environment")
    return Problem("no-start", f"TensorFlow doesn't start: {facts.start_error}", remedy)


def _driver_problems(facts: Facts) -> Iterator[Problem]:
    old, name = deciding_generation(facts.cards), facts.cards[0].name
    branch = int(facts.driver.partition(".")[0]) if facts.driver else None
    least = _LEAST_DRIVER.get(facts.cuda or 0, 0)
    driver = _right_driver(old, least)
    install = f"Install {driver}"
    if branch is None:
        remedy = f"In a container, start it with --gpus all. Elsewhere, install {driver}"
        yield Problem("no-driver", f"No NVIDIA driver is running for the {name}.", remedy)
    elif old and branch > old.last_driver:
        yield Problem("new-driver", f"Driver {facts.driver} ignores {old.name} cards.", install)
    elif facts.driver_error is not None:
        then = f"install {driver}" if old else "reinstall it."
        remedy = f"Reboot, which a driver needs after an update. If it still fails, {then}"
        yield Problem("broken-driver", f"nvidia-smi fails: {facts.driver_error}", remedy)
    elif old == KEPLER and branch < KEPLER.last_driver and not _all_pass(facts):
        problem = f"Driver {facts.driver} may be too old for CUDA 11.8's libraries."
        yield Problem("old-driver", problem, install)
    elif old in (None, BEFORE_TURING) and branch < least and not _all_pass(facts):
        problem = f"Driver {facts.driver} is too old for this TensorFlow's CUDA {facts.cuda}."
        yield Problem("old-driver", problem, install)


def _cudnn_problems(facts: Facts) -> Iterator[Problem]:
    if facts.cudnn is None:
        return
    unserved = {
        card.name: None
        for card in facts.cards or facts.seen
        if card.capability and not all(code.runs_on(card.capability) for code in facts.cudnn_code)
    }
    if facts.cudnn.last_words is not None:
        yield Problem("cudnn-aborts", facts.cudnn.complaint, _install_cudnn(facts))
    elif unserved:
        problem = (
            f"The cuDNN in {facts.cudnn.path.parent} holds no code for the {', '.join(unserved)}, "
            "so a model's convolutions fail there."
        )
        yield Problem("wrong-cudnn", problem, _install_cudnn(facts))


def _all_pass(facts: Facts) -> bool:
    return bool(facts.seen) and all(trial.error is None for trial in facts.trials)


def _build_problems(facts: Facts) -> Iterator[Problem]:
    if facts.cuda is None:
        # The two packages share their files, so removing one breaks the other.
        advice, *install = _install_cuda(facts, "Install the build with CUDA").split("\n")
        remedy = "\n".join([advice, "pip uninstall tensorflow tensorflow-cpu", *install])
        if facts.system == "Windows":
            remedy = "TensorFlow uses a GPU on Windows only under WSL 2. Install gpupipe there."
        elif _has_kepler(facts):
            remedy = _K80_LANE
        yield Problem("cpu-build", f"TensorFlow {facts.tensorflow} was built without CUDA.", remedy)
        return
    too_old = {card.name: card.capability for card in facts.cards if can_run(facts, card) is False}
    for name, capability in too_old.items():
        assert capability is not None
        problem = (
            f"The {name} has compute capability {capability[0]}.{capability[1]}, and TensorFlow "
            f"{facts.tensorflow} needs {'.'.join(map(str, _least_capability(facts)))} or more."
        )
        hopeless = "No TensorFlow that gpupipe supports runs on it. Use another card, or the CPU."
        remedy = _K80_LANE if capability >= _LEAST_CAPABILITY[11] else hopeless
        yield Problem("old-card", problem, remedy)


def _reasons_unseen(facts: Facts, explained: bool) -> Iterator[Problem]:
    libraries = [name for name in facts.missing_libraries if not name.startswith("libcuda.")]
    wrong_build = all(can_run(facts, card) is False for card in facts.cards)
    if facts.visible_devices is not None and facts.visible_devices.strip() in ("", "-1"):
        problem = f"CUDA_VISIBLE_DEVICES={facts.visible_devices!r} hides every card."
        yield Problem("hidden", problem, "Remove the setting:\nunset CUDA_VISIBLE_DEVICES")
    elif libraries and not wrong_build:
        problem = f"TensorFlow can't load {', '.join(libraries)}."
        remedy = _install_cuda(facts, "Install CUDA's libraries into this environment")
        yield Problem("missing-library", problem, remedy)
    elif explained:
        return
    elif facts.missing_libraries:
        remedy = (
            "It is part of the driver. In a container, start it with --gpus all; elsewhere, add "
            "its folder to LD_LIBRARY_PATH or reinstall the driver."
        )
        yield Problem("missing-library", "TensorFlow can't load libcuda.so.1.", remedy)
    elif facts.visible_devices is not None:
        problem = f"CUDA_VISIBLE_DEVICES={facts.visible_devices!r} names no usable card."
        yield Problem("hidden", problem, "Use a number or an id from:\nnvidia-smi -L")
    else:
        remedy = "Check that this user may open /dev/nvidia0, and install CUDA's libraries"
        yield Problem("unseen", "TensorFlow sees no GPU.", _install_cuda(facts, remedy))


def _trial_problems(facts: Facts, trial: Trial) -> Iterator[Problem]:
    what = "A convolution" if trial.name == "convolution" else f'The "{trial.name}" engine'
    other = {"xla": "graph", "graph": "xla"}.get(trial.name)
    other_works = any(t.name == other and passes(t) for t in facts.trials)
    meanwhile = f'Meanwhile, options(engine="{other}") works. ' * other_works
    if trial.error is not None:
        kind, remedy = _cause(facts, trial)
        yield Problem(kind, f"{what} fails on {trial.device}: {trial.error}", meanwhile + remedy)
    elif not _agrees(trial):
        problem = (
            f"{what} differs from the CPU's result by {trial.difference:.2g} on {trial.device}."
        )
        yield Problem("wrong-result", problem, meanwhile + _REPORT_IT)
    elif strays := _strays(trial):
        problem = f"{what} was asked to run on {trial.device}, but ran ops on {', '.join(strays)}."
        yield Problem("wrong-device", problem, meanwhile + _REPORT_IT)


def passes(trial: Trial) -> bool:
    return trial.error is None and _agrees(trial) and not _strays(trial)


def _agrees(trial: Trial) -> bool:
    return trial.difference is not None and trial.difference <= TOLERANCE


def _strays(trial: Trial) -> list[str]:
    return sorted(trial.ops.keys() - {trial.device})


def _cause(facts: Facts, trial: Trial) -> tuple[str, str]:
    def mentions(pattern: str) -> bool:
        return re.search(pattern, trial.error or "", re.IGNORECASE) is not None

    if not trial.device.startswith("GPU"):
        return "engine-fails", _REPORT_IT
    if mentions("out.of.memory|\\bOOM\\b|ALLOC_FAILED|busy or unavailable"):
        return "busy", "The card is full or in use. See which process holds it:\nnvidia-smi"
    if mentions("libdevice|ptxas|nvlink|JIT compilation failed"):
        return "no-compiler", _install_compiler(facts)
    if trial.name == "convolution" or mentions("cudnn|DNN library"):
        return "no-cudnn", _install_cudnn(facts)
    old = any(card.capability and card.capability < (7, 0) for card in facts.seen)
    if mentions("no kernel image|NO_BINARY_FOR_GPU") and old and facts.cuda != 11:
        return "old-card", _K80_LANE
    return "engine-fails", _install_cuda(facts, "Install the CUDA libraries that match")
