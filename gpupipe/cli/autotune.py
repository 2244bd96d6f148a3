"""gpupipe autotune"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from gpupipe.cli import options, user_code
from gpupipe.cli.inputs import our_recipe, training_input
from gpupipe.cli.layout import Layout
from gpupipe.cli.output import FINE, INTERRUPTED, Outcome, start_tensorflow, working


def _bytes(text: str | None) -> str | None:
    if text is not None:
        from gpupipe.base.machine import parse_bytes

        parse_bytes("--ram-budget", text)
    return text


def autotune(
    target: options.Target = None,
    budget: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="Time for the whole run, but for imports.",
        ),
    ] = 60,
    step_ms: Annotated[
        float | None,
        typer.Option(metavar="MS", min=0, help="Feed a simulated training step of this length."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="Feed this Keras model. It is left unchanged."),
    ] = None,
    ram_budget: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES",
            callback=_bytes,
            help="Memory for buffers, such as 4GB.  [default: half of what is free]",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=options.writable, help="Write an HTML page with plots."
        ),
    ] = None,
    save: Annotated[bool, typer.Option(help="Save the settings as a profile.")] = True,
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
    """Find and save this machine's best settings.

    Searches a memory cache, prefetch, threads, the shuffle buffer and the engine, and names the
    bottleneck and its remedy. The next build() uses the result. Ctrl-C shows the best so far.
    For a hand-written dataset, it names the mistakes and prints the edits.
    """
    if model is not None and step_ms is not None:
        raise ValueError("--step-ms stands in for a model. Give it or --model, not both.")
    start_tensorflow()
    from gpupipe.tuning.autotune import tune
    from gpupipe.tuning.result import details_of

    deadline = time.perf_counter() + budget
    layout = Layout(image, label, masks, root, shape, arg)
    pipeline, bare = training_input(target, layout, size, batch)
    with working("Building the pipeline") as update:
        result = tune(
            pipeline,
            None if model is None else user_code.model(model),
            budget=budget,
            step_ms=step_ms,
            ram_budget=ram_budget,
            save=save,
            report=report,
            bare=bare,
            deadline=deadline,
            on_progress=lambda share, what: update(share, 1, what),
        )
    if bare and not isinstance(pipeline, dict):
        details_of(result).notes.append(our_recipe(pipeline))
    return Outcome(result.as_json(), [str(result)], INTERRUPTED if result.interrupted else FINE)
