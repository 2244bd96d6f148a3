"""A picture of samples beside their augmentations, with their targets on top."""

from __future__ import annotations

import colorsys
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpupipe.base.schema import PICTURES
from gpupipe.device.annotations import ANNOTATIONS
from gpupipe.device.augmentation import Augmentation
from gpupipe.errors import printable
from gpupipe.transforms.base import Transform
from gpupipe.transforms.output import Lambda, Rescale, scale_and_offset, scales_target
from gpupipe.transforms.scans import Standardize

Arrays = Mapping[str, np.ndarray]
Names = Sequence[Any] | None
Color = tuple[int, int, int]
Tag = tuple[tuple[float, float, float, float], str, int]  # its corners, its text and its class

_SHORTEST, _LONGEST = 160, 320  # the limits of a picture's longer side
_LINE, _GAP = 18, 8
PAPER, _INK = (245, 245, 245), (30, 30, 30)
_MASK_OPACITY = 100  # of 255
# How many names of boxes a picture may show, and the share of it that they may cover.
_MOST_TAGS, _MOST_TAGGED = 6, 0.08


def draw_preview(
    originals: Arrays,
    augmented: Sequence[Arrays],
    *,
    augmentation: Augmentation,
    classes: Names,
    box_classes: Names,
    files: Sequence[str] = (),
) -> Image.Image:
    """A row for each sample: the original, then each view that each of `augmented` has."""
    count = len(originals["image"])
    if count == 0:
        raise ValueError("There are no samples to preview.")
    columns, titles = [originals], ["original"]
    chain = [step.transform for step in augmentation.outline()]
    for number, batch in enumerate(augmented):
        if augmentation.is_channels_first():
            planar = (name for name in PICTURES if name in batch and batch[name].ndim == 4)
            batch = {**batch, **{name: np.moveaxis(batch[name], 1, -1) for name in planar}}
        schema = augmentation.schema_of(batch)
        plain = {**batch, "image": _undo_rescaling(batch["image"], chain)}
        if scaled := [each for each in chain if scales_target(each)]:
            plain["target"] = _undo_rescaling(batch["target"], scaled)
        for view, start in enumerate(range(0, len(plain["image"]), count)):
            rows = slice(start, start + count)
            columns.append(_rows(plain, rows))
            titles.append(f"augmented {number * augmentation.views + view + 1}")
            for name in schema.named("target"):
                columns.append({"image": _as_pictures(plain[name][rows], schema[name].scale)})
                titles.append("its target")

    # All pictures share one scale, so that their sizes can be compared.
    frame = np.max([column["image"].shape[1:3] for column in columns], axis=0)
    scale = _scale_for(int(frame.max()))
    height, width = max(round(frame[0] * scale), 1), max(round(frame[1] * scale), _SHORTEST)
    across, down = width + _GAP, height + _LINE * (2 if files else 1) + _GAP
    sheet = Image.new("RGB", (_GAP + across * len(columns), _GAP + _LINE + down * count), PAPER)
    pen = ImageDraw.Draw(sheet)
    untagged: set[int] = set()  # the classes of boxes that were too crowded for their names
    for row, file in enumerate(files):
        write(pen, (_GAP, _GAP + 2 * _LINE + row * down + height), file, sheet.width - 2 * _GAP)
    for place, column in enumerate(columns):
        left = _GAP + place * across
        write(pen, (left, _GAP), titles[place], width)
        for row in range(count):
            sample, top = _rows(column, row), _GAP + _LINE + row * down
            picture = _picture(sample, scale, augmentation.fill.mask_value, box_classes, untagged)
            sheet.paste(picture, (left, top))
            words = [f"#{sample['index']}"] if place == 0 and "index" in sample else []
            words += [_label_text(sample["label"], classes)] if "label" in sample else []
            write(pen, (left, top + height + 2), "  ".join(words), width)
    return _with_legend(sheet, sorted(untagged), box_classes) if untagged else sheet


def _with_legend(sheet: Image.Image, labels: list[int], names: Names) -> Image.Image:
    tags, left, top = [], _GAP, sheet.height
    for label in labels:
        text = _fitted(_name(label, names), _SHORTEST - 4)
        if left + (length := round(_font().getlength(text)) + 4) > sheet.width - _GAP:
            left, top = _GAP, top + _LINE
        tags.append(((left, top, left + length, top + 13), text, label))
        left += length + _GAP
    longer = Image.new("RGB", (sheet.width, top + _LINE + _GAP), PAPER)
    longer.paste(sheet)
    _draw_tags(ImageDraw.Draw(longer), tags)
    return longer


def _rows(batch: Arrays, rows: int | slice) -> Arrays:
    shown = ("image", "index", "label", *ANNOTATIONS)
    return {name: np.asarray(batch[name][rows]) for name in shown if name in batch}


def _scale_for(longest: int) -> float:
    """The zoom factor. Small images get a whole number, which keeps their pixels equal in size."""
    return min(_LONGEST / longest, -(-_SHORTEST // longest))


def _undo_rescaling(image: np.ndarray, chain: Sequence[Transform]) -> np.ndarray:
    image = np.asarray(image).astype(np.float32)
    for each in reversed(chain):
        if isinstance(each, Rescale):
            # A later transform may have changed the number of channels.
            scale, offset = (
                part if part.size == image.shape[-1] else part.mean()
                for part in scale_and_offset(each)
            )
            image = (image - offset) / scale
    return _stretched(image) if any(map(_has_own_range, chain)) else image


def _as_pictures(targets: np.ndarray, step: int) -> np.ndarray:
    """As large as their images."""
    planes = targets[:, step // 2 :: step, step // 2 :: step]
    planes = planes if planes.ndim == 4 else planes[..., None]
    return _stretched(planes / np.iinfo(planes.dtype).max if planes.dtype.kind == "u" else planes)


def _has_own_range(transform: Transform) -> bool:
    is_users = not type(transform).__module__.startswith("gpupipe.")
    return isinstance(transform, Lambda | Standardize) or is_users


def _stretched(images: np.ndarray) -> np.ndarray:
    """Each image that lies well outside 0 to 1, from its darkest value to its brightest."""
    images = np.nan_to_num(images.astype(np.float32), posinf=1, neginf=0)
    low, high = (extreme(images, (1, 2, 3), keepdims=True) for extreme in (np.min, np.max))
    is_outside = (low < -0.1) | (high > 1.1)
    return np.where(is_outside, (images - low) / np.maximum(high - low, 1e-12), images)


def _picture(
    sample: Arrays, scale: float, mask_fill: int, box_classes: Names, untagged: set[int]
) -> Image.Image:
    pixels = np.nan_to_num(sample["image"].astype(np.float32)).clip(0, 1)
    pixels = pixels[..., [0, 1, 2] if pixels.shape[-1] >= 3 else [0, 0, 0]]
    frame = np.array(pixels.shape[1::-1])
    width, height = (max(round(side * scale), 1) for side in frame)
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS
    picture = Image.fromarray((pixels * 255 + 0.5).astype(np.uint8))
    picture = picture.resize((width, height), resampling)
    if "mask" in sample:
        tint = _tint(sample["mask"], mask_fill).resize(picture.size, Image.Resampling.NEAREST)
        tint = _outlined(tint)
        picture.paste(tint, mask=tint)
    pen, factors = ImageDraw.Draw(picture), np.array(picture.size) / frame
    if "boxes" in sample:
        boxes = sample["boxes"] * np.tile(factors, 2)
        untagged |= _draw_boxes(pen, boxes, sample.get("box_labels"), box_classes, picture.size)
    if "keypoints" in sample:
        _draw_keypoints(pen, sample["keypoints"] * np.append(factors, 1))
    return picture


def _color(number: int) -> Color:
    """Steps of the golden angle keep neighbouring numbers far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + number * 0.618034) % 1, 0.7, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def _tint(mask: np.ndarray, fill: int) -> Image.Image:
    """A colour for each value. 0 is clear, and an ignore label that fills the border is white."""
    planes = np.nan_to_num(np.atleast_3d(mask).astype(np.float64))
    values = planes.max(axis=-1)
    if planes.shape[-1] > 1:  # a channel for each class
        classes, strength = (planes.argmax(axis=-1) + 1).astype(float), values.clip(0, 1)
    elif (values % 1).any():  # a soft mask, or a depth map
        classes, strength = np.ones_like(values), np.abs(values) / max(np.abs(values).max(), 1)
    else:
        classes, strength = values, values != 0
    found, places = np.unique(classes, return_inverse=True)
    colors = np.array([_color(int(each) - 1) for each in found])[places.reshape(values.shape)]
    layer = np.dstack([colors, strength * _MASK_OPACITY])
    if fill:
        layer[(planes == fill).all(axis=-1)] = 255, 255, 255, _MASK_OPACITY
    return Image.fromarray(layer.astype(np.uint8))


def _outlined(tint: Image.Image) -> Image.Image:
    """Give each region an opaque edge, so that it isn't mistaken for the image's own colour."""
    layer = np.array(tint)
    around = np.pad(layer, [(1, 1), (1, 1), (0, 0)], "edge")
    neighbours = [around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]]
    rim = (np.array(neighbours) != layer).any(axis=(0, 3)) & (layer[..., 3] == _MASK_OPACITY)
    layer[rim, 3] = 255
    return Image.fromarray(layer)


def _draw_boxes(
    pen: ImageDraw.ImageDraw,
    boxes: np.ndarray,
    labels: np.ndarray | None,
    names: Names,
    size: tuple[int, int],
) -> set[int]:
    """Gives the classes whose names it left out, because they would bury the boxes."""
    outlines, tags = [], list[Tag]()
    for row, (x0, y0, x1, y1) in enumerate(boxes.clip(-_LONGEST, 2 * _LONGEST).round().tolist()):
        label = 0 if labels is None else int(labels[row])
        if label < 0 or not (boxes[row, 2:] > boxes[row, :2]).all():
            continue
        outlines.append(((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), _color(label)))
        if labels is not None:
            text = _fitted(_name(label, names), size[0] - 4)
            length = _font().getlength(text) + 4
            left, top = max(min(x0, size[0] - length), 0), max(y0 - 14, 0)
            tags.append(((left, top, left + length, top + 13), text, label))
    places = [place for place, _, _ in tags]
    covered = sum(right - left for left, _, right, _ in places) * 14 / (size[0] * size[1])
    is_crowded = len(tags) > (2 if covered > _MOST_TAGGED else _MOST_TAGS) or any(
        a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
        for a, b in itertools.combinations(places, 2)
    )
    for corners, color in outlines:
        pen.rectangle(corners, outline=color, width=1 if is_crowded else 2)
    if is_crowded:
        return {label for _, _, label in tags}
    _draw_tags(pen, tags)  # last, so that no outline strikes through a name
    return set()


def _draw_tags(pen: ImageDraw.ImageDraw, tags: Sequence[Tag]) -> None:
    for place, text, label in tags:
        pen.rectangle(place, fill=_color(label))
        pen.text((place[0] + 2, place[1]), text, _INK, _font())


def _draw_keypoints(pen: ImageDraw.ImageDraw, keypoints: np.ndarray) -> None:
    """Each point of an object has its own colour, so that a swap of left and right shows."""
    for place in np.argwhere(keypoints[..., 2] > 0):
        x, y, _ = keypoints[tuple(place)]
        if abs(x) < 2 * _LONGEST and abs(y) < 2 * _LONGEST:
            pen.ellipse((x - 3, y - 3, x + 3, y + 3), fill=_color(int(place[-1])), outline=_INK)


def _name(label: int, names: Names) -> str:
    return str(names[label] if names is not None and 0 <= label < len(names) else label)


def _label_text(label: np.ndarray, classes: Names) -> str:
    values = label.ravel().tolist()
    if label.dtype.kind in "OSU":
        return ", ".join(
            v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values
        )
    named = classes is not None and label.ndim == 1 and len(values) == len(classes)
    if not named and len(values) == 1:
        return _name(values[0], classes) if label.dtype.kind in "iu" else f"{values[0]:.4g}"
    if not all(0 <= value <= 1 for value in values) or not (named or len(values) > 4):
        names = [f"{_name(n, classes)} " if named else "" for n in range(len(values))]
        return ", ".join(f"{name}{value:.4g}" for name, value in zip(names, values, strict=True))
    shares = sorted(enumerate(values), key=lambda pair: -pair[1])
    parts = [
        _name(n, classes if named else None) + (f" {share:.2f}" if share < 0.995 else "")
        for n, share in shares
        if share >= 0.005
    ]
    return ", ".join(parts) or "(no class)"


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:  # Pillow's own font has few letters beyond ASCII
        return ImageFont.load_default(12)


@functools.cache
def _legible(letter: str) -> str:
    """The letter, or its escape code if the font would draw it as an empty box."""
    if letter.isascii():
        return letter
    own, missing = (bytes(_font().getmask(each)) for each in (letter, "\uffff"))
    return letter.encode("unicode_escape").decode() if own == missing else letter


def _fitted(text: str, width: int) -> str:
    """Shorten `text` to one line of at most `width` pixels."""
    text = "".join(map(_legible, printable(text[:_LONGEST])))
    if _font().getlength(text) <= width:
        return text
    text = text[: max(width // 3, 0)]
    while text and _font().getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."


def write(pen: ImageDraw.ImageDraw, place: tuple[int, int], text: str, width: int) -> None:
    pen.text(place, _fitted(text, width), _INK, _font())
