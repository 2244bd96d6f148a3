"""The built-in sample: labelled JPEGs that cost as much to decode as photographs do."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np

from gpupipe.base.storage import cache_folder
from gpupipe.tools.sample_scenes import SUBJECTS, Textures, paint

# Part of the folder's name. Raise it when the pictures change.
VERSION = 1
PER_CLASS = 64
_JPEG_QUALITY = 90


def sample_folder() -> Path:
    """A folder of 320 generated JPEGs in five class folders, for `from_folder`.

    The pictures are landscapes of about 500 × 375 pixels, each with a balloon, a boat, a flower, a
    house or a tree. The first call paints them into the cache folder, in a few seconds.

    Example:
        scenes = gp.from_folder(gp.sample_folder())
    """
    return ensure_sample(lambda done, total: None)


def ensure_sample(on_progress: Callable[[int, int], None]) -> Path:
    """`sample_folder`, reporting the pictures painted so far and their total."""
    folder = cache_folder("sample") / f"scenes-{VERSION}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)  # Left by a process that was interrupted.
            _paint_all(partial, on_progress)
            partial.rename(folder)
    return folder


def _paint_all(folder: Path, on_progress: Callable[[int, int], None]) -> None:
    textures = Textures.make(np.random.default_rng(0))
    jobs = [(subject, number) for subject in SUBJECTS for number in range(PER_CLASS)]
    for subject in SUBJECTS:
        (folder / subject).mkdir(parents=True)

    def save(seed: int) -> None:
        subject, number = jobs[seed]
        picture = paint(subject, textures, np.random.default_rng([VERSION, seed]))
        picture.save(folder / subject / f"{subject}_{number:02}.jpg", quality=_JPEG_QUALITY)

    pool = ThreadPoolExecutor(4)
    try:
        for done, _ in enumerate(pool.map(save, range(len(jobs))), start=1):
            on_progress(done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
