"""Check every exported program on JAX's default device, and time the standard chain.

Needs only JAX. Prints one JSON object. Names each program that is wrong, and then exits with 1.
Usage: python -m benchmarks.run_exported FOLDER
"""

from __future__ import annotations

import argparse
import collections
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax

from benchmarks.exported import folder, running, timing
from benchmarks.exported.folder import LARGE_STORE, STANDARD, Program

# JAX would take most of a card at its first use, and leave torchvision little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

ON_A_GPU = timing.Method(rounds=7, calls=200, sets=16)
ON_A_CPU = timing.Method(rounds=3, calls=2, sets=2)


def machine() -> dict[str, Any]:
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    if jax.default_backend() == "gpu" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        about["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return about


def check_all(programs: list[Program], store_bytes: float | None) -> dict[str, Any]:
    checked = {program.name: program for program in programs if program.expected}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # nearly all of the time is compiling
        verdicts = dict(zip(checked, pool.map(running.check, checked.values()), strict=True))
    summary: dict[str, Any] = {"checked": len(verdicts)}
    if LARGE_STORE in checked and not verdicts[LARGE_STORE].faults:
        if store_bytes is None:
            # A CPU reports no limit. A small store still tries the check itself.
            store_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2e7) / 2
        verdicts[LARGE_STORE], summary["large_store"] = running.check_large_store(
            checked[LARGE_STORE], store_bytes
        )
    errors = collections.Counter({name: it.largest_error for name, it in verdicts.items()})
    return summary | {
        "wrong": {name: verdict.faults for name, verdict in verdicts.items() if verdict.faults},
        "largest_errors": dict(errors.most_common(3)),
        "tied_pixels": sum(verdict.tied_pixels for verdict in verdicts.values()),
    }


def time_standard(program: Program, method: timing.Method) -> dict[str, Any]:
    images_and_keys = timing.random_inputs(program, method.sets)
    stage = timing.Work(running.compiled(program), jax.device_put(images_and_keys))
    moved = timing.bytes_moved(stage)
    works = {"stage": stage, "copy": timing.copy_work(moved, method.sets)}
    times = timing.microseconds(works, method)
    for name, work in works.items():
        times[name] |= timing.kernel_microseconds(work, method)
    shares = {
        clock: round(times["copy"][clock]["median"] / times["stage"][clock]["median"], 3)
        for clock in times["stage"].keys() & times["copy"].keys()
    }
    if importlib.util.find_spec("torchvision"):
        from benchmarks.exported import torchvision_peer

        batches = [image for image, _ in images_and_keys]
        side, on_gpu = program.expected["image"].shape[1], jax.default_backend() == "gpu"
        peers = torchvision_peer.works(batches, side, on_gpu)
        times |= timing.microseconds(peers, replace(method, calls=2 * method.sets))
    return {
        "method": asdict(method),
        "bytes_moved": moved,
        "microseconds": times,
        "share_of_copy_bandwidth": shares,
    }


def time_each(programs: list[Program], method: timing.Method) -> dict[str, Any]:
    method = replace(method, rounds=3, calls=2 * method.sets)
    times: dict[str, Any] = {}
    timed = [program for program in programs if not program.expected]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        calls = list(pool.map(running.compiled, timed))
    for program, call in zip(timed, calls, strict=True):
        work = timing.Work(call, jax.device_put(timing.random_inputs(program, method.sets)))
        times |= timing.microseconds({program.name: work}, method)
        times[program.name] |= timing.kernel_microseconds(work, method)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--each",
        action="store_true",
        help="also time each transform alone, and the standard chain with targets and from a store",
    )
    parser.add_argument(
        "--store-bytes",
        type=float,
        help="the most that the large store may take; by default half of what JAX may use on a GPU",
    )
    given = parser.parse_args()
    try:
        programs = folder.read(given.folder)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. benchmarks.export_stage writes the folder.")
    if not any(program.expected for program in programs):
        parser.error(f"{given.folder} holds no program to check.")
    summary = machine() | check_all(programs, given.store_bytes)
    method = ON_A_GPU if jax.default_backend() == "gpu" else ON_A_CPU
    for program in programs:
        if program.name == STANDARD and STANDARD not in summary["wrong"]:
            summary |= time_standard(program, method)
    if given.each:
        summary["each"] = time_each(programs, method)
    print(json.dumps(summary, indent=2))
    if wrong := summary["wrong"]:
        sys.exit("\n".join(f"Wrong: {name}: {'; '.join(why)}." for name, why in wrong.items()))


if __name__ == "__main__":
    main()
