"""A loader's batches on their way through a Keras step, which fetches them itself."""

from __future__ import annotations

import collections
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupipe.device.parcel import Parcel
from gpupipe.host.cache.promotion import Wants
from gpupipe.host.conveyor import FAILURES, Conveyor, Span
from gpupipe.host.datasets import HostDatasets
from gpupipe.host.ending import Load, rows_of, shares
from gpupipe.host.feeder import aside
from gpupipe.host.route_calls import Inspect
from gpupipe.plan.epoch import Position
from gpupipe.plan.settings import Speed
from gpupipe.training.keras.calls import Parcels, StepCalls, calls_for
from gpupipe.training.keras.step import ModelStep
from gpupipe.transforms.base import Batch


@dataclass(eq=False)
class StepConsumer:
    """A step as a cursor's consumer.

    Args:
        has_trained: Whether the model has taken a training step, which shows the memory it needs.
        stand_in: Gives a host batch, for a worker whose first step has no sample. Else it is zeros.
    """

    step: ModelStep
    has_trained: Callable[[], bool]
    inspect: Inspect | None = None
    stand_in: Callable[[HostDatasets], Batch] | None = None
    # Where a batch may have no sample: the latest that had one, as its calls, parcel and first row.
    latest: tuple[StepCalls, Parcel, int] | None = None

    @property
    def wants(self) -> Wants:
        step = self.step
        # Several replicas each upload their own part, which is cheaper than passing it on.
        reads_there = len(step.devices) == 1 and not (step.on_host or self.inspect)
        # Reading from there takes another call, in which seeded random ops would start over.
        reads_there &= not (step.has_run and step.has_seeded_ops)
        return Wants(step.devices[0] if reads_there else None, step.inputs, self.has_trained)

    def feed(self, host: HostDatasets, start: Position, stop: int, speed: Speed) -> StepFeed:
        return StepFeed(self, host, start, stop, speed)


def consumer_of(step: Any, *given: Any) -> Any:
    """`given` are a `StepConsumer`'s further arguments."""
    return StepConsumer(step, *given) if isinstance(step, ModelStep) else step.consumer(*given)


@dataclass(eq=False)
class Turn:
    """One batch's step. Call `run` before asking for the next."""

    feed: StepFeed
    held: tuple[Load, Span] | None  # None if an earlier turn's call has taken this step too
    waited: float = 0.0  # seconds that `run` waited for later batches

    def run(self, most: int = 1) -> Any:
        """The logs. The call may go on to take up to `most` steps in all."""
        return self.feed.run(self, most)

    def on_host(self, name: str) -> np.ndarray:
        """The batch's `index` or `key`, when predicting."""
        assert self.held is not None
        load, span = self.held
        return load.stays[name][span.places[0] * span.samples :][: span.samples].numpy()


class StepFeed:
    """Gives a `Turn` for each batch. Those that an earlier turn's call has run only give logs."""

    def __init__(
        self, consumer: StepConsumer, host: HostDatasets, start: Position, stop: int, speed: Speed
    ) -> None:
        self.position, self._consumer = start, consumer
        step = self._step = consumer.step
        # Pixels in blocks would only wait on the device, where a step hides their upload anyway.
        in_blocks = "image" not in host.batch_spec and not (step.on_host or consumer.inspect)
        self._conveyor = Conveyor(host, start, stop, speed, lambda h: calls(h).ending, in_blocks)

        def calls(host: HostDatasets) -> StepCalls:
            return calls_for(step, host, speed, consumer.inspect is not None)

        self._calls_for = calls
        plan, shards = host.plan, host.plan.recipe.shard[1]
        self._may_be_empty = shards > 1 and bool(plan.skips or not plan.size or plan.size % shards)
        self._held: tuple[Load, Span] | None = None  # on the devices, with the places left to run
        self._done: collections.deque[Position] = collections.deque()  # run, but not yet given
        self._logs: Any = None
        self._failure: Exception | None = None
        self._coming: Future[tuple[Load, Span]] | None = aside(self._fetched)

    def next(self) -> Turn | None:
        if self._done:
            self.position = self._done.popleft()
            return Turn(self, None)
        if self._failure is not None:
            raise self._failure
        if self._coming is not None:
            self._held, self._coming = self._coming.result(), None
        (load, span), self._held = self._held or self._fetched(), None
        if not span.places:
            self.position = span.after
            return None
        if self._consumer.inspect:
            self._consumer.inspect(load.stays)
        self.position = span.position(span.places[0])
        return Turn(self, (load, span))

    def close(self) -> None:
        """On a thread, because dropping a tf.data iterator can take seconds."""
        conveyor, coming = self._conveyor, self._coming
        self._held = self._coming = None

        def drop() -> None:
            if coming is not None:
                coming.exception()  # which waits for it
            conveyor.close()

        aside(drop)

    def run(self, turn: Turn, most: int) -> Any:
        if turn.held is None:
            return self._logs
        (load, span), step = turn.held, self._step
        counts = shares(span.samples, len(step.devices))
        if not (self._calls.loops and step.is_plain(counts)):
            most = 1
        most = self._most_before_a_filler(most)
        parcels = self._with_samples(load.parcels, span)
        with step.counting(counts):
            if self._conveyor.host.blocks:
                self._logs = self._run_in_block(parcels, load, span, most)
            elif step.is_eager:
                # No graph brings the next batch while this step runs, so a thread does.
                calls, self._coming = self._calls, aside(self._fetched)
                self._logs = calls.step(parcels)
            else:
                self._run_and_fetch(turn, parcels, most)
        step.has_run = True
        return self._logs

    @property
    def _calls(self) -> StepCalls:
        return self._calls_for(self._conveyor.host)

    def _fetched(self) -> tuple[Load, Span]:
        conveyor = self._conveyor
        load = conveyor.fetch(lambda: self._calls.fetch(conveyor.iterator))
        return load, conveyor.advance(*load.mark.numpy().tolist())

    def _run_in_block(self, parcels: Parcels, load: Load, span: Span, most: int) -> Any:
        blocks, now, later = self._conveyor.host.blocks, span.places[:most], span.places[most:]
        size = blocks.size if blocks and span.in_block else 1
        logs = self._calls.steps_in_block(parcels, size, now[0], len(now))
        self._done.extend(map(span.position, now[1:]))
        self._held = (load, replace(span, places=later)) if later else None
        return logs

    def _run_and_fetch(self, turn: Turn, parcels: Parcels, most: int) -> None:
        calls, conveyor = self._calls, self._conveyor
        try:
            steps = calls.steps(conveyor.iterator, parcels, most)
        except FAILURES as error:
            if (progress := calls.progress_if_waiting()) is None:
                raise
            # After some steps, the batch in hand went with the call. It is read again.
            self._note_later_steps(*progress)
            try:
                conveyor.recover(error)
            except Exception as failure:
                self._failure = failure
            if progress[0] > 0:
                self._logs = {}  # no callback sees them, since a step or the failure comes first
            elif self._failure is None:
                self._run_and_fetch(turn, parcels, most)
            else:
                self._logs = calls.step(parcels)
            return
        self._logs, turn.waited = steps.logs, float(steps.waited.numpy())
        if most > 1:
            self._note_later_steps(*steps.progress.numpy().tolist())
        self._held = steps.following, conveyor.advance(*steps.following.mark.numpy().tolist())

    def _note_later_steps(self, taken: int, used: int) -> None:
        """The call's steps after the first, on batches that Python never saw."""
        size = self._conveyor.host.plan.recipe.batch_size
        self._done.extend(self._conveyor.advance(used, size).after for _ in range(taken - 1))

    def _most_before_a_filler(self, most: int) -> int:
        """The batch before one with no samples must begin a call, for `_with_samples` to see it."""
        plan = self._conveyor.host.plan
        if not self._may_be_empty:
            return most
        if plan.skips or plan.epoch.steps is None:
            return 1
        return min(most, max(plan.epoch.steps - 1 - self.position.step, 1))

    def _with_samples(self, parcels: Parcels, span: Span) -> Parcels:
        """A worker with no samples must still take the step. It repeats the latest that it had."""
        consumer, calls = self._consumer, self._calls
        if span.samples:
            row = span.places[0] * shares(span.samples, len(parcels))[0]
            consumer.latest = (calls, parcels[0], row) if self._may_be_empty else None
            return parcels
        if consumer.latest is None or consumer.latest[0] is not calls:
            host = self._conveyor.usual
            stand_in = consumer.stand_in(host) if consumer.stand_in else calls.blank()
            consumer.latest = calls, calls.parcel_of(rows_of(stand_in, 0, 1)), 0
        return calls.one_sample_for_all(*consumer.latest[1:])
