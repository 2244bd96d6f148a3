"""From a folder to the tensor of its paths: the time, and the memory at a million files."""

import os
import shutil
import subprocess
import sys
import timeit

import pytest

import gpupipe as gp
from gpupipe.sources.files.folder import folder_source

FILES_A_CLASS = 1000

# The peak is read in a process of its own, after TensorFlow has started.
PEAK_GROWTH = """
import sys, psutil, tensorflow as tf
from gpupipe.sources.files.folder import folder_source
tf.strings.join(["warm", "up"])
before = psutil.Process().memory_info().rss
source = folder_source(sys.argv[1])
source.paths(), source.labels(None), source.fingerprint()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """A folder of so many files, named as ImageNet's are. They are hard links, to save inodes."""
    roots = {}

    def make(count):
        if count not in roots:
            roots[count] = tmp_path_factory.mktemp("listing")
            for number in range(count // FILES_A_CLASS):
                name = f"n{number:08}"
                start = f"{roots[count]}/{name}/{name}"
                os.mkdir(roots[count] / name)
                os.close(os.open(f"{start}_0.JPEG", os.O_CREAT))
                for i in range(1, FILES_A_CLASS):
                    os.link(f"{start}_0.JPEG", f"{start}_{i}.JPEG")
        return roots[count]

    yield make
    for root in roots.values():
        shutil.rmtree(root)


@pytest.mark.parametrize("count", [100_000, 1_000_000])
def test_listing_time(benchmark, folder_of, count):
    root = folder_of(count)
    paths = benchmark.pedantic(lambda: folder_source(root).paths()["image"], rounds=3)
    assert paths.shape == (count,)
    assert benchmark.stats["median"] < 2 * count / 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_million_paths_take_under_300_mb(benchmark, report, folder_of):
    command = [sys.executable, "-c", PEAK_GROWTH, folder_of(1_000_000)]
    megabytes = int(benchmark.pedantic(subprocess.check_output, (command,))) / 1e6
    benchmark.extra_info["peak_megabytes"] = megabytes
    report(f"A million paths: {megabytes:.0f} MB at the peak")
    assert megabytes < 300


def test_splitting_a_million_rows(benchmark, targets, report, folder_of):
    def seconds(count):
        files = gp.from_folder(folder_of(count))
        return min(timeit.repeat(lambda: files.split(0.8), number=1, repeat=3))

    few, many = benchmark.pedantic(lambda: [seconds(100_000), seconds(1_000_000)])
    report(f"split() of 100,000 and 1,000,000 files: {few:.2f} and {many:.2f} s")
    targets({"5 s over its time": (5 / many, 1), "linear over its growth": (10 * few / many, 0.6)})
