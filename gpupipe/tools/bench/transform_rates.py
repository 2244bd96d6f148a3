"""Each transform timed alone, and lists of them raced against each other."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import gpupipe as gp
from gpupipe.host.built import Built
from gpupipe.plan.identity import describe
from gpupipe.transforms.base import Transform
from gpupipe.tuning.chains import chain_timer
from gpupipe.tuning.rig import Rig


def catalogue(size: tuple[int, int]) -> list[Transform]:
    """Every built-in transform that does work of its own and needs no boxes, as usually set."""
    return [
        *(gp.FlipLeftRight(), gp.FlipUpDown(), gp.Rotate90(), gp.Rotate(15), gp.Zoom(0.2)),
        *(gp.Translate(0.1), gp.Shear(10), gp.Perspective(), gp.Elastic()),
        *(gp.CenterCrop(min(size)), gp.RandomCrop(size, padding=4), gp.RandomResizedCrop(size)),
        gp.Resize((size[0] + size[0] // 8, size[1] + size[1] // 8)),
        *(gp.Brightness(0.2), gp.Contrast(0.2), gp.Saturation(0.2), gp.Hue(0.05), gp.Gamma(0.2)),
        *(gp.Grayscale(), gp.Solarize(), gp.Posterize(), gp.Equalize(), gp.AutoContrast()),
        *(gp.Sharpness(0.5), gp.GaussianBlur(), gp.GaussianNoise(), gp.Erase()),
        *(gp.RandAugment(), gp.TrivialAugment(), gp.AutoAugment(), gp.MixUp(), gp.CutMix()),
        *(gp.CLAHE(), gp.Normalize(), gp.Standardize(), gp.ToRange(-1, 1), gp.Cast("float16")),
        gp.ChannelsFirst(),
    ]


def measure_transforms(
    built: Built,
    transforms: Sequence[Transform],
    seconds: float,
    on_progress: Callable[[int, int, str], None],
) -> list[dict[str, Any]]:
    """A row for each, after one for no transform at all. `seconds` is the time for one row."""
    rig = Rig(built)
    rows: list[dict[str, Any]] = []
    for chosen in [(), *((transform,) for transform in transforms)]:
        name = describe(chosen[0]) if chosen else "none"
        on_progress(len(rows), len(transforms) + 1, name)
        row: dict[str, Any] = {"transform": name, "images_per_second": None, "error": None}
        try:
            row["images_per_second"] = chain_timer(rig, chosen)(seconds)
        except ValueError as error:  # such as mixing, on data with no labels
            row["error"] = str(error)
        rows.append(row)
    return rows


def race_chains(built: Built, chains: Sequence[Sequence[Transform]], seconds: float) -> list[float]:
    """Each list's median rate. They take turns, so that a drift in the machine favours none."""
    rig, rounds = Rig(built), 3
    timers = [chain_timer(rig, chain) for chain in chains]
    rates = [[timer(seconds / rounds / len(timers)) for timer in timers] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*rates, strict=True)]
