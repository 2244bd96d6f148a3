"""The standard chain in torchvision, on the same images and device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.exported.timing import Work

_LAYOUTS = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}


def works(batches: Sequence[np.ndarray], side: int, on_gpu: bool) -> dict[str, Work]:
    """It draws once for each call, so draws for each sample take a call for each image.

    Its manual advises v2, tensors and uint8, and trying both layouts. A GPU resamples only floats,
    so converting first is tried too. Each way gets the set-up that is fastest for it.
    """
    if on_gpu and not torch.cuda.is_available():
        return {}
    device = "cuda" if on_gpu else "cpu"
    images = [torch.from_numpy(batch).to(device).permute(0, 3, 1, 2) for batch in batches]

    def wait(_: object) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    whole, single = {}, {}
    for (layout, order), early in itertools.product(_LAYOUTS.items(), (False, True)):
        inputs = [batch.contiguous(memory_format=order) for batch in images]
        chain, set_up = _chain(side, early), f"{'float32' if early else 'uint8'}, {layout}"
        each = functools.partial(_one_by_one, chain)
        whole[f"torchvision, one draw a batch ({set_up})"] = Work(chain, inputs, wait)
        single[f"torchvision, a draw a sample ({set_up})"] = Work(each, inputs, wait)
    return dict(min(ways.items(), key=lambda way: _trial(way[1])) for ways in (whole, single))


def _one_by_one(chain: v2.Compose, batch: torch.Tensor) -> torch.Tensor:
    return torch.stack([chain(image) for image in batch])


def _trial(work: Work) -> float:
    return min(work.seconds(len(work.inputs)) for _ in range(2))


def _chain(side: int, floats_first: bool) -> v2.Compose:
    steps = [
        v2.RandomResizedCrop(side, antialias=False),  # the exported chain has none either
        v2.RandomHorizontalFlip(),
        v2.RandomRotation(15, v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(brightness=0.2),
    ]
    steps.insert(0 if floats_first else len(steps), v2.ToDtype(torch.float32, scale=True))
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], inplace=True)
    return v2.Compose([*steps, normalize])
