"""The arithmetic of an epoch: how many batches it has, and which samples fall to a shard."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# Decoded batches that `echo` mixes at a time. It shapes the order, so it is fixed and not tuned.
ECHO_WINDOW = 4


@dataclass(frozen=True)
class Position:
    """A place between two batches."""

    epoch: int = 0
    step: int = 0  # batches delivered in this epoch
    sample: int = 0  # samples of this shard's epoch used up, skipped ones too


@dataclass(frozen=True)
class Epoch:
    size: int | None  # samples, over all shards. None if unknown.
    batch_size: int
    remainder: str
    shard: tuple[int, int]
    echo: int

    @property
    def steps(self) -> int | None:
        """Batches that are delivered: at most, when samples are skipped. None if unknown."""
        return None if self.size is None else self.batches * self.echo

    @property
    def batches(self) -> int:
        """Batches before any echo, which are as many for every shard."""
        size, together = self.size or 0, self.batch_size * self.shard[1]
        return size // together if self.remainder == "drop" else -(-size // together)

    @property
    def share(self) -> int:
        """How many samples are this shard's. 0 if that is unknown."""
        return len(range(self.shard[0], self.size or 0, self.shard[1]))

    @property
    def stretch(self) -> tuple[int, int]:
        """Where this shard's samples start and stop, if each shard takes one unbroken part."""
        index, count = self.shard
        start = sum(len(range(earlier, self.size or 0, count)) for earlier in range(index))
        return start, start + self.share

    @property
    def halves_last_batch(self) -> bool:
        """Whether this shard, one sample short of needing another batch, cuts its last in two."""
        is_short = self.share == (self.batches - 1) * self.batch_size
        return is_short and self.remainder == "keep" and self.batch_size > 1

    def before_echo(self, step: Any) -> Any:
        """How many decoded batches are done with, after `step` delivered ones."""
        return step if self.echo == 1 else step // (self.echo * ECHO_WINDOW) * ECHO_WINDOW

    def position(self, epoch: int, step: int) -> Position:
        """Where an epoch stands after `step` batches, if no sample is skipped."""
        done = self.before_echo(step)
        sample = done * self.batch_size
        if done > 0 and done == self.batches - 1 and self.halves_last_batch:
            sample -= (self.batch_size + 1) // 2
        return Position(epoch, step, sample)
