"""What differs in the images, masks and targets."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpupipe.tools.comparing.looks import Looks, border_contrast
from gpupipe.tools.comparing.pair import Difference, Pair, listed
from gpupipe.tools.comparing.samples import PICTURES

# In levels of 255. Two JPEG decoders differ by about 1 on average.
_ROUNDING, _ANOTHER_PICTURE = 2.0, 12.0
_LEAST_SHIFT = 0.012  # of the range, for a mean or a spread
_LEAST_RESCALING = 0.05  # in the log of how fast pixels change
_MASK_BORDERS = 0.03  # the share of pixels in which two ways to take the nearest may differ


def of_pictures(pair: Pair) -> Iterator[Difference]:
    for name in filter(pair.has, PICTURES):
        if name == "mask":
            yield from _masks(pair)
        elif pair.are_alike(name):
            yield from _pictures(pair, name)


def _pictures(pair: Pair, name: str) -> Iterator[Difference]:
    old, new = pair.looks(name)
    found = [Difference("values", f"Each {name}'s {text}") for text in _values(pair, old, new)]
    found += [Difference("scale", f"Each {name} {text}") for text in _scale(pair, old, new)]
    if len(found) > 1 and "spread was" in found[0].text:  # which zooming and blurring change
        del found[0]
    yield from found
    is_explained = any("'s range" in each.text or "order" in each.text for each in found)
    if pair.paired and not is_explained:
        yield from _pixels(pair, name, new.span)
    fixed = [side.repeats(name) for side in pair.sides]
    if pair.old.has_epochs and None not in fixed and fixed[0] != fixed[1] and pair.in_one_order:
        side = "new" if fixed[0] else "old"
        yield Difference(
            "pixels", f"Only on the {side} side does a sample's {name} change between epochs."
        )


def _values(pair: Pair, old: Looks, new: Looks) -> Iterator[str]:
    unit = min(old.span, new.span)
    means = [each.colours.mean(1) for each in (old, new)]
    spreads = [each.spreads.mean(1) for each in (old, new)]
    has_moved = pair.differ(*means, by=_LEAST_SHIFT * unit)
    has_spread = pair.differ(*spreads, by=_LEAST_SHIFT * unit / 2)
    ratio = max(old.span, new.span) / unit
    is_reversed = pair.is_reversed(old, new)
    if is_reversed:
        yield "channels have the opposite order, as RGB and BGR do."
    if ratio > 8 or (
        (has_moved or has_spread) and (ratio > 1.7 or abs(old.low - new.low) > 0.3 * unit)
    ):
        was, now = (f"{each.low:.3g} to {each.high:.3g}" for each in (old, new))
        yield f"range was {was}, and now is {now}."
        return
    if is_reversed:
        return
    channels = zip(old.colours.T, new.colours.T, strict=True)
    if has_moved or any(pair.differ(a, b, by=_LEAST_SHIFT * unit) for a, b in channels):
        was, now = (listed(each.colours.mean(0)) for each in (old, new))
        yield f"mean was {was}, and now is {now}."
    elif has_spread:
        yield "spread was {:.3g}, and now is {:.3g}.".format(*map(np.mean, spreads))
    elif pair.differ(old.colourful, new.colourful, by=_LEAST_SHIFT * unit / 2):
        was, now = (f"{each.colourful.mean():.3g}" for each in (old, new))
        yield f"channels lay {was} apart, and now lie {now} apart."
    elif not pair.paired and pair.differ(
        *(np.abs(m - np.median(m)) for m in means), by=_LEAST_SHIFT * unit
    ):
        yield "mean varied by {:.3g}, and now varies by {:.3g}.".format(*map(np.std, means))


def _scale(pair: Pair, old: Looks, new: Looks) -> Iterator[str]:
    if pair.differ(old.coarse, new.coarse, by=_LEAST_RESCALING):
        change = np.mean(new.coarse) - np.mean(old.coarse)
        how = "zoomed further out" if change > 0 else "zoomed further in or more blurred"
        yield f"is {how}: its shapes are {np.exp(-change):.2f} times as broad."
    elif pair.differ(old.fine, new.fine, by=2 * _LEAST_RESCALING):
        change = np.mean(new.fine) - np.mean(old.fine)
        how = "sharper" if change > 0 else "more blurred or zoomed"
        yield f"is {how}: it has {np.exp(change):.2f} times the finest detail."
    elif pair.differ(old.black, new.black, by=0.04):
        yield f"was {old.black.mean():.0%} black, as padding is, and now is {new.black.mean():.0%}."


def _pixels(pair: Pair, name: str, span: float) -> Iterator[Difference]:
    levels = np.array([np.abs(old - new).mean() * 255 / span for old, new in pair.pairs(name)])
    if len(levels) and not (np.median(levels) <= _ROUNDING and levels.max() <= _ANOTHER_PICTURE):
        yield Difference(
            "pixels",
            f"Each {name} differs by {np.median(levels):.1f} levels of 255 on average, and "
            f"sample {levels.argmax()} by {levels.max():.1f}.",
        )


def _masks(pair: Pair) -> Iterator[Difference]:
    masks = [side.rows("mask") for side in pair.sides]
    values = [[np.unique(mask) for mask in side] for side in masks]
    old, new = (np.unique(np.concatenate(side)) for side in values)
    kinds = [np.array([len(each) for each in side]) for side in values]
    tops = [np.array([each[-1] for each in side], float) for side in values]
    lows = [np.array([each[0] for each in side], float) for side in values]
    is_other = not np.array_equal(old, new)
    if is_other and (
        pair.paired or any(pair.differ(*each, by=0.2) for each in (kinds, tops, lows))
    ):
        yield Difference("labels", f"Masks held {listed(old)}, and now hold {listed(new)}.")
    elif pair.paired:
        shares = [np.mean(was != now) for was, now in pair.pairs("mask")]
        if shares and (np.median(shares) > _MASK_BORDERS or max(shares) > 5 * _MASK_BORDERS):
            text = f"Masks differ in {np.mean(shares):.0%} of their pixels, "
            text += f"and sample {np.argmax(shares)}'s in {max(shares):.0%}."
            yield Difference("pixels", text)
    elif pair.differ(*kinds, by=0.2):
        text = "A mask held {:.1f} classes on average, and now holds {:.1f}."
        yield Difference("labels", text.format(*map(np.mean, kinds)))
    elif pair.differ(
        *(covers := [np.array([np.mean(m != 0) for m in side]) for side in masks]), by=0.03
    ):
        text = "{:.0%} of a mask wasn't 0, and now {:.0%} isn't."
        yield Difference("labels", text.format(*map(np.mean, covers)))
    else:
        fits = [
            np.array([*map(border_contrast, side.rows("image"), side.rows("mask"))])
            for side in pair.sides
        ]
        if pair.differ(*fits, by=0.08 * fits[1].mean()):
            side = "old" if fits[0].mean() < fits[1].mean() else "new"
            yield Difference(
                "labels", f"On the {side} side, masks follow their images' edges less well."
            )
