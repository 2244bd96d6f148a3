"""What this process may use: the machine's cores and memory, less any container's limits."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from gpupipe.base.arguments import whole_number

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def schedulable_cpus() -> int:
    """The count that tf.data goes by, which knows of no quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return allowed or 1


def cores() -> int:
    counts = [
        schedulable_cpus(),
        *filter(None, [_slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")]),
    ]
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    spare = (max(limit - used, 0) for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *spare])


def processor() -> str:
    found = re.search(r"^model name\s*:\s*(.+)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def format_bytes(count: float) -> str:
    count = float(f"{count:.3g}")
    power = min(int(math.log10(max(count, 1)) // 3), 4)
    return f"{count / 1000**power:,g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def parse_bytes(name: str, value: Any) -> int:
    """A number of bytes, or text such as "2 GB" or "512MiB"."""
    if not isinstance(value, str):
        whole = isinstance(value, float) and value.is_integer()
        return whole_number(name, int(value) if whole else value)
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    if not found:
        raise ValueError(f'{name} must be bytes, or text such as "2GB", but got {value!r}.')
    count = float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""]
    return whole_number(name, int(count))


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each enclosing group's limit, and how much of it can't be reclaimed."""
    for group in _groups("memory"):
        # Beyond memory.high nothing is killed, but the job all but stops.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limit = sorted(number for name in names for number in _numbers(group / name))
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit:
            stat = _text(group / "memory.stat")
            whole = "total_" * ("total_inactive_file" in stat)  # version 1's, with child groups
            files = re.findall(rf"^{whole}(?:in)?active_file (\d+)", stat, re.MULTILINE)
            yield limit[0], sum(used) - sum(map(int, files))
    # A cluster may enforce this by watching the job, with no control group.
    if megabytes := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        yield megabytes << 20, psutil.Process().memory_info().rss


def _slurm(name: str) -> int:
    """What the job was given, or 0."""
    given = os.environ.get(f"SLURM_{name}", "")
    return int(given) if given.isdecimal() else 0


def _groups(controller: str) -> Iterator[Path]:
    """The control groups that hold this process, in either version of the layout."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            # The kernel may say cpuacct,cpu where the folder is cpu,cpuacct, and cpu a link to it.
            folder = controllers if os.path.isdir(_CGROUPS / controllers) else controller
            yield from (_CGROUPS / folder / part for part in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.lstrip("-").isdigit()]
