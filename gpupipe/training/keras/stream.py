"""A loader's batches, cut into Keras's epochs."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from gpupipe.host.cursor import Consumer, Cursor
from gpupipe.plan.epoch import Position


class Stream:
    """It takes a batch only when asked, so the loader's position is that of the training."""

    def __init__(self, cursor: Cursor, consumer: Consumer, steps_per_epoch: int | None) -> None:
        if steps_per_epoch is None and cursor.built.recipe.repeat:
            raise ValueError(
                "A loader with repeat() is endless. Give steps_per_epoch, or leave repeat() out."
            )
        self._cursor, self._consumer, self._fixed = cursor, consumer, steps_per_epoch
        self.steps = steps_per_epoch or cursor.built.plan.epoch.steps
        self._batches = self._flow()

    def start(self, initial_epoch: int) -> tuple[int, int]:
        """The first epoch and step. A loader that was restored within an epoch stays there."""
        step = self._cursor.next_start.step
        if step == 0 and initial_epoch > 0:
            self.seek(initial_epoch, 0)
        elif self._fixed is None and self.steps and step >= self.steps:
            self._skip_to_next_epoch()
        return initial_epoch, 0 if self._fixed else self._cursor.next_start.step

    def seek(self, epoch: int, step: int) -> None:
        """Go where a run from the start would be at Keras's `epoch` and `step`."""
        plan = self._cursor.built.plan
        if self._fixed and plan.epoch.steps:
            epoch, step = divmod(epoch * self._fixed + step, plan.epoch.steps)
        is_known = plan.size is not None and not plan.recipe.service
        self._cursor.seek(plan.epoch.position(epoch, step) if is_known else Position(epoch))

    def resume(self, epoch: int, step: int) -> tuple[int, int]:
        """The first epoch and step, with the loader already in place after `step`."""
        if self.steps is None or step < self.steps:
            return epoch, step
        if self._fixed is None and self._cursor.next_start.step:
            self._skip_to_next_epoch()
        return epoch + 1, 0

    def epoch(self, first_step: int) -> Iterator[Any]:
        if self._fixed is None:
            self._batches = self._flow()
            return self._batches
        return itertools.islice(self._batches, self._fixed - first_step)

    def close(self) -> None:
        self._batches.close()
        self._cursor.stop_reading_ahead()  # those batches are prepared for this model only

    def _flow(self) -> Generator[Any, None, None]:
        yield from self._cursor.batches(self._consumer)
        while self._fixed:
            yield from self._cursor.batches(self._consumer)

    def _skip_to_next_epoch(self) -> None:
        self._cursor.seek(Position(self._cursor.next_start.epoch + 1))
