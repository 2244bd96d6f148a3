"""What differs in the shapes, the labels and their order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpupipe.tools.comparing.pair import Difference, Pair, listed
from gpupipe.tools.comparing.samples import PICTURES
from gpupipe.tools.comparing.statistics import SURE, share_lead


def of_shapes(pair: Pair) -> Iterator[Difference]:
    old, new = pair.old, pair.new
    sizes = [max(len(batch["image"]) for batch in side.batches) for side in pair.sides]
    if not old.is_batched:
        yield Difference("shape", "The old side isn't batched.")
    elif sizes[0] != sizes[1]:
        yield Difference("shape", "A batch had {} samples, and now has {}.".format(*sizes))
    if old.is_whole and new.is_whole and abs(old.distinct - new.distinct) >= max(sizes):
        text = f"An epoch had {old.distinct:,} samples, and now has {new.distinct:,}."
        yield Difference("shape", text)
    elif old.steps and new.steps and sizes[0] == sizes[1] and abs(old.steps - new.steps) > 1:
        yield Difference("shape", f"An epoch had {old.steps:,} batches, and now has {new.steps:,}.")
    if old.is_channels_first != new.is_channels_first:
        places = ["first" if side.is_channels_first else "last" for side in pair.sides]
        text = "The channels came {}, and now come {}. gp.ChannelsFirst() puts them first."
        yield Difference("shape", text.format(*places))
    for name in (*PICTURES, "label"):
        if (name in old) != (name in new):
            # A model that is fed masks has no use for the folder's class.
            if name in old or not (name == "label" and len(old.batches[0]) > 1):
                text = f"Only the {'old' if name in old else 'new'} side has a {name}."
                yield Difference("shape", text)
        elif name in old:
            was, now = ({b[name].shape[1:] for b in side.batches} for side in pair.sides)
            if name in ("mask", "label"):  # Keras takes these with or without an axis of 1
                was, now = ({s[:-1] if s[-1:] == (1,) else s for s in e} for e in (was, now))
            if was.isdisjoint(now):
                text = f"Each {name} was {[*min(was)]}, and now is {[*min(now)]}."
                yield Difference("shape", text)


def of_labels(pair: Pair) -> Iterator[Difference]:
    if pair.has("label"):
        order = _order(pair)
        yield from order
        # One cause tends to show in several ways, of which the first says most.
        yield from [*(() if order else _frequencies(pair)), *_labels(pair)][:1]


def _order(pair: Pair) -> list[Difference]:
    if pair.classes is None:
        return []
    runs = [float(np.mean(each[1:] == each[:-1])) if len(each) > 1 else 0 for each in pair.classes]
    counts = [len(each) for each in pair.classes]
    counts = [
        n if s.repeats("label") is False else m
        for s, n, m in zip(pair.sides, counts, pair.counts, strict=True)
    ]
    if abs(runs[0] - runs[1]) > 0.1 and share_lead(runs[0], counts[0], runs[1], counts[1]) > SURE:
        text = "Neighbours shared their class {:.0%} of the time, and now do so {:.0%}."
        return [Difference("order", text.format(*runs))]
    fixed = [side.repeats("label") for side in pair.sides]
    # Two shuffled epochs start with the same classes by chance, if those are few.
    start = pair.classes[int(bool(fixed[1]))][: len(pair.new.batches[0]["image"]) * 2]
    is_telling = max(runs) < 1 and max(runs) ** len(start) < 1e-5
    if pair.old.has_epochs and None not in fixed and fixed[0] != fixed[1] and is_telling:
        text = f"Only the {'new' if fixed[0] else 'old'} side has another order in each epoch."
        return [Difference("order", text)]
    return []


def _frequencies(pair: Pair) -> Iterator[Difference]:
    if pair.classes is None or pair.paired:
        return
    classes = [each[:count] for each, count in zip(pair.classes, pair.counts, strict=True)]
    names = np.unique(np.concatenate(classes))
    old, new = ((each[:, None] == names).mean(0) for each in classes)
    # In runs of one class, there are only as many draws as runs.
    draws = [
        len(each) if side.is_whole else min(len(each), 2 * (np.diff(each) != 0).sum() + 1)
        for each, side in zip(classes, pair.sides, strict=True)
    ]
    leads = [share_lead(a, draws[0], b, draws[1]) for a, b in zip(old, new, strict=True)]
    worst = int(np.argmax(leads))
    is_common = max(old[worst] * draws[0], new[worst] * draws[1]) >= 8
    if leads[worst] > SURE + np.log10(len(names)) / 2 and is_common:
        text = f"Class {names[worst]:.0f} was {old[worst]:.0%} of the samples, "
        text += f"and now is {new[worst]:.0%}."
        yield Difference("labels", text)


def _labels(pair: Pair) -> Iterator[Difference]:
    old, new = pair.labels_as_rows
    if old.shape[1] != new.shape[1]:
        if pair.classes is None:
            return
        old, new = (each[:, None] for each in pair.classes)
    if count := pair.paired:
        wrong = np.flatnonzero(~np.isclose(old[:count], new[:count], 1e-4, 1e-4).all(1))
        if len(wrong):
            was, now = (listed(each[wrong[0]]) for each in (old, new))
            text = f"{len(wrong)} of {count} labels differ: "
            text += f"sample {wrong[0]} had {was}, and now has {now}."
            yield Difference("labels", text)
    elif pair.classes is None or old.shape[1] > 1:
        tops = [np.round(each.max(1), 4) for each in (old, new)]
        sums = [np.round(each.sum(1), 4) for each in (old, new)]
        for what, (before, after) in (("largest value", tops), ("sum", sums)):
            if pair.ungrouped.differ(before, after, 0.02 * np.abs(after).mean()):
                text = f"A label's {what} was {before.mean():.3g} on average, "
                text += f"and now is {after.mean():.3g}."
                yield Difference("labels", text)
                return
    if not pair.paired and pair.are_renumbered:
        text = "Images of the same class number look different: the classes may have another order."
        yield Difference("labels", text)
