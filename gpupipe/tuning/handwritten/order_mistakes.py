"""Mistakes in where a dataset shuffles, told from the order of its stages."""

from __future__ import annotations

from collections.abc import Iterator

from gpupipe.base.lanes import datasets
from gpupipe.tuning.handwritten.stages import BATCHING, KEEPING, Stage
from gpupipe.tuning.result import Mistake

_SELECTING = ("take", "skip", "shard")


def is_implicit(shuffle: Stage, last: Stage) -> bool:
    """Whether a library shuffled by default, as it does for validation data too."""
    if datasets.lists_files(shuffle.inputs[0].dataset):
        return True
    functions = (datasets.python_of(s.dataset) for s in last.upstream if s.kind == "map")
    by_keras = any("image_dataset" in (getattr(f, "__module__", "") or "") for f in functions)
    return by_keras and not any(stage.kind in BATCHING for stage in shuffle.upstream)


def shuffles_of(last: Stage) -> list[Stage]:
    return [stage for stage in last.upstream if stage.kind == "shuffle"]


def _may_shuffle_unseen(stage: Stage) -> bool:
    inside = any(op.startswith("Shuffle") or op == "GeneratorDataset" for op in stage.ops)
    is_unknown = not stage.can_be_remade and stage.kind not in ("tensor_slice", "tensor", "range")
    return inside or (is_unknown and stage.kind not in ("snapshot", "map_and_batch"))


def fixed_batches(last: Stage) -> Iterator[Mistake]:
    shuffles = shuffles_of(last)
    if not shuffles or any(map(_may_shuffle_unseen, last.upstream)):
        return
    batches = [stage for stage in shuffles[0].upstream if stage.kind in BATCHING]
    after = last.upstream[shuffles[0].number :]
    is_final = not any(stage.kind in (*BATCHING, "unbatch") for stage in after)
    if batches and is_final and batches[-1].batch_size != 1 and shuffles[0].is_batched:
        size = batches[-1].batch_size
        yield Mistake(
            "fixed-batches",
            shuffles[0].where,
            f"The only shuffle comes after the {batches[-1].name}, so the same {size} samples "
            "share a batch in every epoch.",
            f"Shuffle first: `.shuffle(dataset_size).batch({size})`.",
        )


def fixed_order(last: Stage, augments: bool) -> Iterator[Mistake]:
    """Data that isn't augmented may be for validation, where one order is right."""
    shuffles = shuffles_of(last)
    live = [last, *last.back_to(*KEEPING)] if last.kind not in KEEPING else []
    for stage in live:
        spans_epochs = any(each.kind == "repeat" for each in stage.upstream)
        if stage.kind == "shuffle" and (stage.reshuffles or spans_epochs):
            return
    if not shuffles or any(map(_may_shuffle_unseen, live)):
        return
    shuffle = shuffles[-1]
    later = [stage for stage in last.upstream if shuffle in stage.upstream]
    is_for_a_split = any(stage.kind in _SELECTING for stage in later)
    if (is_for_a_split or is_implicit(shuffle, last)) and not augments:
        return
    again = f".shuffle({shuffle['buffer_size']})"
    if keeper := next((stage for stage in later if stage.kind in KEEPING), None):
        problem = f"The {keeper.call} keeps the order that the {shuffle.name} gave it first"
        remedy = f"Shuffle after it: `.{keeper.call}(){again}`."
        if keeper.is_batched:
            remedy = (
                f"Shuffle after it: `.unbatch().{keeper.call}(){again}.batch({keeper.batch_size})`."
            )
    else:
        problem = "The only shuffle has reshuffle_each_iteration=False"
        remedy = f"Keep it for the split, and add `{again}` after that."
        remedy = remedy if is_for_a_split else f"Leave that out: `{again}`."
    where = (keeper or shuffle).where
    yield Mistake("fixed-order", where, f"{problem}, so every epoch has one order.", remedy)


def leaky_splits(last: Stage) -> Iterator[Mistake]:
    for stage in last.upstream:
        skips = stage.kind == "skip" and stage["count"] != 0
        if not skips and not (stage.kind == "shard" and stage["num_shards"] != 1):
            continue
        # Skipping into repeated data resumes a run, and a cache fixes an order for one process.
        if skips and any(each.kind == "repeat" for each in stage.upstream):
            continue
        for shuffle in stage.back_to(*KEEPING * skips):
            varies = shuffle.reshuffles if skips else not shuffle.is_seeded
            if shuffle.kind == "shuffle" and varies:
                yield _leak(stage, shuffle)
                break


def _leak(stage: Stage, shuffle: Stage) -> Mistake:
    fixed = f".shuffle({shuffle['buffer_size']}, seed=0, reshuffle_each_iteration=False)"
    if datasets.lists_files(shuffle.inputs[0].dataset):
        fixed = f"list_files(pattern, shuffle=False){fixed}"
    if stage.kind == "skip":
        problem = "in each epoch, so the samples held out by it are trained on later"
    else:
        problem = "in each process, so workers share some samples and miss others"
    return Mistake(
        "leaky-split",
        stage.where,
        f"The shuffle at {shuffle.where} gives `{stage.kind}` another order {problem}.",
        f"Split on a fixed order, `{fixed}`, and shuffle again after `{stage.kind}`.",
    )
