"""gpupipe bench"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpupipe.cli import options
from gpupipe.cli.inputs import built, our_recipe, summary, training_input
from gpupipe.cli.layout import Layout
from gpupipe.cli.output import Block, Outcome, line, table, working

if TYPE_CHECKING:
    from gpupipe.host.built import Built
    from gpupipe.loader import Loader
    from gpupipe.pipeline import Pipeline

_SHARE_FOR_A_TRANSFORM = 1 / 25


def bench(
    target: options.Target = None,
    seconds: Annotated[
        float, typer.Option(metavar="S", callback=options.positive, help="Time to measure for.")
    ] = 8,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time the same work in hand-written tf.data.")
    ] = False,
    transforms: Annotated[
        bool, typer.Option("--transforms", help="Also time each transform alone.")
    ] = False,
    augment: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CALLS",
            help='Also time a list such as "Rotate(15), Normalize()". Repeat it to race.',
        ),
    ] = None,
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
    """Time each stage and the whole pipeline.

    Data gets a typical training recipe: shuffle, random resized crop, flip, rotation, normalise.
    """
    layout = Layout(image, label, masks, root, shape, arg)
    pipeline, bare = training_input(target, layout, size, batch)
    if isinstance(pipeline, dict):
        from gpupipe.cli import handwritten

        if compare or transforms or augment:
            raise ValueError(
                "--compare, --transforms and --augment need a pipeline or data. To time a "
                "hand-written dataset beside its port, run `gpupipe compare OLD NEW`."
            )
        return handwritten.bench(pipeline, seconds)
    from gpupipe.loader import cursor_of
    from gpupipe.tools.bench.chain_text import parse_chain
    from gpupipe.tools.bench.transform_rates import race_chains
    from gpupipe.tuning.stages import measure_stages

    chains = [parse_chain(text) for text in augment or ()]
    peer = _endless_typical(pipeline) if compare else None
    loader = built(pipeline)
    made = cursor_of(loader).built
    with working("Timing each stage"):
        data = {"source": summary(pipeline), **measure_stages(made, seconds).as_json()}
    data["profile"] = made.profile and made.profile.path
    blocks = list(_stage_blocks(loader, data))
    blocks += [our_recipe(pipeline)] if bare else []
    if peer is not None:
        data["compare"] = _compare(peer, 2 * seconds)
        blocks += _compare_blocks(data["compare"], bare)
    if transforms:
        data["transforms"] = _transforms(made, bare, seconds * _SHARE_FOR_A_TRANSFORM)
        blocks += _transform_blocks(data["transforms"])
    if augment:
        with working("Racing the transforms"):
            rates = zip(augment, race_chains(made, chains, seconds / 2), strict=True)
        data["chains"] = [{"transforms": text, "images_per_second": rate} for text, rate in rates]
        rows = [
            (each["transforms"], f"{each['images_per_second']:,.0f}") for each in data["chains"]
        ]
        blocks += ["", table(("Transforms, on the device alone", "Images/s"), rows, right=[1])]
    return Outcome(data, blocks)


def _stage_blocks(loader: Loader, data: dict[str, Any]) -> Iterator[Block]:
    yield from (loader.explain(), "")
    rows = [
        (name, f"{rate:,.0f}", "the bottleneck" * (name == data["bottleneck"]))
        for name, rate in data["stages"].items()
    ]
    yield table(("Stage, alone", "Images/s", ""), rows, right=[1])
    yield ""
    yield line(f"{data['images_per_second']:,.0f} images a second", f"in all, on {data['device']}.")


def _endless_typical(pipeline: Pipeline) -> Pipeline:
    """The same data, size and batch. Nobody can hand-write an unknown recipe's equal."""
    from gpupipe.pipeline import Pipeline, recipe_of
    from gpupipe.plan.recipe import Recipe
    from gpupipe.tools.bench.typical import typical_pipeline, typical_size

    own = recipe_of(pipeline)
    data = replace(Recipe(own.source), label_mode=own.label_mode, options=own.options)
    data = replace(data, rows=own.rows, selections=own.selections)
    size = own.decode.size if own.decode else typical_size(pipeline)
    return typical_pipeline(Pipeline(data), size, own.batch_size).repeat()


def _compare(pipeline: Pipeline, seconds: float) -> dict[str, Any]:
    from gpupipe.tools.bench.compare import compare

    loader = built(pipeline)
    with working("Taking turns with hand-written tf.data") as update:
        return compare(loader, seconds, update).as_json()


def _compare_blocks(result: dict[str, Any], bare: bool) -> Iterator[Block]:
    names = {"gpupipe": "gpupipe", "hand_written": "hand-written tf.data"}
    rows = [
        (names[side], f"{result[side]:,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}")
        for side, rates in result["rounds"].items()
    ]
    yield from ("", table(("Same work", "Images/s", "Range"), rows, right=[1]), "")
    yield line(f"{result['ratio']:.2f} times", "the hand-written pipeline's speed.")
    if not bare:
        yield "Both ran the typical recipe on your data, in place of your own."


def _transforms(made: Built, bare: bool, seconds: float) -> list[dict[str, Any]]:
    from gpupipe.tools.bench.transform_rates import catalogue, measure_transforms

    plan = made.plan
    decode = plan.recipe.decode
    chosen = catalogue(decode.size) if bare and decode else plan.augmentation.transforms
    with working("Timing each transform") as update:
        return measure_transforms(made, chosen, seconds, update)


def _transform_blocks(results: list[dict[str, Any]]) -> Iterator[Block]:
    timed = [row for row in results if row["error"] is None]
    rows = [(row["transform"], f"{row['images_per_second']:,.0f}") for row in timed]
    yield from ("", table(("Transform, alone", "Images/s"), rows, right=[1]), "")
    yield "Together they cost less than their sum: all geometry shares one resample."
    for row in results:
        if row["error"] is not None:
            yield line(f"{row['transform']} can't run alone here:", row["error"], "yellow")
