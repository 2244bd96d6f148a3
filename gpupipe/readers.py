"""The `from_*` functions, which start a pipeline."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import tensorflow as tf
from numpy.typing import ArrayLike

from gpupipe import habits
from gpupipe.base import arguments
from gpupipe.pipeline import Pipeline, recipe_of
from gpupipe.plan.joining import joined_recipe
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.arrays import array_source
from gpupipe.sources.dataset import dataset_source
from gpupipe.sources.detection.coco import coco_source
from gpupipe.sources.detection.voc import voc_source
from gpupipe.sources.detection.yolo import yolo_source
from gpupipe.sources.files.csv import csv_source, frame_source
from gpupipe.sources.files.folder import folder_source
from gpupipe.sources.files.lists import files_source
from gpupipe.sources.shards.array_layout import Told
from gpupipe.sources.shards.parsed import parsed_source
from gpupipe.sources.shards.tar import tar_source
from gpupipe.sources.shards.tfrecord import tfrecord_source
from gpupipe.sources.tables.parquet import parquet_source
from gpupipe.sources.tables.sequence import sequence_source

Path = str | os.PathLike[str]


def from_folder(
    path: Path,
    classes: Iterable[str] | None = None,
    masks: Path | None = None,
    mask_suffix: str = "",
    *,
    targets: Path | None = None,
    image_suffix: str = "",
    target_suffix: str = "",
) -> Pipeline:
    """Read a folder for each class, or one flat folder with no labels.

    Args:
        path: A local folder or a bucket. Classes and files are sorted by name, as text.
        classes: The class folders in another order. `[]` reads every image with no labels.
        masks: A folder of masks, matched to the images by stem.
        mask_suffix: What a mask's stem has in addition, such as `"_mask"`.
        targets: A folder of second images, matched like masks, which become the batch's `target`.
        image_suffix: What an image's stem has that its mask's or target's lacks, such as `"x4"`.
            Only images with it are read.
        target_suffix: What a target's stem has in addition, such as `"_HR"`.

    Example:
        pairs = gp.from_folder("small", targets="large", image_suffix="x4")
    """
    suffixes = image_suffix, target_suffix
    return Pipeline(Recipe(folder_source(path, classes, masks, mask_suffix, targets, *suffixes)))


def from_csv(
    path: Path,
    image: str | Sequence[str] = "path",
    label: str | Sequence[str] | None = "label",
    root: Path | None = None,
    mask: str | None = None,
    classes: Iterable[Any] | None = None,
    label_sep: str | None = None,
    *,
    target: str | None = None,
) -> Pipeline:
    """Read the images that a manifest lists. Its other columns come along as fields.

    Args:
        path: The manifest, with any common separator and encoding.
        image: The column of image paths, or a list of columns with a file for each band.
        label: The column of labels, a list of columns, or None.
        root: Where relative paths start. By default, at the manifest's folder.
        mask: The column of mask paths.
        classes: The class names, in the order of their numbers.
        label_sep: What separates several classes in one cell.
        target: The column of paths to second images, which become the batch's `target`.
    """
    return Pipeline(Recipe(csv_source(path, image, label, root, mask, classes, label_sep, target)))


def from_dataframe(
    frame: Any,
    image: str | Sequence[str] = "path",
    label: str | Sequence[str] | None = "label",
    root: Path | None = None,
    mask: str | None = None,
    classes: Iterable[Any] | None = None,
    label_sep: str | None = None,
    *,
    target: str | None = None,
) -> Pipeline:
    """As `from_csv`, for a pandas DataFrame or any mapping of columns.

    Rows count by position, from 0. Without `root`, relative paths start at the working folder.
    A label's cell may hold a list of classes, and an image's its encoded bytes or Hugging Face's
    `{bytes, path}`.
    """
    return Pipeline(
        Recipe(frame_source(frame, image, label, root, mask, classes, label_sep, target))
    )


def from_files(
    paths: Iterable[Path],
    labels: Iterable[Any] | None = None,
    classes: Iterable[Any] | None = None,
    masks: Iterable[Path] | None = None,
    *,
    targets: Iterable[Path] | None = None,
    **fields: Iterable[Any],
) -> Pipeline:
    """Read a list of image files, in the order given.

    Args:
        paths: Local files or a bucket's. Relative paths start at the working folder.
        labels: Class numbers, class names, lists of classes or floats, one for each path.
        classes: The class names, in the order of their numbers.
        masks: A mask file for each path.
        targets: A second image for each path, which becomes the batch's `target`.
        **fields: Further columns, such as `patient` or `weight`.
    """
    return Pipeline(Recipe(files_source(paths, labels, classes, masks, fields, targets)))


def concat(*pipelines: Pipeline) -> Pipeline:
    """The samples of several pipelines, one after another, with their classes matched by name.

    Each may have chosen its samples and its labels' mode. All other calls come after `concat`.
    """
    for each in pipelines or [None]:
        if not isinstance(each, Pipeline):
            raise TypeError(
                f"concat takes pipelines, as in concat(a, b), but got {type(each).__name__}."
            )
    return Pipeline(joined_recipe([recipe_of(each) for each in pipelines]))


def from_arrays(
    images: ArrayLike, labels: ArrayLike | None = None, **fields: ArrayLike
) -> Pipeline:
    """Read NumPy arrays or memory maps, which stay on the host. `decode` is optional.

    Args:
        images: `[samples, height, width]`, with or without channels: uint8, uint16, or floats
            from 0 to 1. Or `[samples, features]`, which pass through unchanged.
        labels: Class numbers, class names or floats, a row for each sample.
        **fields: Further arrays, such as `mask`, `boxes`, `box_labels`, `keypoints` or `weight`.
            A `target` of the images' height and width is a second image, and moves with them.
    """
    return Pipeline(Recipe(array_source(images, labels, **fields)))


@habits.naming_counterparts
def from_tfrecord(
    pattern: Path | Iterable[Path],
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    *,
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
    shape: Sequence[int] | None = None,
    dtype: str | None = None,
    crowd: bool = False,
    parse: Callable[[tf.Tensor], Any] | None = None,
) -> Pipeline:
    """Read TFRecord shards, plain or compressed. Each is indexed once.

    Args:
        pattern: A file, a folder, a glob, a range such as `"train-{000..127}"`, or a list.
        image: The key of the image: an encoded file, a serialised tensor, raw bytes or a list of
            numbers. The TFDS, ImageNet and Object Detection layouts need no keys.
        label: The key of the label, or a list of keys with a number each.
        classes: The class names, in the order of their numbers.
        mask: The key of a mask, in any of the image's forms.
        shape: For pixels whose size the records don't state: `(height, width, channels)`, or as
            they are stored if channels come first.
        dtype: The type of raw pixels, such as `"uint16"`, where their length doesn't tell.
        crowd: Keep the boxes that are marked as crowds.
        parse: Your own function from a serialised record to `(image, label)` or a dict, with
            nothing random in it. `image`, `label` and `mask` then name the entries that it returns.

    Example:
        records = gp.from_tfrecord("records/train-*").shuffle().decode(224).batch(64)
    """
    told, crowd = Told.checked(shape, dtype), arguments.one_of("crowd", crowd, (False, True))
    if parse is None:
        return Pipeline(Recipe(tfrecord_source(pattern, image, label, classes, mask, told, crowd)))
    if told != Told() or crowd or arguments.is_sequence(label):
        raise ValueError("parse decides what a record holds, so leave out shape, dtype and crowd.")
    names: Any = {"image": image, "label": label, "mask": mask}
    return Pipeline(Recipe(parsed_source(pattern, parse, names, classes)))


def from_tar(
    pattern: Path | Iterable[Path],
    *,
    image: str | None = None,
    label: str | None = None,
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
) -> Pipeline:
    """Read WebDataset shards, plain or compressed. Each is indexed once.

    Args:
        pattern: A file, a folder, a glob, a range such as `"train-{000..127}.tar"`, or a list.
        image: The image's extension, such as `"left.jpg"`, where a sample has several.
        label: The label's extension, or a key of the sample's `.json`. By default `"cls"`.
        classes: The class names, in the order of their numbers.
        mask: The extension of a mask.
    """
    return Pipeline(Recipe(tar_source(pattern, image, label, classes, mask)))


def from_parquet(
    pattern: Path | Iterable[Path],
    image: str = "image",
    label: str | None = "label",
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
) -> Pipeline:
    """Read Parquet files, as Hugging Face and pyarrow write them. Other columns become fields.

    Args:
        pattern: A file, a folder, a glob or a list.
        image: The column of encoded bytes, or of Hugging Face's `{bytes, path}`.
        label: The column of labels, or None.
        classes: The class names, in the order of their numbers. By default Hugging Face's.
        mask: A column of masks, in the same form as the images.

    Example:
        photos = gp.from_parquet("data/train-*.parquet").shuffle().decode(224).batch(64)
    """
    return Pipeline(Recipe(parquet_source(pattern, image, label, classes, mask)))


def from_sequence(
    rows: Any,
    image: str = "image",
    label: str | Sequence[Any] | None = "label",
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
) -> Pipeline:
    """Read anything with `len(rows)` and `rows[i]`, such as a list or a `datasets.Dataset`.

    Args:
        rows: Dicts, `(image, label)` pairs or serialised `tf.train.Example`s.
        image: The key of the image: encoded bytes, a path, a Pillow image or an array.
        label: The key of the label, or None. Or the labels themselves, which spares a pass over
            all the rows.
        classes: The class names, in the order of their numbers. By default Hugging Face's.
        mask: The key of a mask, in any of the image's forms.

    Example:
        photos = gp.from_sequence([("cat.jpg", "cat"), ("dog.jpg", "dog")]).decode(224).batch(2)
    """
    return Pipeline(Recipe(sequence_source(rows, image, label, classes, mask)))


def from_dataset(dataset: tf.data.Dataset, *, classes: Iterable[Any] | None = None) -> Pipeline:
    """Read an unbatched `tf.data.Dataset`, such as one of TFDS.

    Args:
        dataset: Dicts with an `"image"`, or `(image, label)` pairs. Images are encoded or arrays.
        classes: The class names, which one-hot labels, text labels and mixing need.
    """
    return Pipeline(Recipe(dataset_source(dataset, classes)))


def from_coco(
    annotations: Path,
    images: Path,
    *,
    classes: Iterable[str] | None = None,
    crowd: bool | None = None,
    masks: Literal["semantic", "instance"] | None = None,
) -> Pipeline:
    """Read boxes, and any keypoints, from a COCO file.

    Args:
        annotations: The JSON file.
        images: The folder that its file names are relative to.
        classes: The category names, in the order of their numbers in `box_labels`.
        crowd: Whether to keep crowd boxes. By default they get no box, but have their class in a
            semantic mask.
        masks: Draw the polygons and run lengths as a `mask`. It holds 0 for background, else 1 +
            the class (`"semantic"`) or 1 + the row in `boxes` (`"instance"`).
    """
    source = coco_source(annotations, images, classes=classes, crowd=crowd, masks=masks)
    return Pipeline(Recipe(source))


def from_voc(
    root: Path,
    *,
    split: str | Sequence[str] | None = None,
    classes: Iterable[str] | None = None,
    difficult: bool | None = None,
    masks: Literal["semantic", "instance"] | None = None,
) -> Pipeline:
    """Read boxes from Pascal VOC's XML files.

    Args:
        root: The folder that holds `Annotations` and `JPEGImages`.
        split: The name of a list in `ImageSets`, such as `"train"`; several; or `"all"`. Data
            that has several splits needs it.
        classes: The class names, in the order of their numbers in `box_labels`.
        difficult: False leaves out the boxes that are marked difficult.
        masks: `"semantic"` reads `SegmentationClass` with its own values. `"instance"` reads
            `SegmentationObject` as 0 for background, else 1 + the row in `boxes`.
    """
    source = voc_source(root, split=split, classes=classes, difficult=difficult, masks=masks)
    return Pipeline(Recipe(source))


def from_yolo(
    root: Path,
    *,
    split: str | Sequence[str] | None = None,
    classes: Iterable[str] | None = None,
    masks: Literal["semantic", "instance"] | None = None,
) -> Pipeline:
    """Read boxes, and any keypoints, from YOLO's text files.

    Args:
        root: The data set's folder, or its YAML file.
        split: Such as `"train"`; several; or `"all"`. Data that has several splits needs it.
        classes: Names for the class numbers, where the data set has none.
        masks: Draw the outlines as a `mask`, as `from_coco` does.
    """
    return Pipeline(Recipe(yolo_source(root, split=split, classes=classes, masks=masks)))
