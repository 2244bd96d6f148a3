"""gpupipe preview"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpupipe.base import storage
from gpupipe.cli import options
from gpupipe.cli.inputs import built, summary, training_input
from gpupipe.cli.layout import Layout
from gpupipe.cli.output import Outcome, line, working

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def preview(
    target: options.Target = None,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", callback=options.writable, help="The picture: .png, .jpg or .webp."
        ),
    ] = Path("preview.png"),
    samples: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Originals.")] = 6,
    variations: Annotated[
        int, typer.Option(metavar="N", min=1, max=16, help="Augmentations of each.")
    ] = 4,
    seed: Annotated[int, typer.Option(metavar="N", help="Another gives other draws.")] = 0,
    size: options.Size = None,
    batch: options.BatchSize = None,
    image: options.Image = None,
    label: options.Label = None,
    masks: options.Masks = None,
    root: options.Root = None,
    shape: options.Shape = None,
    arg: options.Arguments = None,
    as_json: options.Json = False,
) -> Outcome:
    """Draw samples beside their augmentations.

    Labels, masks, boxes and keypoints are drawn on top, and normalisation is undone.
    """
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out must end in {', '.join(_FORMATS)}, but got {out.name}.")
    layout = Layout(image, label, masks, root, shape, arg)
    pipeline, _ = training_input(target, layout, size, batch)
    if isinstance(pipeline, dict):
        raise TypeError(
            f"preview draws a Pipeline, and {target} is a dataset. "
            "`gpupipe compare --out` draws one beside its port."
        )
    loader = built(pipeline, seed)
    with working("Drawing"):
        picture = loader.preview(samples, variations)
    with storage.replacing(out) as file:
        picture.save(file, _FORMATS[out.suffix.lower()], quality=92)
    data = {"path": out, "source": summary(pipeline)}
    return Outcome(data, [line("Source:", summary(pipeline)), line("Saved:", str(out))])
