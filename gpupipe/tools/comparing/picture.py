"""Samples of both sides of a comparison, one above the other."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw

from gpupipe.show import drawing
from gpupipe.tools.comparing.looks import as_pixels
from gpupipe.tools.comparing.pair import Pair, listed
from gpupipe.tools.comparing.samples import PICTURES

_SIDE, _LINE, _GAP = 144, 18, 8


def draw(pair: Pair, count: int) -> Image.Image:
    """Each side is scaled by its own range, which its title gives."""
    rows = [
        (f"{title} {name}", side, name)
        for name in PICTURES
        for title, side in zip(("old", "new"), pair.sides, strict=True)
        if name in side and side.batches[0][name].ndim >= 3
    ]
    count = min(count, *(len(side.rows("image")) for side in pair.sides))
    step, height = _SIDE + _GAP, _SIDE + 2 * _LINE + _GAP
    sheet = Image.new(
        "RGB", (_GAP + max(count, 2) * step, _GAP + len(rows) * height), drawing.PAPER
    )
    pen = ImageDraw.Draw(sheet)
    for number, (title, side, name) in enumerate(rows):
        pictures, top = [*map(as_pixels, side.rows(name)[:count])], _GAP + number * height
        low, high = min(each.min() for each in pictures), max(each.max() for each in pictures)
        text = f"{title}: {[*side.rows(name)[0].shape]}, from {low:.3g} to {high:.3g}"
        drawing.write(pen, (_GAP, top), text, sheet.width - _GAP)
        for column, pixels in enumerate(pictures):
            left = _GAP + column * step
            sheet.paste(_thumbnail((pixels - low) / ((high - low) or 1)), (left, top + _LINE))
            if name == "image" and "label" in side:
                label = np.ravel(side.rows("label")[column])
                drawing.write(pen, (left, top + _LINE + _SIDE + 2), listed(label), _SIDE)
    return sheet


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    shown = pixels[..., :3] if pixels.shape[-1] in (3, 4) else pixels[..., 0]
    picture = Image.fromarray((np.nan_to_num(shown) * 255).round().astype(np.uint8))
    scale = _SIDE / max(picture.size)
    size = (max(round(picture.width * scale), 1), max(round(picture.height * scale), 1))
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
