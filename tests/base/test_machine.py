import types

import pytest

from gpupipe.base import machine

GB = 10**9


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Describe a control group tree, on a host with 64 cores and 100 GB, 80 of them free."""
    memory = types.SimpleNamespace(total=100 * GB, available=80 * GB)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")

    def describe(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return machine.cores(), machine.total_memory() / GB, machine.free_memory() / GB

    return describe


def test_no_control_groups(container):
    assert (machine.cores(), machine.total_memory()) == (64, 100 * GB)


def test_version_2_with_no_limits(container):
    files = {"cpu.max": "max 100000", "memory.max": "max", "memory.current": GB}
    assert container("0::/", files) == (64, 100, 80)


def test_version_2_counts_the_page_cache_as_free(container):
    files = {
        "cpu.max": "250000 100000",
        "memory.max": 8 * GB,
        "memory.current": 7 * GB,
        "memory.stat": f"anon {2 * GB}\ninactive_file {4 * GB}\nactive_file {GB}",
    }
    assert container("0::/", files) == (3, 8, 6)


def test_the_tightest_enclosing_group_holds(container):
    files = {
        "pods/cpu.max": "50000 100000",
        "pods/memory.max": 10 * GB,
        "pods/memory.current": 9 * GB,
        "pods/job/cpu.max": "400000 100000",
        "pods/job/memory.max": 4 * GB,
        "pods/job/memory.current": GB,
        "pods/other/memory.max": 1,
    }
    assert container("0::/pods/job", files) == (1, 4, 1)


def test_version_1_where_the_container_sees_its_own_group_as_the_root(container):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 200000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 6 * GB,
        "memory/memory.usage_in_bytes": 5 * GB,
        "memory/memory.stat": f"inactive_file {GB}\ntotal_inactive_file {3 * GB}",
    }
    assert container("4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc", files) == (2, 6, 4)


def test_version_1_with_no_limits(container):
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.usage_in_bytes": GB,
    }
    assert container("4:memory:/\n1:cpu:/", files) == (64, 100, 80)


@pytest.mark.parametrize(
    ("value", "count"),
    [(5, 5), (2e9, 2 * GB), ("2GB", 2 * GB), (" 1.5 g ", 1.5 * GB), ("512MiB", 2**29), ("7", 7)],
)
def test_parse_bytes(value, count):
    assert machine.parse_bytes("ram_budget", value) == count


@pytest.mark.parametrize("value", ["lots", "-1GB", "0GB", 0, 1.5, True, float("inf")])
def test_parse_bytes_names_the_argument(value):
    with pytest.raises((ValueError, TypeError), match="ram_budget"):
        machine.parse_bytes("ram_budget", value)


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 bytes"), (999, "999 bytes"), (1234, "1.23 kB"), (999_600, "1 MB"), (5e15, "5,000 TB")],
)
def test_format_bytes(count, text):
    assert machine.format_bytes(count) == text


def test_a_kernel_may_order_its_controllers_unlike_their_folder(container):
    files = {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}
    assert container("3:cpuacct,cpu:/docker/abc", files)[0] == 4


def test_the_limit_at_which_a_job_is_throttled(container):
    files = {"job/memory.high": 2 * GB, "job/memory.max": 4 * GB, "job/memory.current": GB}
    assert container("0::/job", files) == (64, 2, 1)


@pytest.mark.parametrize("memory", [{"MEM_PER_NODE": "6000"}, {"MEM_PER_CPU": "1000"}])
def test_slurm_with_no_control_group(container, monkeypatch, memory):
    for name, value in {"CPUS_ON_NODE": "6", "CPUS_PER_TASK": "3", **memory}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert container("0::/", {})[:2] == (3, 6000 * 2**20 / GB)
