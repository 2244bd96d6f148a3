"""What an exported folder holds. Both ends use this, so it needs only NumPy."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

STANDARD, LARGE_STORE = "standard chain", "large store"
# Before the name of an input that a program holds on the device, and isn't called with.
HELD = "held "
_INDEX = "programs.json"


@dataclass(frozen=True)
class Program:
    name: str
    text: str  # StableHLO
    inputs: dict[str, tuple[list[int], str]]  # each one's shape and type, in the program's order
    outputs: list[str]
    # These two may hold fewer rows than the program takes, and are then repeated.
    given: Arrays = field(default_factory=dict)
    expected: Arrays = field(default_factory=dict)  # empty for a program that is only timed
    tolerance: float = 0.0


def write(folder: Path, programs: Iterable[Program]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _INDEX).unlink(missing_ok=True)  # so that half an export can't pass for a whole one
    index = {}
    for program in programs:
        path = _path(folder, program.name)
        path.with_suffix(".mlir.gz").write_bytes(gzip.compress(program.text.encode()))
        arrays = {f"given.{name}": value for name, value in program.given.items()}
        arrays |= {f"expected.{name}": value for name, value in program.expected.items()}
        np.savez_compressed(path.with_suffix(".npz"), allow_pickle=False, **arrays)
        index[program.name] = {k: getattr(program, k) for k in ("inputs", "outputs", "tolerance")}
    (folder / _INDEX).write_text(json.dumps(index))


def read(folder: Path) -> list[Program]:
    programs = []
    for name, entry in json.loads((folder / _INDEX).read_text()).items():
        path = _path(folder, name)
        with np.load(path.with_suffix(".npz")) as arrays:
            given, expected = _part(arrays, "given."), _part(arrays, "expected.")
        text = gzip.decompress(path.with_suffix(".mlir.gz").read_bytes()).decode()
        programs.append(Program(name, text, given=given, expected=expected, **entry))
    return programs


def _part(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _path(folder: Path, name: str) -> Path:
    return folder / "".join(letter if letter.isalnum() else "_" for letter in name)
