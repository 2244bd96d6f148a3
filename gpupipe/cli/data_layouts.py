"""Tells which reader a folder, a file or a pattern needs."""

from __future__ import annotations

import contextlib
import posixpath
import re
import warnings
from collections.abc import Callable

from gpupipe.cli.layout import Layout
from gpupipe.cli.output import working
from gpupipe.errors import DataError, warn
from gpupipe.pipeline import Pipeline
from gpupipe.readers.detection import from_coco, from_voc, from_yolo
from gpupipe.readers.files import from_csv, from_folder
from gpupipe.readers.shards import from_tar, from_tfrecord
from gpupipe.sources import listing
from gpupipe.sources.detection.yolo_config import NAME_LISTS, SPLITS
from gpupipe.sources.shards.patterns import find_shards
from gpupipe.sources.shards.tar import TarFormat
from gpupipe.sources.shards.tfrecord_scan import TFRecordFormat

_SHARD_READERS = {
    TFRecordFormat(None, None, None): from_tfrecord,
    TarFormat(None, None, None): from_tar,
}


def read_data(target: str, layout: Layout) -> Pipeline:
    path = listing.absolute(target, "TARGET")
    # Indexing shards shows its own progress.
    if (read_shards := _shard_reader(path)) is not None:
        has_pixels = read_shards is from_tfrecord
        layout.allow("shards", "image", "label", "masks", *["shape"] * has_pixels)
        more = {} if layout.shape is None else {"shape": _parse_shape(layout.shape)}
        return read_shards(path, image=layout.image, label=layout.label, mask=layout.masks, **more)
    with working("Listing the samples"):
        return _folder(path, layout) if listing.is_folder(path) else _file(path, layout)


def _parse_shape(text: str) -> tuple[int, ...]:
    sides = re.split(r"\s*[x×,]\s*", text.lower().strip("()[] "))
    if len(sides) not in (2, 3) or not all(map(str.isdecimal, sides)):
        raise ValueError(f"--shape must be like 32x32x3, not {text!r}.")
    return tuple(map(int, sides))


def _shard_reader(path: str) -> Callable[..., Pipeline] | None:
    if listing.is_folder(path) and _has_images(path):
        return None  # An archive or records that lie beside images are not what was meant.
    for kind, reader in _SHARD_READERS.items():
        with warnings.catch_warnings(), contextlib.suppress(DataError):
            warnings.simplefilter("ignore")  # The reader repeats them.
            if kind.is_shard(find_shards(path, kind.kind, kind.is_shard)[0]):
                return reader
    return None


def _has_images(folder: str) -> bool:
    return any(
        listing.extension(name) in listing.IMAGE_EXTENSIONS
        for _, names in listing.walk(folder)
        for name in names
    )


def _file(path: str, layout: Layout) -> Pipeline:
    if not listing.is_file(path):
        raise ValueError(
            f"{path} matches no TFRecord or tar shards. For images, give their folder."
        )
    extension = listing.extension(path)
    if extension == "json":
        return _coco(path, layout)
    if extension in ("yaml", "yml"):
        layout.allow("YOLO data")
        return from_yolo(path, split="all")
    if extension in ("csv", "tsv", "txt"):
        return _manifest(path, layout)
    raise ValueError(
        f"{path} is not a CSV, a TFRecord or tar shard, or a COCO or YOLO file. "
        "For images, give their folder."
    )


def _manifest(path: str, layout: Layout) -> Pipeline:
    def read(label: str | None) -> Pipeline:
        return from_csv(path, layout.image or "path", label, layout.root, layout.masks)

    try:
        return read(layout.label or "label")
    except DataError as error:
        if layout.label is not None or "label=None" not in error.reason:
            raise
    pipeline = read(None)
    warn(f'{path} has no column "label", so it is read with no labels. Name one with --label.')
    return pipeline


def _coco(path: str, layout: Layout) -> Pipeline:
    """The images lie beside the file, in images/, or as in COCO's own download."""
    layout.allow("COCO data", "root")
    folder = posixpath.dirname(path)
    split = listing.stem(posixpath.basename(path)).rpartition("_")[2]
    bases = [folder, posixpath.dirname(folder)]
    if posixpath.basename(folder).lower() != "annotations":
        bases.pop()
    places = (listing.join(base, name) for base in bases for name in (split, "images"))
    return from_coco(path, layout.root or next(filter(listing.is_folder, places), folder))


def _folder(path: str, layout: Layout) -> Pipeline:
    if layout.masks is None and (annotated := _annotated_folder(path, layout)) is not None:
        return annotated
    layout.allow("a folder of images", "masks")
    inner = {name.lower(): listing.join(path, name) for name in listing.entries(path)[0]}
    if inner.keys() == {"images", "masks"}:
        return _with_masks(inner["images"], layout.masks or inner["masks"])
    return from_folder(path) if layout.masks is None else _with_masks(path, layout.masks)


def _with_masks(images: str, masks: str) -> Pipeline:
    """Masks may all end in something such as _mask, which the images don't."""
    mask_ending, image_ending = (_common_ending(folder) for folder in (masks, images))
    suffix = mask_ending if mask_ending != image_ending else ""
    return from_folder(images, masks=masks, mask_suffix=suffix)


def _common_ending(folder: str) -> str:
    names = listing.list_images(listing.absolute(folder, "--masks"))
    endings = {"".join(re.findall(r"[-_.][a-zA-Z]+$", listing.stem(name))) for name in names}
    return endings.pop() if len(endings) == 1 else ""


def _annotated_folder(path: str, layout: Layout) -> Pipeline | None:
    """Detection data, where the folder's layout leaves no doubt."""
    folders, files = listing.entries(path)
    inner = {name.lower(): listing.join(path, name) for name in folders}
    beside = [listing.join(path, name) for name in files]
    if "annotations" in inner:
        folder = inner["annotations"]
        beside += [listing.join(folder, name) for name in listing.entries(folder)[1]]
    # Roboflow keeps each split's labels in that split's folder.
    for folder in sorted(inner[split] for split in inner.keys() & SPLITS.keys()):
        beside += [listing.join(folder, name) for name in listing.entries(folder)[1]]

    xml = [file for file in beside if listing.extension(file) == "xml"]
    if xml and b"<annotation" in listing.read_bytes(xml[0], 4096).lower():
        layout.allow("Pascal VOC data")
        return from_voc(path, split="all")
    has_names = not {"data.yaml", "dataset.yaml", *NAME_LISTS}.isdisjoint(files)
    if (has_names or "labels" in inner) and _has_yolo_labels(path):
        layout.allow("YOLO data")
        return from_yolo(path, split="all")
    documents = [file for file in beside if listing.extension(file) == "json"]
    coco = list(filter(_is_coco, documents)) if len(documents) <= 16 else []
    if len(coco) > 1:
        raise ValueError(f"{path} has several COCO files. Give one: {listing.some(coco)}.")
    return _coco(coco[0], layout) if coco else None


def _has_yolo_labels(folder: str) -> bool:
    """Whether any text file has an image's name."""
    stems: dict[bool, set[str]] = {True: set(), False: set()}
    for _, names in listing.walk(folder):
        for name in names:
            if (extension := listing.extension(name)) in ("txt", *listing.IMAGE_EXTENSIONS):
                stems[extension == "txt"].add(listing.stem(name))
    return not stems[True].isdisjoint(stems[False])


def _is_coco(path: str) -> bool:
    content = listing.read_bytes(path)
    return all(key in content for key in (b'"images"', b'"annotations"', b'"categories"'))
