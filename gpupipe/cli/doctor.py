"""gpupipe doctor"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpupipe.cli import options
from gpupipe.cli.output import BAD_DATA, FINE, Block, Outcome, line, table, working

if TYPE_CHECKING:
    from gpupipe.tools.doctor.diagnosis import Problem
    from gpupipe.tools.doctor.doctor_facts import Facts, Trial
    from gpupipe.tools.doctor.repairs import Link


def doctor(
    fix: Annotated[
        bool,
        typer.Option("--fix", help="First make the links that this Python environment lacks."),
    ] = False,
    as_json: options.Json = False,
) -> Outcome:
    """Say whether this install can use this GPU.

    Runs both engines on the device and compares them with the CPU. Gives a remedy for each problem,
    and then exits with 1. Having no GPU is no problem.
    """
    from gpupipe.tools.doctor import doctor_facts, repairs
    from gpupipe.tools.doctor.diagnosis import diagnose, passes

    made, refusals = _repair() if fix else ([], [])
    with working("Trying both engines"):
        facts = doctor_facts.gather()
    problems, gpus = [*refusals, *diagnose(facts)], _gpus(facts)
    data = {
        "tensorflow": facts.tensorflow,
        "gpus": gpus,
        "problems": [asdict(problem) for problem in problems],
        "python": facts.python,
        "cuda": facts.cuda,
        "cudnn": facts.cudnn and facts.cudnn.version,
        "driver": facts.driver,
        "repairs": [asdict(link) for link in made],
        "trials": [asdict(trial) | {"passed": passes(trial)} for trial in facts.trials],
    }
    cuda = f", built for CUDA {facts.cuda}" if facts.cuda else ", built without CUDA"
    rows = [
        ("Python", facts.python),
        ("TensorFlow", facts.tensorflow + cuda if facts.tensorflow else "doesn't start"),
        *([("cuDNN", facts.cudnn.version or "doesn't load")] if facts.cudnn else []),
        ("Driver", facts.driver or "none"),
        *([("GPU", _describe_gpu(gpu)) for gpu in gpus] or [("GPU", "none")]),
        *((f"Trial: {trial.name}", _describe_trial(trial)) for trial in facts.trials),
    ]
    blocks: list[Block] = [table(("", ""), rows), *_verdict(facts, problems)]
    if fix:
        nothing = "Made no repairs." if refusals else "Nothing to repair."
        listed = [f"Linked {link.path} to {link.target.name}" for link in made] or [nothing]
        blocks = [*listed, "", *blocks]
    elif not problems and (missing := repairs.missing_links()):
        names = ", ".join(dict.fromkeys(link.path.name for link in missing))
        blocks.append(f"`gpupipe doctor --fix` would add links to {names}.")
    return Outcome(data, blocks, BAD_DATA if problems else FINE)


def _repair() -> tuple[list[Link], list[Problem]]:
    """The links that were made, and one problem for all that could not be."""
    from gpupipe.tools.doctor import repairs
    from gpupipe.tools.doctor.diagnosis import Problem

    made: list[Link] = []
    refused: dict[str, list[str]] = {}  # the folders, for each reason
    for link in repairs.missing_links():
        try:
            repairs.make(link)
            made.append(link)
        except OSError as error:
            refused.setdefault(error.strerror or str(error), []).append(str(link.path.parent))
    problem = " ".join(
        f"Can't add links to {', '.join(dict.fromkeys(folders))}: {reason}."
        for reason, folders in refused.items()
    )
    remedy = (
        "Install gpupipe into an environment of your own. Or have the owner of that folder run "
        "this in its environment, which for a container means while its image is built:\n"
        "gpupipe doctor --fix"
    )
    return made, [Problem("read-only", problem, remedy)] if refused else []


def _gpus(facts: Facts) -> list[dict[str, Any]]:
    """Every card. TensorFlow gives only names, so of several alike the first count as seen."""
    from gpupipe.tools.doctor.diagnosis import can_run

    unclaimed = [card.name for card in facts.seen]
    gpus = []
    for card in facts.cards or facts.seen:
        if seen := card.name in unclaimed:
            unclaimed.remove(card.name)
        gpus.append(
            {
                "name": card.name,
                "compute_capability": card.capability and "{}.{}".format(*card.capability),
                "memory_mib": card.memory_mib,
                "supported": can_run(facts, card),
                "visible": seen,
            }
        )
    return gpus


def _describe_gpu(gpu: dict[str, Any]) -> str:
    parts = [
        gpu["name"],
        gpu["compute_capability"] and f"compute capability {gpu['compute_capability']}",
        gpu["memory_mib"] and f"{gpu['memory_mib']:,} MiB",
        "seen by TensorFlow" if gpu["visible"] else "not seen by TensorFlow",
        "not supported by this build" * (gpu["supported"] is False),
    ]
    return ", ".join(filter(None, parts))


def _describe_trial(trial: Trial) -> str:
    if trial.error is not None:
        return f"failed on {trial.device}"
    places = " and ".join(sorted(trial.ops)) or "an unknown device"
    return f"ran on {places}; largest difference from the CPU's result: {trial.difference:.1g}"


def _verdict(facts: Facts, problems: list[Problem]) -> Iterator[Block]:
    for problem in problems:
        advice, *commands = problem.remedy.split("\n")
        yield from ("", line("Problem:", problem.problem, "bold red"), line("Remedy:", advice))
        yield from (f"  {command}" for command in commands)
    if not problems:
        where = "on the GPU" if facts.seen else "on the CPU, as this machine has no NVIDIA GPU"
        yield from ("", line("No problems.", f"Augmentation runs {where}.", "bold green"))
