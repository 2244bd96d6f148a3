"""gpupipe compare"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpupipe.base import storage
from gpupipe.cli import options, user_code
from gpupipe.cli.output import BAD_DATA, FINE, Outcome, start_tensorflow, working


def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="file.py:name of the old input code.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="file.py:name of the pipeline.")],
    batches: Annotated[
        int, typer.Option(metavar="N", min=1, help="Batches to take from each side.")
    ] = 20,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=options.writable, help="Draw both, as a PNG."),
    ] = None,
    arg: options.Arguments = None,
    as_json: options.Json = False,
) -> Outcome:
    """Check that a port gives the same data.

    Names what differs, and gives the speed-up. Exits with 1 if they differ. Each --arg goes to
    whichever function takes it.
    """
    if out is not None and out.suffix.lower() != ".png":
        raise ValueError(f"--out must end in .png, but got {out.name}.")
    start_tensorflow()
    with working("Comparing"):
        from gpupipe.tools.comparing.compare import compare as compare_sides

        was, now = user_code.with_arguments([old, new], arg)
        result = compare_sides(was, now() if callable(now) else now, batches)
        data = result.as_json() | {"path": out}
    if out is not None:
        with storage.replacing(out) as file:
            result.picture().save(file, "PNG")
    saved = [f"Saved: {out}"] * (out is not None)
    return Outcome(data, [str(result), *saved], FINE if result.same else BAD_DATA)
