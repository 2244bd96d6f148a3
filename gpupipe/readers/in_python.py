"""Data that the program already holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import ArrayLike

from gpupipe.pipeline import Pipeline, recipe_of
from gpupipe.plan.joining import joined_recipe
from gpupipe.plan.recipe import Recipe
from gpupipe.sources.arrays import array_source
from gpupipe.sources.dataset import dataset_source
from gpupipe.sources.tables.sequence import sequence_source


def from_arrays(
    images: ArrayLike, labels: ArrayLike | None = None, **fields: ArrayLike
) -> Pipeline:
    """Read NumPy arrays or memory maps, which stay on the host. `decode` is optional.

    They are read a batch at a time, so a memory map is never copied or read whole. A loader reads
    ahead, so make a new one after you change an array in place.

    Args:
        images: `[samples, height, width]`, with or without channels: uint8, uint16, or floats from
            0 to 1. Or `[samples, features]`, which pass through unchanged.
        labels: Class numbers, class names, lists of names or floats, a row for each sample.
        **fields: Further arrays. `mask`, `boxes`, `box_labels`, `keypoints` and `target` move with
            the images, and have the shapes in docs/augmentation.md. Any other comes along as it is,
            and one with a value for each sample can serve `filter` and `split`.

    Example:
        pixels = np.zeros((100, 32, 32, 3), np.uint8)  # or np.load("x.npy", mmap_mode="r")
        arrays = gp.from_arrays(pixels, np.arange(100) % 10, site=np.arange(100) // 25)

    Notes:
        - A `target` is a second image if it has the images' height and width, or a whole multiple
          of them. It keeps its type and scale. bool, and integers of 32 bits or more, are class
          numbers and go by the nearest pixel. In any other shape it is like any other field.
        - An array with a value for each pixel under another name, such as `depth`, is refused
          wherever the image is resized, moved or mixed. Its values might be classes, amounts or
          directions, so name it `mask` or `target` to say which, or flatten it if it is no picture.
          That covers a stack of planes, and a map with the image's proportions from 32 pixels, or
          from 8 if it is a whole fraction. A field of `from_files` follows only where `decode`
          stretches the image to its size.
    """
    return Pipeline(Recipe(array_source(images, labels, **fields)))


def from_sequence(
    rows: Any,
    image: str = "image",
    label: str | Sequence[Any] | None = "label",
    classes: Iterable[Any] | None = None,
    mask: str | None = None,
) -> Pipeline:
    """Read anything with `len(rows)` and `rows[i]`, such as a list or a `datasets.Dataset`.

    ArrayRecord's and TFDS's data sources have that form too. The shuffle is exact.

    Args:
        rows: Dicts, `(image, label)` pairs, serialised `tf.train.Example`s or bare images. With
            `mask="mask"`, `(image, mask)` pairs.
        image: The key of the image: encoded bytes, `{bytes, path}`, a path, a Pillow image or an
            array. The last two go through Python's slower decoder, so keep images encoded where you
            can. For TFDS, that is `decoders={"image": tfds.decode.SkipDecoding()}`.
        label: The key of the label, or None. Or the labels themselves, which spares a pass over all
            the rows, and leaves no fields.
        classes: The class names, in the order of their numbers. By default Hugging Face's.
        mask: The key of a mask, in any of the image's forms.

    Example:
        pets = gp.from_sequence([("photos/cat/0.jpg", "cat"), ("photos/dog/0.jpg", "dog")])

    Notes:
        - A `datasets.Dataset` gives its files undecoded, and its labels by column. With
          `set_transform` it is read row by row, as any other sequence is.
        - Rows are read by one thread at a time, and must be the same each time. One that raises is
          a bad sample. A sample is known by its place, so add rows at the end.
        - A disk cache is refused, since nothing tells when the rows change.
    """
    return Pipeline(Recipe(sequence_source(rows, image, label, classes, mask)))


def from_dataset(dataset: tf.data.Dataset, *, classes: Iterable[Any] | None = None) -> Pipeline:
    """Read an unbatched `tf.data.Dataset`, such as one of TFDS.

    It must be able to start again: `build` looks at a few elements, and each epoch reads it anew.

    Args:
        dataset: Dicts with an `"image"`, `(image, label)` pairs, `(image, label, weight)` or bare
            images. An image is an encoded file, or an array of any size with its channels last. A
            `mask` or a `target` may vary in size with it.
        classes: The class names, which one-hot labels, text labels and mixing need.

    Example:
        files = tf.data.Dataset.list_files("photos/*/*.jpg", shuffle=False)
        pairs = files.map(lambda path: (tf.io.read_file(path), tf.strings.split(path, "/")[-2]))
        pets = gp.from_dataset(pairs, classes=["cat", "dog"])

    Notes:
        - Leave shuffling to the pipeline, since shards, resuming and `index` rely on a fixed order.
          `shard` refuses a dataset that shuffles itself, unless by a seed and only once. Nothing
          can see into a generator.
        - Nested keys are joined with `/`. Other entries with no fixed shape are left out, with a
          warning.
        - The length is the dataset's cardinality. It is unknown after `filter`, for a generator,
          and in TensorFlow 1's graph mode.
    """
    return Pipeline(Recipe(dataset_source(dataset, classes)))


def concat(*pipelines: Pipeline) -> Pipeline:
    """The samples of several pipelines, one after another, with their classes matched by name.

    Each may have chosen its samples and its labels' mode. All other calls come after `concat`.

    Args:
        *pipelines: Files and plain shards in any mix, compressed shards with any shards, or arrays
            of one shape. Boxes must come from one format, or from COCO and VOC.

    Example:
        both = gp.concat(gp.from_folder("photos"), gp.from_csv("scans.csv"))

    Notes:
        - The classes keep the order of a source that has them all. Otherwise they are sorted if
          each source's are, and else stay as they come. Bare numbers can't be matched with names,
          and names that differ only in letter case are refused.
        - A source that lacks a field gets `""` or NaN, or 1 for `weight`.
        - A sample's `index` is its place in its own source, plus the sizes of the sources before
          it.
        - Records can't be joined if their pixels differ in size, are wide integers or come from
          `parse`. Give one `from_tfrecord` a list of patterns instead.
    """
    for each in pipelines or [None]:
        if not isinstance(each, Pipeline):
            raise TypeError(
                f"concat takes pipelines, as in concat(a, b), but got {type(each).__name__}."
            )
    return Pipeline(joined_recipe([recipe_of(each) for each in pipelines]))
