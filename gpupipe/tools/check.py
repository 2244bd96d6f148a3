"""Reads every sample of a recipe's source, and sums up what is there and what is wrong."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gpupipe.base import limits, machine
from gpupipe.base.arguments import Size
from gpupipe.base.lanes import HOST
from gpupipe.decoding import which_way_up
from gpupipe.decoding.graph.pixels import OUT_OF_RANGE
from gpupipe.decoding.label_frame import FIRST_REFUSED, WHICH_WAY, LabelFrames, describe_doubt
from gpupipe.decoding.libraries import fallback
from gpupipe.decoding.libraries.fallback import ImageInfo, UnreadableImage
from gpupipe.decoding.libraries.masks import has_colours
from gpupipe.errors import DataError, warn
from gpupipe.plan import contents
from gpupipe.plan.plan import Plan
from gpupipe.plan.recipe import Recipe
from gpupipe.sources import listing
from gpupipe.sources.bands import bands_among
from gpupipe.sources.class_lists import ClassLists
from gpupipe.sources.reading import Fetch, not_finite
from gpupipe.sources.source import Source

_REMOTE_THREADS = 32
_MOST_MASK_VALUES = 1000


class _Finding(NamedTuple):
    row: int
    problem: str | None = None
    info: ImageInfo | None = None
    digest: bytes = b""
    mask_values: tuple[int, ...] = ()
    doubt: int = 0
    doubt_text: str = ""


@dataclass
class CheckReport:
    """All but `samples` and `bad` describe the usable samples only."""

    samples: int = 0
    bad: list[dict[str, Any]] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    boxes: dict[str, int] | None = None
    formats: Counter[str] = field(default_factory=Counter)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # as stored: height, width
    mask_values: set[int] = field(default_factory=set)
    duplicates: list[dict[str, Any]] = field(default_factory=list)
    doubts: list[dict[str, Any]] = field(default_factory=list)  # about the frame of the labels

    def size_spread(self) -> dict[str, list[int]]:
        """The height and width of the smallest, the median and the largest image, by area."""
        ordered = sorted(self.sizes, key=lambda size: (size[0] * size[1], size))
        if not ordered:
            return {}
        reached = np.cumsum([self.sizes[size] for size in ordered])
        median = ordered[int(np.searchsorted(reached, reached[-1] / 2))]
        return {"smallest": [*ordered[0]], "median": [*median], "largest": [*ordered[-1]]}

    def as_json(self) -> dict[str, Any]:
        return {
            "samples": self.samples,
            "classes": self.classes,
            "bad": self.bad,
            "boxes": self.boxes,
            "formats": dict(self.formats.most_common()),
            "sizes": self.size_spread() | {"distinct": len(self.sizes)},
            "mask_values": sorted(self.mask_values) or None,
            "duplicates": self.duplicates,
            "doubts": self.doubts,
        }


def check(recipe: Recipe, on_progress: Callable[[int, int | None], None]) -> CheckReport:
    """Decode all of each selected sample, under the limits of the recipe's `decode`."""
    plan, source = Plan(recipe), recipe.source
    if source.endless:
        raise ValueError("An endless dataset can't be checked. Remove its own .repeat().")
    labels, total = plan.labels, plan.size or source.size
    values: Any = labels and labels.values
    samples = source.reader(in_sequence=False).each(plan.rows)
    if not source.has_table:
        values = {}
        samples = _noting_labels(samples, values)

    report, usable = CheckReport(), []
    first_with: dict[bytes, int] = {}
    copies: dict[int, list[int]] = {}
    doubted: dict[int, list[_Finding]] = {}
    for finding in _inspect_all(recipe, samples):
        row, info = finding.row, finding.info
        report.samples += 1
        on_progress(report.samples, total)
        if info is None:
            report.bad.append({"path": source.name(row), "reason": finding.problem, "index": row})
            continue
        usable.append(row)
        if finding.doubt:
            doubted.setdefault(finding.doubt, []).append(finding)
            doubt = {"path": source.name(row), "reason": finding.doubt_text, "index": row}
            report.doubts.append(doubt)
        report.formats[_format_name(info)] += 1
        report.sizes[info.height, info.width] += 1
        if len(report.mask_values) < _MOST_MASK_VALUES:
            report.mask_values.update(finding.mask_values)
        if (first := first_with.setdefault(finding.digest, row)) != row:
            copies.setdefault(first, [first]).append(row)

    for example, *others in doubted.values():
        names = listing.some([source.name(each.row) for each in others])
        warn(
            f"{source.name(example.row)}: {example.doubt_text}."
            + f" Likewise {names}." * bool(names)
        )
    for _, group in sorted(copies.items()):
        differ = labels is not None and len({values[row].tobytes() for row in group}) > 1
        report.duplicates.append({"paths": [*map(source.name, group)], "labels_differ": differ})
    if labels is not None and labels.mode != "float":
        report.classes = _count(labels.classes, _classes_of(values, usable))
    if (objects := source.objects) is not None:
        report.boxes = _count(objects.classes, objects.labels[np.isin(objects.owners, usable)])
    return report


def _noting_labels(
    samples: Iterable[tuple[int, Fetch]], labels: dict[int, Any]
) -> Iterator[tuple[int, Fetch]]:
    """A dataset's labels come only with its samples."""
    for row, read in samples:
        labels[row] = read("label")
        yield row, read


def _inspect_all(recipe: Recipe, samples: Iterable[tuple[int, Fetch]]) -> Iterator[_Finding]:
    """In order and in parallel, with only a few samples in memory."""
    threads = _REMOTE_THREADS if listing.is_remote(recipe.source.location) else machine.cores() + 1
    waiting: deque[Future[_Finding]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for row, read in samples:
            waiting.append(pool.submit(_inspect, recipe, row, read))
            if len(waiting) > 4 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _inspect(recipe: Recipe, row: int, read: Fetch) -> _Finding:
    source = recipe.source
    if row in source.defects:
        return _Finding(row, source.defects[row])
    try:
        for entry, spec in source.payload.items():
            takes_nan = entry == "image" and recipe.decode and recipe.decode.value_range
            if spec.dtype.is_floating and not takes_nan and not np.isfinite(read(entry)).all():
                raise UnreadableImage(not_finite(entry))
        image = read("image")
        encoded = isinstance(image, bytes)
        if encoded and not image and (reason := source.why_empty(row)):
            raise UnreadableImage(reason)
        is_one_file = recipe.decode is not None and len(bands_among(source.payload)) == 1
        channels = recipe.decode.channels if recipe.decode and is_one_file else 1
        info = (
            _describe_file(recipe, image, channels) if encoded else _describe_array(recipe, image)
        )
        _check_further_files(recipe, row, read, info)
        own, size, doubt, doubt_text = _frame(recipe, row, read, info)
        mask_values = _mask_values(recipe, row, read, own, size)
    except (UnreadableImage, ImportError, DataError) as error:
        return _Finding(row, str(getattr(error, "reason", error)))
    content = image if encoded else str(image.shape).encode() + image.tobytes()
    digest = hashlib.sha256(content).digest()[:16]
    return _Finding(row, None, info, digest, mask_values, doubt, doubt_text)


def _describe_file(recipe: Recipe, data: bytes, channels: int, entry: str = "image") -> ImageInfo:
    decode, limit = recipe.decode, _max_pixels(recipe)
    info = fallback.describe_image(data, max_pixels=limit)
    wanted = decode.conversion if decode else fallback.Conversion(channels, "uint8", limit)
    wanted = replace(wanted, channels=channels, ranges=wanted.ranges[:channels])
    if entry == "target":
        is_measured = not (info.is_picture or wanted.ranges or wanted.max_value)
        wanted = replace(wanted, unasked=(), dtype="float32" if is_measured else wanted.dtype)
    # Only a conversion tells whether signed or float values are in range, and bands enough.
    has_range = info.bits > 16 or (info.bits > 8 and info.format not in ("PNG", "DICOM"))
    has_range |= info.bits > 8 and decode is not None and decode.refuses_deep_files
    if has_range or info.format == "TIFF" or channels not in (1, 3, 4):
        fallback.decode_image(data, wanted)
    return info


def _check_further_files(recipe: Recipe, row: int, read: Fetch, image: ImageInfo) -> None:
    """A target's, and those of the other bands."""
    source, scale = recipe.source, recipe.decode.target_scale if recipe.decode else None
    has_file = source.has_table and source.payload.get("target") == source.payload["image"]
    for entry in [
        *bands_among(source.payload)[1:],
        *["target"] * bool(has_file and source.payload["image"].dtype == "string"),
    ]:
        try:
            info = _describe_file(recipe, read(entry), 1, entry)
        except (UnreadableImage, DataError) as error:
            reason = getattr(error, "reason", error)
            raise UnreadableImage(f"its {entry} {source.file(entry, row)}: {reason}") from error
        own, frame = (info.height, info.width), (image.height, image.width)
        if max(info.orientation, image.orientation) > 4:
            own, frame = (min(own), max(own)), (min(frame), max(frame))
        times = max(own[0] // frame[0], 1) if entry == "target" else 1
        spare = [mine - whole * times for mine, whole in zip(own, frame, strict=True)]
        if min(spare) < 0 or max(spare) >= times or (scale and times not in (1, scale)):
            raise UnreadableImage(
                f"its {entry} is {info.width} x {info.height}, "
                f"but the image is {image.width} x {image.height}"
            )


def _describe_array(recipe: Recipe, image: np.ndarray) -> ImageInfo:
    scaled = recipe.decode and not (recipe.decode.max_value or recipe.decode.value_range)
    if scaled and image.dtype.kind == "f" and not 0 <= image.min() <= image.max() <= 1:
        raise UnreadableImage(OUT_OF_RANGE)
    height, width, channels = (*image.shape, 1, 1)[:3]
    return ImageInfo(f"{image.dtype} array", height, width, channels, 8 * image.itemsize)


def _frame(recipe: Recipe, row: int, read: Fetch, info: ImageInfo) -> tuple[Size, Size, int, str]:
    """The `own` and the `size` of the labels' frame, and its doubt, also in words."""
    source, stored = recipe.source, (info.height, info.width)
    sizes = source.objects.sizes if source.objects else None
    stated = stored if sizes is None else tuple(sizes[row])
    annotated = recipe.decode.annotated if recipe.decode else None
    if info.orientation <= 1 and stated in (stored, (0, 0)):
        return stored, stored, 0, ""
    frames, doubt = LabelFrames(source, annotated, has_python=True), 0
    with tf.device(HOST):
        given = tf.constant(row), tf.constant(stored, tf.float32), tf.constant(info.orientation)
        if sizes is not None:
            frame, doubt = frames.with_doubt(*given)
        elif source.objects is None and "mask" in source.payload and annotated is None:
            return _frame_of_mask(source, read("mask"), *given[1:])
        else:
            frame = frames.of(*given)
    text = describe_doubt(int(doubt), frame.own.numpy(), stated)
    if int(doubt) >= FIRST_REFUSED:
        raise UnreadableImage(text)
    own, size = ((int(each[0]), int(each[1])) for each in (frame.own, frame.size))
    return own, size, int(doubt), text


def _frame_of_mask(
    source: Source, mask: Any, stored: tf.Tensor, orientation: tf.Tensor
) -> tuple[Size, Size, int, str]:
    """It may lie either way, as long as something tells which."""
    is_file = isinstance(mask, bytes)
    *sides, own = fallback.frame_of(lambda _: mask) if is_file else (*mask.shape[:2], 1)
    evidence = int(which_way_up.by_size(stored, orientation, tf.constant(sides, tf.float32)))
    if own == 1 and evidence == which_way_up.UNSURE == which_way_up.ways(source, "mask")[evidence]:
        raise UnreadableImage(WHICH_WAY)
    height, width = map(int, stored.numpy())
    return (height, width), (width, height) if orientation > 4 else (height, width), 0, ""


def _mask_values(recipe: Recipe, row: int, read: Fetch, own: Size, size: Size) -> tuple[int, ...]:
    source = recipe.source
    if not source.has_masks:
        return ()
    listed = recipe.decode.mask_values if recipe.decode else None
    try:
        mask = read("mask") if "mask" in source.payload else np.zeros(0)
        if isinstance(mask, bytes):
            known = contents.mask_format(source, listed, _max_pixels(recipe), list).listed
            mask = fallback.decode_mask(mask, max_pixels=_max_pixels(recipe), listed=known)
        if source.objects and source.objects.masks:
            mask = source.objects.masks.make(row, *size, mask)
    except (UnreadableImage, DataError, ValueError) as error:
        raise UnreadableImage(f"its mask: {getattr(error, 'reason', error)}") from error
    if mask.shape[:2] not in (own, size):
        raise UnreadableImage(
            f"its mask is {mask.shape[1]} x {mask.shape[0]}, but the image is {own[1]} x {own[0]}"
        )
    if mask.dtype.kind == "f":
        return ()
    values = tuple(map(int, np.unique(mask)))
    if (
        listed
        and not has_colours([*dict(listed)])
        and (strays := set(values) - dict(listed).keys())
    ):
        raise UnreadableImage(f"its mask holds {min(strays)}, which mask_values doesn't list")
    return values


def _max_pixels(recipe: Recipe) -> int:
    return recipe.decode.max_pixels if recipe.decode else limits.PIXELS


def _format_name(info: ImageInfo) -> str:
    colours = {1: "grey", 2: "grey and alpha", 3: "colour", 4: "colour and alpha"}
    return f"{info.format}, {info.bits}-bit {colours.get(info.channels, f'× {info.channels}')}"


def _classes_of(values: Any, rows: list[int]) -> np.ndarray:
    """Every class that these rows have, once for each."""
    if isinstance(values, ClassLists):
        return values.pairs(np.array(rows, np.int64))[1]
    own = np.array([values[row] for row in rows])
    return np.nonzero(own)[1] if own.ndim == 2 else own


def _count(names: tuple[str, ...] | None, numbers: np.ndarray) -> dict[str, int]:
    """In the order of the classes, with 0 for those that have nothing."""
    counts = Counter(numbers.tolist())
    if not names:
        return {str(number): count for number, count in sorted(counts.items())}
    return {name: counts[number] for number, name in enumerate(names)}
