"""Files that hold many images each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from gpupipe import habits
from gpupipe.base import arguments
from gpupipe.pipeline import Pipeline
from gpupipe.plan.recipe import Recipe
from gpupipe.readers import Path
from gpupipe.sources.shards.array_layout import Told
from gpupipe.sources.shards.parsed import parsed_source
from gpupipe.sources.shards.tar import tar_source
from gpupipe.sources.shards.tfrecord import tfrecord_source
from gpupipe.sources.tables.parquet import parquet_source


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
    """Read TFRecord shards of `tf.train.Example`s, plain or compressed with gzip or zlib.

    Every other key that holds one number, or one text of up to 4,096 bytes, becomes a field. It is
    `""` or NaN where a record lacks it, and one named like a batch's entry gets the prefix
    `stored_`. See docs/sources.md for patterns, shuffling and damaged shards.

    Args:
        pattern: A file, a folder, a glob, a range such as `"train-{000..127}"`, or a list.
        image: The key of the image: an encoded file, a serialised tensor, raw bytes or a list of
            numbers. By default `image`, `image/encoded`, `image_raw` or `img_raw`. If there is
            none, the error lists the keys that were found.
        label: The key of the label, by default `label` or `image/class/label`. Or a list of keys
            with a number each.
        classes: The class names, in the order of their numbers. By default they come from TFDS's
            files, or are `"0"` up to the largest label.
        mask: The key of a mask, in any of the image's forms. By default `segmentation_mask` or
            `image/segmentation/class/encoded`.
        shape: For pixels whose size the records don't state: `(height, width, channels)`, or as
            they are stored if channels come first.
        dtype: The type of raw pixels, such as `"uint16"`, where their length doesn't tell.
        crowd: Keep the boxes that are marked as crowds. Boxes are read from TFDS's `objects/*`, or
            from Object Detection's `image/object/*`.
        parse: Your own function from a serialised record to `(image, label)` or a dict, with
            nothing random in it. `image`, `label` and `mask` then name the entries that it returns.

    Example:
        records = gp.from_tfrecord("records/train-*")
        scans = gp.from_tfrecord("scans.tfrecord", image="png", label="finding")

        def parse(record):
            features = {"png": tf.io.FixedLenFeature([], "string")}
            return {"image": tf.io.parse_single_example(record, features)["png"]}

        parsed = gp.from_tfrecord("scans.tfrecord", parse=parse)

    Notes:
        - TFDS's own files beside the shards say which keys to read, how they are encoded, what the
          classes are, and how many records each shard must have.
        - An integer label is that class number, and is never shifted. ImageNet's records count from
          1, so they have 1,001 classes unless you add `.labels("int", first=1)`. Under a key such
          as `age`, which doesn't contain `label`, `class`, `cls` or `categor`, values other than 0
          to K - 1 need `.labels("int")` or `.labels("float")`.
        - A text label is a class's name. A number or a one-hot row may also be stored as bytes or
          as a serialised tensor, and other binary labels are refused. -1 in every record means no
          labels, as in TFDS's test splits.
        - A list of integers or texts is several classes, and equally long lists of 0 and 1 are
          flags. Other equally long lists are several classes if each rises, and one label for each
          head if any has a number twice. `.labels("multi_hot")` or `.labels("float")` chooses.
        - Boxes keep their stored class numbers, and an unused 0 is named `background`. With
          `classes`, boxes that have a class name are numbered by its place in that list.
        - Raw pixels get their shape from each record's `height`, `width` and `depth` or `channels`,
          or from its `shape`. Their type is told by their length and their values. Where that isn't
          enough, the error lists the `shape` or `dtype` that fits. With one size for all, `decode`
          is optional.
        - Float pixels keep their values. Integers that were widened for storing become uint8 or
          uint16 if those of 16 records fit, and otherwise floats. `decode(value_range=...)` gives
          them one scale whatever they hold. A record of another length, or with values beyond that
          type, is a bad sample.
        - `parse` may also return a `mask`, a `target`, a `weight`, `boxes` in pixels with their
          `box_labels`, and any fields. Return the image still encoded if you can: the parser then
          runs only once for each record. A record on which it fails is a bad sample.
        - Indexes and disk caches know a parser by its ops and constants, so an edit rebuilds them.
          With one that calls Python, reads other files or uses a lookup table, the shards are
          scanned on every run.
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
    """Read WebDataset shards, plain or compressed with gzip, bzip2 or xz.

    Members that share a path up to the first dot of the file name are one sample, and need not be
    neighbours. `0001.jpg` is its image, `0001.cls` or `0001.label` its label, and `0001.mask.png`
    or `0001.seg.png` its mask. Labels are read as in `from_tfrecord`.

    Args:
        pattern: A file, a folder, a glob, a range such as `"train-{000..127}.tar"`, or a list.
        image: The image's extension, such as `"left.jpg"`, where a sample has several.
        label: The label's extension, or a key of the sample's `.json`. By default `"cls"`.
        classes: The class names, in the order of their numbers.
        mask: The extension of a mask.

    Example:
        shards = gp.from_tar("shards/train-{000..001}.tar")

    Notes:
        - The shared path is the field `key`. Each top-level number or text of `0001.json` is a
          field too, or the label if it is named `cls` or `label`. A small text such as `0001.txt`
          is a field named by its extension.
        - Hidden files, `__MACOSX`, `README` and the like are no samples. Any other member that
          isn't read, such as `0001.npy`, gets a warning.
        - Links and sparse members can't be read. Pack with `tar --dereference --hard-dereference`.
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

    It needs `pip install ".[parquet]"`. Listing reads the small columns and no image.

    Args:
        pattern: A file, a folder, a glob or a list.
        image: The column of encoded bytes, or of Hugging Face's `{bytes, path}`. A path with no
            bytes starts at the Parquet file's folder.
        label: The column of labels, which are read as in `from_tfrecord`, or None.
        classes: The class names, by default Hugging Face's. The same names in another order
            renumber the labels, and other names rename them.
        mask: A column of masks, in the same form as the images.

    Example:
        table = gp.from_parquet("data/train-*.parquet")

    Notes:
        - Parquet is read a row group at a time. Up to 64 MiB of images stay in memory, and are
          shuffled exactly. More go through a buffer, from row groups in a random order, and
          `explain()` says so. `cache("memory")` or a cache's folder makes the shuffle exact again.
        - A stream holds a page of each open row group, and opens as many as make 32 MiB, from 1 to
          16. pyarrow puts up to 1,024 images in a page, so for a small `ram_budget` write row
          groups of about 100, as Hugging Face does.
        - Beside a null, a field's integers become floats, or text if a float would round them.
        - A null image or label, a damaged row group and a column that one file lacks make bad
          samples. A file whose footer can't be read counts as one. A file that is rewritten while
          it is in use raises `DataError`.
    """
    return Pipeline(Recipe(parquet_source(pattern, image, label, classes, mask)))
