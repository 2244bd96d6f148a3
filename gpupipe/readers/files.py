"""Image files, as a folder or a list names them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gpupipe.pipeline import Pipeline
from gpupipe.plan.recipe import Recipe
from gpupipe.readers import Path
from gpupipe.sources.files.csv import csv_source, frame_source
from gpupipe.sources.files.folder import folder_source
from gpupipe.sources.files.lists import files_source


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

    A class's folder is read to any depth. Classes and files are sorted as text, as Keras sorts
    them, so `10` comes before `9`. The folder is listed anew on each call.

    Args:
        path: A local folder or a bucket.
        classes: The class folders in another order. A name may have no folder, and a folder that
            isn't named is left out, with a warning. `[]` reads every image with no labels.
        masks: A folder of masks, matched to the images by stem.
        mask_suffix: What a mask's stem has in addition, such as `"_mask"`.
        targets: A folder of second images, matched like masks, which become the batch's `target`.
        image_suffix: What an image's stem has that its mask's or target's lacks, such as `"x4"`.
            Only images with it are read.
        target_suffix: What a target's stem has in addition, such as `"_HR"`.

    Example:
        photos = gp.from_folder("photos")
        scans = gp.from_folder("scans", masks="outlines", mask_suffix="_mask")

    Notes:
        - `scans/7.jpg` gets `outlines/7_mask.png`, or that name with any other image extension. The
          mask may lie at the image's relative path, or anywhere under `masks` if its name is
          unique. `masks` may be inside the image folder or, with a suffix, be that folder. Letter
          case counts only where it tells two images apart.
        - Folders such as `train` and `test` side by side are refused at any depth, so that held-out
          images aren't trained on. Give one of them, or name them in `classes` if they really are
          classes. A `test` that lacks some classes of the `train` beside it keeps the classes and
          numbers of `train`.
        - Dot files, `__MACOSX`, `Thumbs.db`, text files and the like are passed over. A file with
          an unknown extension is taken if it starts as an image does. Symbolic links are followed,
          unless they loop or repeat a folder.
        - A subfolder with no images counts as a class, and images beside the class folders are left
          out. Both get a warning. It is an error if half of all images would be left out.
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
        path: The manifest. Its separator may be a comma, a semicolon, a tab or a bar.
        image: The column of image paths, or a list of columns with a file for each band.
        label: The column of labels, or None. Or a list of columns that hold flags of 0 and 1,
            numbers or class names.
        root: Where relative paths start. By default, at the manifest's folder.
        mask: The column of mask paths.
        classes: The class names in the order of their numbers, or names for the numbers in the
            column.
        label_sep: What separates several classes in one cell. A blank cell then has none. A list
            that pandas or NumPy saved as text, such as `['cat', 'dog']`, needs no separator.
        target: The column of paths to second images, which become the batch's `target`.

    Example:
        scans = gp.from_csv("scans.csv")  # path,label,patient,age,findings
        findings = gp.from_csv("scans.csv", label="findings", label_sep="|")
        ages = gp.from_csv("scans.csv", label="age").labels("float")

    Notes:
        - A manifest is read whole. If it has a column of splits, choose one with `filter`.
        - UTF-8 is recognised, and so are UTF-16 and UTF-32 by their byte order marks. Anything else
          is read as Windows-1252, with a warning. The header may have up to 99 rows above it. Its
          letter case, spaces around cells and blank rows don't matter. Errors give the row as a
          spreadsheet numbers it.
        - Paths may have backslashes, and one from a Windows drive is found under `root` by its
          ending. On a local disk the extension may be left off, and the letter case may differ.
        - A field's name is put in lower case, with `_` for spaces. `filter` and `group` take either
          spelling. A name that a batch uses itself, such as `index` or `weight`, gets the prefix
          `csv_`.
        - Numbers become int64 or float64, with blanks as NaN. `1,200` and `1.200` go by the decimal
          mark that the file's other cells show. Where none does, `1,200` stays text, as do dates
          and ids such as `007`.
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
    """Read a pandas DataFrame or any mapping of columns, by the rules of `from_csv`.

    Fields keep their types, and columns may be named by numbers. Rows count by position, from 0.

    Args:
        frame: The table.
        image: The column of paths, of encoded bytes, or of Hugging Face's `{bytes, path}`.
        label: The column of labels, a list of columns, or None. A cell may hold a list of classes,
            and a `Categorical` gives the classes in its own order.
        root: Where relative paths start. By default, at the working folder.
        mask, classes, label_sep, target: As in `from_csv`.

    Example:
        frame = {"path": ["photos/cat/0.jpg", "photos/dog/0.jpg"], "label": ["cat", "dog"]}
        pets = gp.from_dataframe(frame)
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

    Example:
        pets = gp.from_files(["photos/cat/0.jpg", "photos/dog/0.jpg"], ["cat", "dog"], age=[3, 7])
    """
    return Pipeline(Recipe(files_source(paths, labels, classes, masks, fields, targets)))
