"""The arguments that several commands share."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from gpupipe.base import storage

_TARGETS = "A folder, a CSV, a shard pattern, a COCO or YOLO file, or file.py:name."


def _option(name: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, **more)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
RequiredTarget = Annotated[str, typer.Argument(metavar="TARGET", help=_TARGETS)]
Target = Annotated[
    str | None,
    typer.Argument(metavar="TARGET", help=f"{_TARGETS} By default, a built-in sample."),
]
Size = Annotated[
    str | None,
    _option("--size", "N|HxW", "Decode to this size.  [default: 224, or less for small images]"),
]
BatchSize = Annotated[
    int | None, _option("--batch", "N", "Samples in a batch.  [default: 64]", min=1)
]
Image = Annotated[str | None, _option("--image", "KEY", "The images' CSV column or shard key.")]
Label = Annotated[str | None, _option("--label", "KEY", "The labels' CSV column or shard key.")]
Masks = Annotated[
    str | None, _option("--masks", "FOLDER|KEY", "The masks' folder, CSV column or shard key.")
]
Root = Annotated[
    str | None, _option("--root", "FOLDER", "Where a CSV's or COCO file's image paths start.")
]
Shape = Annotated[
    str | None, _option("--shape", "HxWxC", "The shape of the raw pixels in TFRecords.")
]
Arguments = Annotated[
    list[str] | None,
    _option("--arg", "NAME=VALUE", "An argument for the function in file.py:name. Repeat it."),
]


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"it must be a number above 0, not {value:g}.")
    return value


def writable(option: typer.CallbackParam, path: Path | None) -> Path | None:
    return None if path is None else storage.writable(f"--{option.name}", path)
