"""An iterator over the host half that knows its position, and what to do when a batch fails."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf

from gpupipe.errors import DataError
from gpupipe.host.datasets import END, HostDatasets
from gpupipe.host.ending import Ending
from gpupipe.host.stages.bad_samples import as_data_error
from gpupipe.host.stages.base import USED
from gpupipe.host.stages.service import as_connection_error
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed
from gpupipe.sources.reading import Sample

T = TypeVar("T")

# A batch and the position after it. The end of an epoch has no batch.
Delivery = tuple[Any, Position]

# A `UnicodeDecodeError` is TensorFlow's, when its message quotes a file name that isn't UTF-8.
FAILURES = (tf.errors.OpError, UnicodeDecodeError)


@dataclass(frozen=True)
class Span:
    """The batches that one element brought. At the end of an epoch there are none."""

    places: range  # in its block
    samples: int  # in each
    after: Position
    in_block: bool = False

    def position(self, place: int) -> Position:
        """After the batch at this place."""
        after, later = self.after, self.places[-1] - place
        return Position(after.epoch, after.step - later, after.sample - later * self.samples)


class Conveyor:
    """Runs from `start` up to epoch `stop`. Its consumer takes the elements, in a call of its own.

    It starts on the quickest way, and seeks back to a more careful one after an error. Blocks give
    way to single batches, so that those before the bad one can be taken. Then a graph takes over
    that can catch a decoder's error, which is slower.
    """

    def __init__(
        self,
        host: HostDatasets,
        start: Position,
        stop: int,
        speed: Speed,
        ending: Callable[[HostDatasets], Ending] | None = None,
        in_blocks: bool = False,
    ) -> None:
        self.position, self._stop, self._speed, self._ending = start, stop, speed, ending
        self.host = self.usual = host
        plan = host.plan
        # A run that skipped samples may have saved a position that lies between two batches now.
        is_between = start.sample != start.step * plan.recipe.batch_size
        if in_blocks and (large := host.in_blocks) and large.blocks:
            self.host = host if is_between and start.step < large.blocks.batches else large
        # Seeking needs a fixed order, and a service or a dataset may have none.
        self._catches_errors = plan.recipe.service is not None or plan.rows is None
        self._iterator: tf.data.Iterator | None = None

    @property
    def is_over(self) -> bool:
        return self.position.epoch >= self._stop

    @property
    def place(self) -> int:
        """Where in its block the next batch is. Only a run that resumes starts within one."""
        blocks, step = self.host.blocks, self.position.step
        return step % blocks.size if blocks and step < blocks.batches else 0

    @property
    def iterator(self) -> tf.data.Iterator:
        if self._iterator is None:
            ending = self._ending and self._ending(self.host)
            given = (self.position, self._stop, self._speed, self._catches_errors)
            self._iterator = iter(self.host.marked(*given, ending))
        return self._iterator

    def fetch(self, take: Callable[[], T]) -> T:
        """`take()`, which reads `iterator`, and again where a more careful way may succeed."""
        while True:
            try:
                return take()
            except FAILURES as error:
                self.recover(error)

    def advance(self, used: int, samples: int) -> Span:
        """Move past the element that was just taken, by its mark."""
        blocks, at, size = self.host.blocks, self.position, self.host.plan.recipe.batch_size
        if used == END:
            if at.step == 0:
                raise self._nothing_left()
            self.position = Position(at.epoch + 1)
            return Span(range(0), 0, self.position)
        if blocks is None or at.step >= blocks.batches:
            self.position = Position(at.epoch, at.step + 1, max(used, at.sample))
            return Span(range(1), samples, self.position)
        places = range(self.place, min(blocks.size, self.place + blocks.batches - at.step))
        self.position = Position(at.epoch, at.step + len(places), at.sample + len(places) * size)
        return Span(places, size, self.position, in_block=True)

    def recover(self, error: Exception) -> None:
        """Get ready to go on from `position` after a failed take, or raise. Bad data raises
        `DataError`.
        """
        # Free the iterator now. The garbage collector might do it on one of the iterator's own
        # threads, which would then wait for itself.
        traceback.clear_frames(error.__traceback__)
        self.close()
        plan = self.host.plan
        if self.host is not self.usual:
            self.host = self.usual
            return
        if isinstance(error, tf.errors.OpError):
            if named := as_data_error(error, plan.source) or as_connection_error(error):
                raise named from None
            if plan.rows is not None:
                plan.source.require_unchanged(plan.rows)  # the likeliest cause, for a shard
            if not plan.decodes:
                raise error
        if self._catches_errors:
            raise error
        self._catches_errors = True

    def close(self) -> None:
        self._iterator = None

    def _nothing_left(self) -> DataError:
        bad = self.host.skipped.listed()
        why = f" {len(bad)} were skipped, such as {bad[0].path}: {bad[0].reason}." if bad else ""
        location = self.host.plan.source.location
        return DataError(location, f"too few samples are left for one batch.{why}")


def deliveries(host: HostDatasets, start: Position, stop: int, speed: Speed) -> Iterator[Delivery]:
    """The host's batches as they are, for the library's own passes over the data."""
    conveyor = Conveyor(host, start, stop, speed)
    try:
        while not conveyor.is_over:
            batch = conveyor.fetch(lambda: conveyor.iterator.get_next())
            span = conveyor.advance(int(batch.pop(USED)), len(batch["index"]))
            yield batch if span.places else None, span.after
    finally:
        conveyor.close()


def first_batch(host: HostDatasets, speed: Speed, epoch: int = 0) -> Sample:
    batch, _ = next(deliveries(host, Position(epoch), epoch + 1, speed))
    return batch
