"""All that can be told about a dataset without timing it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import tensorflow as tf

from gpupipe.errors import DataError, gist
from gpupipe.tuning.handwritten import buffer_mistakes, order_mistakes, pixel_mistakes
from gpupipe.tuning.handwritten.flow import flow_of
from gpupipe.tuning.handwritten.python_draws import frozen_by_tracing
from gpupipe.tuning.handwritten.running import require_an_element
from gpupipe.tuning.handwritten.stages import Stage, WouldWrite, stages_of, state_kept
from gpupipe.tuning.result import Mistake
from gpupipe.tuning.running import Limits, OutOfTime

CHANGING_THE_DATA = (
    "frozen-augmentation",
    "one-draw-for-a-batch",
    "fixed-batches",
    "fixed-order",
    "small-buffer",
    "leaky-split",
    "blended-mask",
)
_LOOK_SECONDS = 2.5  # for each check that reads data


@dataclass
class Diagnosis:
    last: Stage  # of the first dataset
    can_run: bool = True
    mistakes: list[Mistake] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diagnose(held: Mapping[str, tf.data.Dataset], limits: Limits) -> Diagnosis:
    """Raises `DataError` if a dataset fails, hangs or is empty."""
    with state_kept(held.values()):
        return _diagnose(held, limits)


def _diagnose(held: Mapping[str, tf.data.Dataset], limits: Limits) -> Diagnosis:
    lasts = [stages_of(dataset) for dataset in held.values()]
    found = Diagnosis(lasts[0])
    if len(held) > 1:
        found.notes.append(f"There are {len(held)} datasets, and each was checked for mistakes.")
    for last in lasts:
        try:
            require_an_element(last, limits)
        except WouldWrite as error:
            found.can_run &= last is not found.last
            found.notes.append(str(error))
        _check(last, found, limits)
        found.notes += _unseen(last)
    # Datasets that share stages share their mistakes.
    found.mistakes = list({(m.kind, m.where): m for m in reversed(found.mistakes)}.values())[::-1]
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _check(last: Stage, found: Diagnosis, limits: Limits) -> None:
    flow = flow_of(last)
    augments = bool(pixel_mistakes.augmentations(flow[last]))
    found.mistakes += [
        *order_mistakes.leaky_splits(last),
        *order_mistakes.fixed_batches(last),
        *order_mistakes.fixed_order(last, augments),
        *pixel_mistakes.one_draw_for_a_batch(last, flow),
        *frozen_by_tracing(last),
    ]
    reading_data = {
        "frozen-augmentation": lambda short: pixel_mistakes.frozen_by_a_cache(last, flow, short),
        "blended-mask": lambda short: pixel_mistakes.blended_masks(last, flow, short),
        "decoded-buffer": lambda short: buffer_mistakes.decoded_buffers(last, flow, short),
        "small-buffer": lambda short: buffer_mistakes.small_buffer(last, short),
    }
    for kind, check in reading_data.items():
        deadline = min(limits.deadline, time.perf_counter() + _LOOK_SECONDS)
        try:
            found.mistakes += check(replace(limits, deadline=deadline))
        except (OutOfTime, WouldWrite):
            found.notes.append(f"The data couldn't be read in time to look for a {kind}.")
        except tf.errors.OpError as error:
            raise DataError(last.where, f"the dataset raised an error: {gist(error)}") from error


def _unseen(last: Stage) -> Iterator[str]:
    for stage in last.upstream:
        if stage.call == "from_generator":
            yield f"The {stage.name} runs Python code, which can't be seen into."
        elif any(op.startswith(("MapDataset", "ParallelMapDataset")) for op in stage.ops):
            yield f"The {stage.name} has stages of its own, which can't be seen into."
        elif stage.inputs and not stage.can_be_remade and not stage.is_reader:
            yield f"The {stage.name} can't be seen into, so the stages before it aren't tuned."
