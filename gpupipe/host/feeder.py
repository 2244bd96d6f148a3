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
from gpupipe.host.conveyor import Delivery
from gpupipe.plan.epoch import Position

T = TypeVar("T")

# Batches with their positions, or at the end of an epoch just the position.
Group = Iterable[Delivery] | Position

_running: dict[threading.Thread, Callable[[], None]] = {}


class Feeder:
    """Runs ahead of its consumer, also into the next epoch. It stops when closed or dropped.

    Its thread makes up to `ahead` groups of batches. The consumer's thread goes through each
    group, so a block of small batches costs one hand-over.
    """

    def __init__(self, groups: Generator[Group, None, None], start: Position, ahead: int) -> None:
        self.position = start
        self._group: Iterator[Delivery] = iter(())
        self._ready: queue.SimpleQueue[Group | BaseException] = queue.SimpleQueue()
        ready, room, closed = self._ready, threading.Semaphore(ahead), threading.Event()
        self._room = room

        # Neither function refers to `self`, so that dropping the feeder ends its thread.
        def close() -> None:
            closed.set()
            room.release()

        def feed() -> None:
            try:
                with contextlib.closing(groups):
                    while room.acquire() and not closed.is_set():
                        group = next(groups)
                        if isinstance(group, Position):
                            room.release()
                        ready.put(group)
                        del group  # or its memory would stay taken while this thread waits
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
            self._room.release()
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
    """A thread that is inside TensorFlow when Python shuts down aborts the process."""
    running = _running.copy()
    for close in running.values():
        close()
    for thread in running:
        thread.join(timeout=10)
