"""Threads that have the next batches ready, and that end before Python does."""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from gpupipe.base import lanes
from gpupipe.base.lanes import iterators
from gpupipe.host.conveyor import Delivery
from gpupipe.plan.epoch import Position

T = TypeVar("T")

# Batches with their positions, or at the end of an epoch just the position.
Group = Iterable[Delivery] | Position

_running: dict[threading.Thread, Callable[[], None]] = {}


class Closed(RuntimeError):
    """A batch was asked of a feeder that has been closed."""


class Feeder:
    """Runs ahead of its consumer, also into the next epoch. It stops when closed or dropped.

    Its thread makes up to `ahead` groups of batches. The consumer's thread goes through each
    group, so a block of small batches costs one hand-over.
    """

    def __init__(self, groups: Generator[Group, None, None], start: Position, ahead: int) -> None:
        self.position = start
        self._group: Iterator[Delivery] = iter(())
        self._ready: queue.SimpleQueue[Group | BaseException] = queue.SimpleQueue()
        # Not a semaphore: the garbage collector may call `close` on a thread that holds its lock.
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        ready, room, closed = self._ready, self._room, list[bool]()
        for _ in range(ahead):
            room.put(None)

        # Neither function refers to `self`, so that dropping the feeder ends its thread.
        def close() -> None:
            closed.append(True)
            room.put(None)

        def feed() -> None:
            try:
                with contextlib.closing(groups):
                    while room.get() is None and not closed:
                        group = next(groups)
                        if isinstance(group, Position):
                            room.put(None)
                        ready.put(group)
                        del group  # or its memory would stay taken while this thread waits
                # Whoever still waits for a batch, as a dataset's thread may at exit, must wake.
                ready.put(Closed("The loader has stopped reading."))
            except StopIteration:
                pass
            except BaseException as error:
                ready.put(error)

        self.close = weakref.finalize(self, close)
        self.thread = _started(feed, close)

    def next(self, timeout: float | None = None) -> Any:
        """The next batch, or None at the end of an epoch. Raises `queue.Empty` after `timeout`."""
        while (delivery := next(self._group, None)) is None:
            group = self._ready.get(timeout=timeout)
            if isinstance(group, BaseException):
                raise group
            if isinstance(group, Position):
                self.position = group
                return None
            self._group = iter(group)
            self._room.put(None)
        batch, self.position = delivery
        return batch


def aside(work: Callable[[], T]) -> Future[T]:
    """Do `work` on a thread of its own."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    _started(run, lambda: None)
    return done


def _started(work: Callable[[], None], close: Callable[[], None]) -> threading.Thread:
    lanes.refuse_forked_child()

    def run() -> None:
        try:
            with lanes.eager_mode():
                work()
        finally:
            _running.pop(threading.current_thread(), None)

    thread = threading.Thread(target=run, name="gpupipe-feeder", daemon=True)
    _running[thread] = close
    thread.start()
    return thread


@atexit.register
def _stop_all() -> None:
    """Python kills the threads that still need it when it shuts down.

    One of ours that is inside TensorFlow then aborts the process. One of tf.data's that is inside
    a call back into Python never reports back, and its iterator waits for it for ever.
    """
    _stop_threads()
    if lanes.has_started() and not lanes.is_forked_child():
        iterators.end_all()
        _stop_threads()  # a repeated `loader.dataset()` may have started another meanwhile


def _stop_threads() -> None:
    running = _running.copy()
    for close in running.values():
        close()
    for thread in running:
        thread.join(timeout=10)
