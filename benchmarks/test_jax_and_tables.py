"""`loader.jax()` beside the loader and Grain, and Parquet beside a folder and Hugging Face."""

import itertools
import subprocess
import sys
import time

import numpy as np
import pytest

import gpupipe as gp
from benchmarks.peers import grain_worker
from gpupipe.base import machine

datasets = pytest.importorskip("datasets")
BATCH = 64
EPOCH = """
import re, sys, gpupipe as gp
def kilobytes(name):
    return int(re.search(name + ":(.*)kB", open("/proc/self/status").read())[1])
photos = gp.from_parquet(sys.argv[1]).shuffle().decode(32).batch(64).options(ram_budget="200MB")
before = kilobytes("VmRSS")
for batch in photos.build():
    pass
print((kilobytes("VmHWM") - before) // 1024)
"""


def rows_of(photos, times=1):
    folder = gp.from_folder(photos).table()
    cells = [{"bytes": open(path, "rb").read(), "path": None} for path in folder["path"]]  # noqa: SIM115
    names = sorted(each.name for each in photos.iterdir() if each.is_dir())
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    once = datasets.Dataset.from_dict({"image": cells, "label": folder["label"]}, features)
    return datasets.concatenate_datasets([once] * times)


def test_jax_beside_the_loader_and_grain(photos, race, targets):
    source = gp.from_folder(photos).shuffle().repeat().decode(224, fit=gp.RandomResizedCrop())
    loader = source.batch(BATCH).augment(gp.FlipLeftRight(), gp.Normalize()).build()

    def by_jax():
        return ({"image": batch["image"].block_until_ready()} for batch in loader.jax())

    rates = race({"loader": loader.__iter__, "loader.jax()": by_jax}, 4)
    ways = (grain_worker.rate(photos, workers) for workers in (0, machine.cores()))
    ours = rates["loader.jax()"]
    targets(
        {"over the loader": (ours / rates["loader"], 0.9), "over Grain": (ours / max(ways), 1.5)}
    )


def test_parquet_beside_a_folder_and_to_tf_dataset(photos, tmp_path, race, targets):
    rows = rows_of(photos)
    rows.to_parquet(tmp_path / "small.parquet")
    rows_of(photos, 8).to_parquet(tmp_path / "large.parquet", batch_size=100)
    sources = {name: gp.from_parquet(tmp_path / f"{name}.parquet") for name in ("small", "large")}
    sources |= {"folder": gp.from_folder(photos), "from_sequence": gp.from_sequence(rows)}
    loaders = {k: s.shuffle().repeat().decode(224).batch(BATCH).build() for k, s in sources.items()}
    for name in ("small", "from_sequence"):
        pair = [next(loaders[each].epoch(0)) for each in (name, "folder")]
        np.testing.assert_equal(*({k: v.numpy() for k, v in batch.items()} for batch in pair))
        assert loaders[name].classes == loaders["folder"].classes

    def resized(batch):
        images = [
            np.float32(each.convert("RGB").resize((224, 224), 2)) / 255 for each in batch["image"]
        ]
        return {"image": images, "label": batch["label"]}

    theirs = rows.with_transform(resized).to_tf_dataset(BATCH, shuffle=True).repeat()
    rates = race({k: each.__iter__ for k, each in {**loaders, "to_tf_dataset": theirs}.items()}, 3)
    pairs = itertools.product(("small", "large"), {"folder": 0.8, "to_tf_dataset": 2}.items())
    targets(
        {f"{ours} over {peer}": (rates[ours] / rates[peer], least) for ours, (peer, least) in pairs}
    )


def test_listing_and_memory(photos, tmp_path, targets, report):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    numbers = np.arange(1_000_000)
    columns = {
        "image": [b"an image"] * len(numbers),
        "label": numbers % 1000,
        "id": numbers.astype(str),
    }
    pq.write_table(pa.table(columns), tmp_path / "million.parquet", row_group_size=100)
    began = time.perf_counter()
    gp.from_parquet(tmp_path / "million.parquet")
    seconds, grown = time.perf_counter() - began, []
    for times in (8, 80):
        rows_of(photos, times).to_parquet(path := tmp_path / f"{times}.parquet", batch_size=100)
        grown.append(int(subprocess.check_output([sys.executable, "-c", EPOCH, path])))
        report(
            f"  {path.stat().st_size / 1e6:,.0f} MB of Parquet: the process grew by {grown[-1]} MB"
        )
    report(f"  a million rows are listed in {seconds:.1f} s")
    targets(
        {
            "10 s over the listing's": (10 / seconds, 1),
            "the memory, less over more": (grown[0] / grown[1], 0.9),
        }
    )
