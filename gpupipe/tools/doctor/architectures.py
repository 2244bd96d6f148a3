"""Which GPUs a shared library holds code for, read from the file with no CUDA tool."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# A fat binary is this header, then entries: one piece of code, compiled for one architecture.
_HEADER = struct.Struct("<8sQ")  # the mark, and the size of all entries
_MARK = struct.pack("<IHH", 0xBA55ED50, 1, _HEADER.size)
_ENTRY = struct.Struct("<H2xIQ12xI")  # the kind, its header's size, its code's, the architecture
_PTX, _MACHINE_CODE = 1, 2


@dataclass(frozen=True)
class Code:
    """Architectures are numbered as in their names: 70 for sm_70."""

    machine: frozenset[int]
    ptx: frozenset[int]

    def __bool__(self) -> bool:
        return bool(self.machine or self.ptx)

    def __str__(self) -> str:
        kinds = {"sm": self.machine, "PTX": self.ptx}
        return "; ".join(f"{k} {' '.join(map(str, sorted(v)))}" for k, v in kinds.items() if v)

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Machine code runs on later cards of its major version, and PTX on all later cards."""
        major, minor = capability
        has_machine_code = any(10 * major <= each <= 10 * major + minor for each in self.machine)
        return has_machine_code or any(each <= 10 * major + minor for each in self.ptx)


def code_in(library: Path) -> Code:
    """Empty for a file that holds no code for a GPU, or that can't be read."""
    try:
        with (
            library.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            found = set(_entries(data))
    except (OSError, ValueError):  # the latter for an empty file
        found = set()
    machine, ptx = (frozenset(a for k, a in found if k == kind) for kind in (_MACHINE_CODE, _PTX))
    return Code(machine, ptx)


def _entries(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    at = 0
    while 0 <= (at := data.find(_MARK, at)) <= len(data) - _HEADER.size:
        size = _HEADER.unpack_from(data, at)[1]
        at += _HEADER.size
        end, entries, position = at + size, [], at
        while position + _ENTRY.size <= end <= len(data):
            kind, header, code, architecture = _ENTRY.unpack_from(data, position)
            if header < _ENTRY.size:
                break
            entries.append((kind, architecture))
            position += header + code
        # The mark can occur by chance, but then the sizes don't add up.
        if position == end:
            yield from entries
            at = end
