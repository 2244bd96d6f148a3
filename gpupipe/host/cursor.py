"""A position in a built pipeline, and the loops that move it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from gpupipe.base import lanes
from gpupipe.errors import warn
from gpupipe.host.built import Built
from gpupipe.host.cache.promotion import Wants
from gpupipe.host.datasets import FOREVER, HostDatasets, Passes
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed
from gpupipe.plan.state import StateFormat


class Feed(Protocol):
    position: Position  # after the batch that `next` last gave

    def next(self) -> Any:
        """The next batch, in its consumer's form, or None at the end of an epoch."""

    def close(self) -> Any: ...


class Consumer(Protocol):
    """Takes a host half's batches to where they are used: a `Route`, or a Keras step."""

    @property
    def wants(self) -> Wants: ...

    def feed(self, host: HostDatasets, start: Position, stop: int, speed: Speed) -> Feed:
        """The batches from `start` up to epoch `stop`, which start to be read at once."""


@dataclass(frozen=True)
class _Running:
    feed: Feed
    consumer: Consumer
    host: HostDatasets


@dataclass(eq=False)
class _Loop:
    """One `for` over a loader."""

    position: Position
    first: Position  # where it began
    beside: dict[_Loop, int]  # the loops that were open then, and what each had taken
    taken: int = 0  # batches
    was_moved: bool = False  # by `seek`, since its last batch


class Cursor:
    """Its loops give what their consumer makes of each batch: by default, an augmented one."""

    def __init__(self, built: Built, start: Position = Position()) -> None:  # noqa: B008
        self.built = built
        self._position = start  # after the last batch delivered
        self._next_start = start
        self._loops: list[_Loop] = []  # those that are open, the oldest first
        self._waiting: _Running | None = None  # already running into the next epoch
        self._lock = threading.Lock()  # so that loops on two threads never take one epoch
        # Those over `host_dataset()`. An endless one may run on, so the next starts far beyond it.
        self.host_passes = Passes(2**32 if built.recipe.repeat else 1)
        self._workers: dict[tuple[int, int], Cursor] = {}

    @property
    def next_start(self) -> Position:
        """Where the next loop will begin."""
        return self._next_start

    @property
    def was_moved(self) -> bool:
        """Whether `seek` has moved a running loop since its last batch."""
        return any(loop.was_moved for loop in self._loops)

    def batches(self, consumer: Consumer | None = None) -> Iterator[Any]:
        """The next epoch, or with `repeat()` all that follow. The position moves with them."""
        _require_eager()
        if (kept := self.built.plan.filling) and self._waiting and kept.is_outdated():
            self.stop_reading_ahead()  # it began before the files changed
        loop = self._run(consumer or self.built.route)
        next(loop)  # it takes its epoch now, and from here on is told of every `seek`
        return loop

    def epoch(self, n: int, consumer: Consumer | None = None) -> Iterator[Any]:
        """Epoch `n`, which starts to be read at once. The position doesn't move."""
        _require_eager()
        consumer = consumer or self.built.route
        feed = consumer.feed(self._begin_pass(consumer), Position(n), n + 1, self.built.speed)

        def drain() -> Iterator[Any]:
            try:
                yield from iter(feed.next, None)
            finally:
                feed.close()
            self._end_pass()

        return drain()

    def seek(self, position: Position) -> None:
        """Make a running loop, or else the next, go on from `position`."""
        self._position = self._next_start = position
        self._waiting, self.host_passes.coming = None, position.epoch
        for loop in self._loops:
            loop.position, loop.was_moved = position, True

    def moved_to(self, built: Built) -> Cursor:
        """A cursor at this one's position, in a pipeline with the same epochs."""
        other = Cursor(built)
        other._position, other._next_start = self._position, self._next_start
        other.host_passes.coming = self.host_passes.coming
        return other

    def stop_reading_ahead(self) -> None:
        self._waiting = None

    def state(self) -> dict[str, Any]:
        return self._format.encode(self._resumable(self._position), self.built.speed.shuffle_buffer)

    def restore(self, state: Mapping[str, Any]) -> None:
        saved, buffer = self._format.decode(state)
        self.built = self.built.with_buffer(buffer)
        self.seek(self._resumable(saved))
        if self._position != saved:
            warn(f"A service has no fixed order to go on in, so epoch {saved.epoch} starts over.")

    def for_worker(self, index: int, count: int) -> Cursor:
        """The cursor for one worker's part of the data, which is the same one every time."""
        given = self.built.recipe.shard
        if count == 1 or given == (index, count):
            return self
        if given != (0, 1):
            raise ValueError(
                f"This is worker {index} of {count}, but its pipeline has shard{given}. "
                "Leave it out."
            )
        if (index, count) not in self._workers:
            sharded = lanes.eagerly(lambda: self.built.sharded(index, count))
            self._workers[index, count] = Cursor(sharded, Position(self._next_start.epoch))
        return self._workers[index, count]

    def each_once(self) -> Cursor:
        """One whose epochs have every sample exactly once, as a score needs."""
        recipe = self.built.recipe
        is_uneven = recipe.balance or recipe.echo > 1 or recipe.remainder == "drop"
        return self._each_once if is_uneven else self

    @functools.cached_property
    def _each_once(self) -> Cursor:
        plan = self.built.plan.changed(balance=False, echo=1, remainder="keep", shuffle=None)
        return Cursor(lanes.eagerly(lambda: self.built.with_plan(plan)))

    @functools.cached_property
    def _format(self) -> StateFormat:
        return StateFormat(self.built.plan)

    def _resumable(self, position: Position) -> Position:
        """A count of batches says nothing of which samples a service has delivered."""
        return Position(position.epoch) if self.built.recipe.service else position

    def _run(self, consumer: Consumer) -> Generator[Any, None, None]:
        start, running = self._take_epoch(), None
        loop = _Loop(start, start, {other: other.taken for other in self._loops})
        self._loops.append(loop)
        try:
            yield None
            while True:
                if loop.was_moved:
                    loop.position, loop.was_moved, running = self._take_epoch(), False, None
                running = running or self._running_from(loop.position, consumer)
                batch = running.feed.next()
                loop.position = running.feed.position
                if batch is not None:
                    loop.taken += 1
                    self._position = loop.position
                    yield batch
                    continue
                self._position = self._next_start
                self._end_pass()
                self._waiting, running = running, None
                if not self.built.recipe.repeat:
                    return
                loop.position = self._take_epoch()
        except BaseException:
            if running is not None:
                running.feed.close()
            self._undo_peek(loop)
            raise
        finally:
            self._loops.remove(loop)

    def _take_epoch(self) -> Position:
        """Where the next epoch starts. No other loop will get that one."""
        with self._lock:
            self._position = start = self._next_start
            self._next_start = Position(start.epoch + 1)
        return start

    def _undo_peek(self, left: _Loop) -> None:
        """A short look, such as `next(iter(loader))` inside a longer loop, uses up no epoch."""
        outer = next((loop for loop in reversed(self._loops) if loop in left.beside), None)
        if outer is None or left.was_moved or outer.was_moved:
            return
        with self._lock:
            is_latest = self._next_start.epoch == left.first.epoch + 1
            if is_latest and left.taken <= outer.taken == left.beside[outer]:
                self._position, self._next_start = outer.position, left.first

    def _running_from(self, start: Position, consumer: Consumer) -> _Running:
        host = self._begin_pass(consumer)
        waiting, self._waiting = self._waiting, None
        is_same = waiting and waiting.consumer is consumer and waiting.host is host
        if waiting and is_same and waiting.feed.position == start:
            return waiting
        return _Running(consumer.feed(host, start, FOREVER, self.built.speed), consumer, host)

    def _begin_pass(self, consumer: Consumer) -> HostDatasets:
        """What the pass reads. A cache moves to the device only now, when it is sure to be read."""
        built = self.built
        if built.promotion is None or built.watch is None:
            return built.host
        given = (built.speed, consumer.wants, built.watch, self.stop_reading_ahead)
        host = built.promotion.host_for(built.host, *given)
        built.watch.begin()
        return host

    def _end_pass(self) -> None:
        self.built.host.skipped.warn_of_new()
        if self.built.watch is not None:
            self.built.watch.end()


def _require_eager() -> None:
    if not tf.executing_eagerly():
        raise TypeError(
            "A loader can be iterated only in eager code. In a tf.function or a graph, iterate "
            "loader.host_dataset(epoch) and call loader.augmenter on each batch."
        )
