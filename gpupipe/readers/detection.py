"""Images with boxes, keypoints and outlines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from gpupipe.pipeline import Pipeline
from gpupipe.plan.recipe import Recipe
from gpupipe.readers import Path
from gpupipe.sources.detection.coco import coco_source
from gpupipe.sources.detection.voc import voc_source
from gpupipe.sources.detection.yolo import yolo_source


def from_coco(
    annotations: Path,
    images: Path,
    *,
    classes: Iterable[str] | None = None,
    crowd: bool | None = None,
    masks: Literal["semantic", "instance"] | None = None,
) -> Pipeline:
    """Read boxes, and any keypoints, from a COCO file.

    Classes are in the order of their ids, and `image_id` is a field. LVIS files are read too. See
    docs/sources.md for the rules that all three formats of boxes share.

    Args:
        annotations: The JSON file.
        images: The folder that its file names are relative to.
        classes: The category names in the order of their numbers in `box_labels`. It may leave some
            out.
        crowd: True keeps the boxes of crowds, and False drops crowds altogether. By default they
            get no box, but have their class in a semantic mask.
        masks: Draw the polygons and run lengths as a `mask`, which needs `pip install ".[coco]"`.
            It holds 0 for background, else 1 + the class (`"semantic"`) or 1 + the row in `boxes`
            (`"instance"`).

    Example:
        cells = gp.from_coco("instances.json", "scans", masks="instance")

    Notes:
        - Categories that share a name, as Roboflow's parent does, are listed as `fish (0)` and
          `fish (1)`. `"fish"` selects both.
        - A file that is listed under several ids is one sample, with the first id. A polygon with
          no `bbox` gets the box around it. CVAT's painted masks are objects, though it marks them
          as crowds.
        - A keypoint is visible if it was labelled, even as occluded. Those named alike but for left
          and right swap under a mirror. If the names don't tell, a mirror is refused until you give
          `augment(keypoint_pairs=...)`. Categories with different keypoints share one list of all
          the names.
        - Masks are drawn in Python as a sample is read, so not on a tf.data service. They are
          uint16 for instances and from 255 classes, and otherwise uint8. Where objects overlap, the
          smaller one is on top. An image with a box that has no outline is a bad sample. An object
          whose class is left out, or whose box has become padding, is background.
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
        root: The folder that holds `Annotations` and `JPEGImages` (or `images`), or XML files
            beside their images. They are matched by name, or else by `<filename>`.
        split: The name of a list in `ImageSets`, such as `"train"`; several; or `"all"`. Data that
            has several splits needs it.
        classes: The class names in the order of their numbers in `box_labels`. It may leave some
            out. By default they are the sorted names of all splits, so that every split numbers
            them alike. It is needed if two differ only in letter case.
        difficult: False leaves out the boxes that are marked difficult. By default they are kept,
            with a warning that True silences.
        masks: `"semantic"` reads `SegmentationClass` with its own values, and 255 for borders.
            `"instance"` reads `SegmentationObject` as 0 for background and borders, else 1 + the
            row in `boxes`.

    Example:
        cells = gp.from_voc("voc", difficult=False)

    Notes:
        - `split="val"` reads `val.txt` in `ImageSets/Main` (with `masks`, first in `Segmentation`)
          or elsewhere in `ImageSets`, or else the folder `val`. `split="cat_val"` reads the images
          with cats.
        - VOC counts pixels from 1 and includes the last, so `xmin` 1 to `xmax` 10 becomes 0 to 10.
          Files with CVAT's or Label Studio's header count from 0, and keep their numbers.
          Roboflow's lose 1 from all four. A box that CVAT has rotated becomes the upright box
          around it.
        - An image with no XML file gets a warning. A file that declares XML entities is refused.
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

    Labels lie in a `labels` folder that mirrors `images`, or beside the images. Their class numbers
    are always kept.

    Args:
        root: The data set's folder, or its YAML file.
        split: Such as `"train"`; several; or `"all"`. Data that has several splits needs it.
        classes: Names for the class numbers. By default they come from the YAML file, or from a
            `classes.txt` or `obj.names` in the root or beside the labels.
        masks: Draw the outlines as a `mask`, as `from_coco` does. Without it, an outline gives only
            the box around it.

    Example:
        cells = gp.from_yolo("yolo", split="train")

    Notes:
        - `split="train"` reads the YAML file's entry of that name, and raises if any of it is
          missing. With no entry it reads the folders of that name, or a list such as `train.txt` or
          `autosplit_train.txt`. Folders such as `train` and `val` fill a `split` field.
        - A folder in which no image has a label file holds bad samples, unless its name says
          `background` or `negative`. One empty label file settles that too.
        - Label Studio's `notes.json` gives the numbers of its `classes.txt`. A number with no name
          is its own name.
        - Keypoints need `kpt_shape`, and swap under a mirror by `flip_idx` or by their `kpt_names`.
        - A track id after any box, or a confidence after every box of a file, is ignored, with a
          warning.
    """
    return Pipeline(Recipe(yolo_source(root, split=split, classes=classes, masks=masks)))
