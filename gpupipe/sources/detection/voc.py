"""Pascal VOC: an XML file of boxes for each image, and maybe a PNG of classes or objects."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from gpupipe.base import arguments
from gpupipe.errors import DataError, warn
from gpupipe.sources import listing, parts
from gpupipe.sources.detection.annotations import (
    AnnotatedImage,
    Box,
    annotated_source,
    coordinates,
    file_named,
    plain_name,
    stated_size,
    turned,
)
from gpupipe.sources.detection.masks import KINDS
from gpupipe.sources.detection.strays import StrayLabels
from gpupipe.sources.files.listed import ListedFiles
from gpupipe.sources.labels import class_names
from gpupipe.sources.parts import Split
from gpupipe.sources.text import read_lines, read_text

_MASK_FOLDERS = {"semantic": "SegmentationClass", "instance": "SegmentationObject"}
_TASKS = ("Main", "Segmentation", "Layout", "Action", "")  # the folders of ImageSets
_FROM_ZERO = ("CVAT", "Label Studio")  # these write a box's edges


@dataclass
class _Annotation:
    path: str
    filename: str = ""
    size: tuple[float, float] = (0, 0)
    boxes: list[tuple[Box, bool]] = field(default_factory=list)  # with whether it is difficult
    defect: str | None = None
    tool: str = ""


def voc_source(
    root: Any,
    *,
    split: Split = None,
    classes: Iterable[Any] | None = None,
    difficult: bool | None = None,
    masks: str | None = None,
) -> ListedFiles:
    """The images under `root`, or those of a split.

    Boxes marked difficult are kept unless `difficult=False`.
    """
    root, chosen = listing.absolute(root, "root"), class_names(classes)
    masks = arguments.one_of("masks", masks, KINDS)
    listing.require_folder(root)
    folder = _subfolder(root, "jpegimages", "images")
    images = defaultdict(list)
    for name in listing.list_images(folder):
        if name.partition("/")[0] not in _MASK_FOLDERS.values():
            images[listing.stem(name)].append(listing.join(folder, name))
    annotations = _annotations(_subfolder(root, "annotations"), images.keys())
    if images.keys().isdisjoint(annotations):
        faulty = next((f"; {each.defect}" for each in annotations.values() if each.defect), "")
        raise DataError(
            root,
            f"has {len(images):,} images and {len(annotations):,} XML files, none named alike"
            f"{faulty}. Give the folder that holds Annotations and JPEGImages.",
        )

    splits, known = parts.chosen(split), images.keys() | annotations.keys()
    if splits is None:
        parts.require_one(root, _declared(root, images))
    if splits is None or splits == [parts.ALL]:
        keys, location = sorted(images), root
        if orphans := [each.path for key, each in annotations.items() if key not in images]:
            warn(f"{root}: XML files that have no image are left out: {listing.some(orphans)}.")
    else:
        each = (_split_keys(root, name, known, masks is not None) for name in splits)
        keys = list(dict.fromkeys(itertools.chain(*each)))
        location = f"{root} ({', '.join(splits)})"
    samples, bare, hard = [], [], 0
    strays = StrayLabels(root, {annotations[key].path for key in images if key in annotations})
    for key in keys:
        paths, annotation = images.get(key, []), annotations.get(key)
        sample = AnnotatedImage(paths[0] if paths else listing.join(folder, f"{key}.jpg"))
        if not paths:
            sample.defect = f"does not exist, though the split {split!r} lists it"
        elif len(paths) > 1:
            sample.defect = f"shares its name, and so its annotation, with {paths[1]}"
        elif annotation is None:
            sample.defect = strays.defect_of(sample.path)
            bare += [sample.path] * (sample.defect is None)
        else:
            sample.upright = annotation.tool == "Label Studio"
            sample.defect, sample.size = annotation.defect, annotation.size
            sample.boxes = [
                box._replace(wanted=False) if marked and difficult is False else box
                for box, marked in annotation.boxes
            ]
            hard += sum(marked for _, marked in annotation.boxes)
        samples.append(sample)
    if masks:
        _add_masks(root, _MASK_FOLDERS[masks], zip(keys, samples, strict=True))
    if bare:
        warn(
            f"{root}: images with no XML file are read as having no objects: {listing.some(bare)}."
        )
    if hard and difficult is None:
        warn(
            f"{root}: boxes marked difficult are kept ({hard:,}). Leave them out with "
            "difficult=False, or silence this with difficult=True."
        )
    # From every annotation, so that all splits number their classes alike.
    names = {box.name for annotation in annotations.values() for box, _ in annotation.boxes}
    spellings = Counter(name.casefold().rstrip(".") for name in names if len(name) > 1)
    alike = sorted(name for name in names if spellings[name.casefold().rstrip(".")] > 1)
    if alike and not chosen:
        raise ValueError(
            f"{root}: the classes {listing.some(alike)} look like one. Spell them alike in the XML "
            "files, or if they differ, list all the classes in classes=[...]."
        )
    listed = chosen or tuple(sorted(names))
    return annotated_source("voc", location, folder, samples, listed, masks=masks)


def _declared(root: str, keys: Iterable[str]) -> list[str]:
    """The splits that ImageSets lists, or that the images' folders are named for."""
    folders = [listing.join(_subfolder(root, "imagesets"), task) for task in _TASKS]
    files = [
        name for each in filter(listing.is_folder, folders) for name in listing.entries(each)[1]
    ]
    lists = {listing.stem(name) for name in files if listing.extension(name) == "txt"}
    plain = parts.siblings(filter(parts.part_named, lists))
    return [*(plain or parts.siblings(lists) or parts.among_folders(keys))]


def _add_masks(root: str, name: str, samples: Iterable[tuple[str, AnnotatedImage]]) -> None:
    folder = _subfolder(root, name.lower())
    if folder == root:
        raise DataError(listing.join(root, name), "does not exist, and masks= reads its PNGs.")
    found = {listing.stem(each): each for each in listing.list_images(folder)}
    for key, sample in samples:
        sample.mask = listing.join(folder, found.get(key, f"{key}.png"))
        if key not in found and not sample.defect:
            sample.defect = (
                f"has no mask: {sample.mask} does not exist. "
                "To read only the images that have one, give a split of ImageSets/Segmentation"
            )


def _subfolder(root: str, *names: str) -> str:
    """The first of `names` that `root` has, in any case; else `root` itself."""
    folders = {name.lower(): name for name in listing.entries(root)[0]}
    return next((listing.join(root, folders[name]) for name in names if name in folders), root)


def _annotations(folder: str, image_keys: Iterable[str]) -> dict[str, _Annotation]:
    """The annotations by image, matched by the XML file's own name or else by its <filename>."""
    found = {
        listing.stem(prefix + name): _read(listing.join(folder, prefix + name))
        for prefix, names in sorted(listing.walk(folder))
        for name in names
        if listing.extension(name) == "xml"
    }
    images = set(image_keys)
    for key in [key for key in found if key not in images]:
        filename = posixpath.basename(found[key].filename.replace("\\", "/"))
        named = posixpath.join(posixpath.dirname(key), listing.stem(filename))
        if named in images and named not in found:
            found[named] = found.pop(key)
    return found


def _split_keys(root: str, split: str, known: set[str], has_masks: bool) -> list[str]:
    """The images that a file of ImageSets lists, or else those in a folder of that name."""
    tasks = ("Segmentation", *_TASKS) if has_masks else _TASKS
    folders = [listing.join(_subfolder(root, "imagesets"), task) for task in tasks]
    path = next(filter(None, (file_named(folder, f"{split}.txt") for folder in folders)), None)
    if path is None:
        if inside := sorted(key for key in known if f"/{split}/" in f"/{key}"):
            return inside
        files = [n for each in filter(listing.is_folder, folders) for n in listing.entries(each)[1]]
        splits = {listing.stem(n) for n in files if "_" not in n and n.endswith(".txt")}
        splits |= {key.partition("/")[0] for key in known if "/" in key}
        raise DataError(
            listing.join(root, "ImageSets", tasks[0], f"{split}.txt"),
            f"does not exist. The splits are: {', '.join(sorted(splits)) or 'none'}.",
        )
    keys, flagged, absent = [], dict[str, None](), 0
    for line in read_lines(path):
        # A class's own list, such as cat_train, marks the images without that class with -1.
        # Layout and Action list an image once for each person.
        name, flags = line, list[str]()
        while _key(name, known) not in known and (end := re.fullmatch(r"(.*\S)\s+(-?\d+)", name)):
            name, flags = end[1], [*flags, end[2]]
        if not flags:
            keys.append(_key(line, known))
        elif flags[0] == "-1":
            absent += 1
        else:
            flagged[_key(name, known)] = None
    if not keys and not flagged:
        raise DataError(path, "lists no images.")
    if absent:
        warn(f"{path}: the lines marked -1, which lack the class, are left out ({absent:,}).")
    return [*keys, *flagged]


def _key(line: str, known: set[str]) -> str:
    """A line is an image's name or its path, which PaddleDetection follows with the XML file's."""
    path = re.sub(r"\s+\S+\.xml$", "", line.replace("\\", "/"))
    inner = listing.stem(re.split(r"(?i)(?:^|/)(?:jpeg)?images/", path)[-1])
    return next((key for key in (line, listing.stem(path)) if key in known), inner)


def _read(path: str) -> _Annotation:
    annotation = _Annotation(path)
    try:
        text = read_text(path)
        # Entities can expand without bound or name other files, and no annotation needs them.
        if "<!ENTITY" in text:
            raise ValueError("it declares XML entities, which are refused")
        document = ElementTree.fromstring(text.lstrip())
        for element in document.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if document.tag == "annotations" and document.find("image") is not None:
            raise ValueError("it is CVAT's own XML. Export the labels as PASCAL VOC or COCO")
        if document.tag != "annotation":
            raise ValueError(f"its root is <{document.tag}>, not VOC's <annotation>")
        annotation.filename = document.findtext("filename", "").strip()
        annotation.size = stated_size(*map(document.findtext, ("size/height", "size/width")))
        annotation.tool = _tool(document)
        annotation.boxes = [_object(each, annotation.tool) for each in document.iter("object")]
    except DataError as error:
        annotation.defect = f"its annotation {path} {error.reason}"
    except (ElementTree.ParseError, ValueError) as error:
        annotation.defect = f"its annotation {path} can't be read: {error}"
    return annotation


def _tool(document: ElementTree.Element) -> str:
    """Each is known by its fixed header."""
    source = [document.findtext(f"source/{tag}", "") for tag in ("database", "annotation", "image")]
    if document.findtext("owner/name") == "Label Studio":
        return "Label Studio"
    if "roboflow" in source[0].lower():
        return "Roboflow"
    return "CVAT" if source == ["Unknown"] * 3 else ""


def _object(element: ElementTree.Element, tool: str) -> tuple[Box, bool]:
    name = plain_name(element.findtext("name", ""))
    edges = [element.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
    if None in edges:
        for kind in (kind for kind in ("robndbox", "polygon") if element.find(kind) is not None):
            raise ValueError(f"an <object> has a <{kind}> and no <bndbox>. Export it as COCO")
    if not name or None in edges:
        raise ValueError("each <object> needs a <name> and a <bndbox> of xmin, ymin, xmax, ymax")
    x0, y0, x1, y1 = coordinates(edges)
    # VOC counts pixels from 1 and includes the last. A box of a single point is a stray click, so
    # it is not widened, and is later dropped for having no area.
    mended = None
    if tool == "Roboflow":  # it adds 1 to the maxima as well, so that they reach the width + 1
        mended = max(x0 - 1, 0), max(y0 - 1, 0), x1 - 1, y1 - 1
    if tool not in _FROM_ZERO and (x0, y0) != (x1, y1):
        x0, y0 = max(x0 - 1, 0), max(y0 - 1, 0)
    for extra in element.iterfind("attributes/attribute[name='rotation']"):
        if degrees := coordinates([extra.findtext("value") or 0])[0]:
            x0, y0, x1, y1 = turned((x0, y0, x1, y1), degrees)
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Box((x0, y0, x1, y1), name, mended=mended), difficult
