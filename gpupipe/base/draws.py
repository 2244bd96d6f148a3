"""Randomness as a pure function of a key.

Everything is SplitMix64 in plain int64 arithmetic. Unlike TensorFlow's random ops, that gives the
same bits on every device, engine and version. Saved loader states rely on these exact values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_WORD = 1 << 64


def _signed(value: int) -> int:
    return (value + _WORD // 2) % _WORD - _WORD // 2


def _top_bits(words: tf.Tensor, count: int) -> tf.Tensor:
    # int64 shifts keep the sign, so the mask makes this the unsigned shift.
    shifted = tf.bitwise.right_shift(words, np.int64(64 - count))
    return tf.bitwise.bitwise_and(shifted, np.int64((1 << count) - 1))


def _top_bits_in_one_kernel(words: tf.Tensor, count: int) -> tf.Tensor:
    shifted = tf.bitwise.right_shift(tf.bitcast(words, tf.uint64), np.uint64(64 - count))
    return tf.bitcast(shifted, tf.int64)


def _scramble(
    words: tf.Tensor, top_bits: Callable[[tf.Tensor, int], tf.Tensor] = _top_bits
) -> tf.Tensor:
    for shift, factor in _ROUNDS:
        words = tf.bitwise.bitwise_xor(words, top_bits(words, 64 - shift)) * _signed(factor)
    return words


def _fold_number(key: int, value: int) -> int:
    word = (key + (value + 1) * _STEP) % _WORD
    for shift, factor in _ROUNDS:
        word = (word ^ word >> shift) * factor % _WORD
    return _signed(word ^ word >> 31)


def fold(key: int | tf.Tensor, *values: int | tf.Tensor) -> tf.Tensor:
    """Hash integers into `key`, one after another. Tensors broadcast."""
    for value in values:
        if isinstance(key, int) and isinstance(value, int):
            key = _fold_number(key, value)
            continue
        words = _scramble(_as_words(key) + (_as_words(value) + 1) * _signed(_STEP))
        key = tf.bitwise.bitwise_xor(words, _top_bits(words, 33))
    return _as_words(key)


def _as_words(value: int | tf.Tensor) -> tf.Tensor:
    if isinstance(value, int):
        return tf.constant(_signed(value), tf.int64)
    return tf.cast(value, tf.int64)


class Pool:
    """Makes a chain's small draws together, where each op is a launch on a GPU.

    It notes what a rehearsal asks for. After `fill` it has the same numbers ready.
    """

    LARGEST = 64  # numbers in one draw for one sample

    def __init__(self, keys: tf.Tensor) -> None:
        self._keys = keys
        self._asked: dict[tuple[int, int, float, float], None] = {}
        self._ready: dict[tuple[int, int, float, float], tf.Tensor] = {}

    def get(self, start: int, shape: Sequence[int], low: float, scale: float) -> tf.Tensor | None:
        """`low` + `scale` × 24 random bits, if they are ready."""
        request = (start, math.prod(shape), low, scale)
        if request not in self._ready:
            if 0 < request[1] <= self.LARGEST:
                self._asked[request] = None
            return None
        rows = self._ready[request]
        return tf.reshape(tf.transpose(rows) if request[1] > 1 else rows, [-1, *shape])

    def fill(self) -> None:
        if not self._asked:
            return
        rows = [
            ([_signed(start + place * _STEP)], [low], [scale])
            for start, count, low, scale in self._asked
            for place in range(count)
        ]
        starts, lows, scales = zip(*rows, strict=True)
        words = _scramble(self._keys + np.array(starts, np.int64), _top_bits_in_one_kernel)
        bits = tf.cast(_top_bits_in_one_kernel(words, 24), tf.float32)
        values = bits * np.array(scales, np.float32) + np.array(lows, np.float32)
        parts = tf.split(values, [count for _, count, _, _ in self._asked])
        self._ready = dict(zip(self._asked, parts, strict=True))


class Draws:
    """Random numbers for one transform: each call gives new ones, a row for each sample.

    A sample's numbers depend only on its key, the transform's place in the chain and the order of
    the calls.

    You never make one. The `apply` or `matrix` of your own transform is given it.

    Example:
        class Darken(gp.ColorTransform):
            def apply(self, image, draws):
                return image * draws.uniform(0.5, 1, shape=[1, 1, 1])
    """

    def __init__(self, keys: tf.Tensor, stream: int = 0, pool: Pool | None = None) -> None:
        self._keys = keys
        self._pool = pool
        self._stream = stream
        self._calls = 0

    def _bits(self, count: int, shape: Sequence[int]) -> tf.Tensor:
        self._calls += 1
        words = self._keys + _fold_number(self._stream, self._calls)
        if shape:
            places = tf.reshape(tf.range(math.prod(shape), dtype=tf.int64), shape)
            words = tf.reshape(words, [-1] + [1] * len(shape)) + places * _signed(_STEP)
        return _top_bits(_scramble(words), count)

    def _pooled(self, shape: Sequence[int], low: float, scale: float) -> tf.Tensor | None:
        if self._pool is None or not all(isinstance(n, int | float) for n in (low, scale)):
            return None
        values = self._pool.get(_fold_number(self._stream, self._calls + 1), shape, low, scale)
        self._calls += values is not None
        return values

    def uniform(
        self, low: float | tf.Tensor = 0.0, high: float | tf.Tensor = 1.0, shape: Sequence[int] = ()
    ) -> tf.Tensor:
        """float32 `[batch, *shape]`, from `low` up to `high`.

        Args:
            low, high: Numbers, or tensors that broadcast to the result.
            shape: The shape of one sample's draw.

        Example:
            def apply(self, image, draws):
                return image * draws.uniform(0.5, 1, shape=[1, 1, 1])
        """
        scale = (high - low) / 2**24
        if (values := self._pooled(shape, low, scale)) is not None:
            return values
        return low + tf.cast(self._bits(24, shape), tf.float32) * scale

    def integers(self, count: int | tf.Tensor, shape: Sequence[int] = ()) -> tf.Tensor:
        """int64 `[batch, *shape]`, from 0 to `count - 1`.

        Args:
            count: How many values there are, below 2³¹.
            shape: The shape of one sample's draw.

        Example:
            def apply(self, image, draws):
                kept = tf.one_hot(draws.integers(3, shape=[1, 1]), 3)  # one channel
                return image * kept
        """
        return tf.bitwise.right_shift(self._bits(32, shape) * _as_words(count), np.int64(32))

    def chance(self, p: float, shape: Sequence[int] = ()) -> tf.Tensor:
        """bool `[batch, *shape]`, true with probability `p`.

        Args:
            p: The probability, from 0 to 1.
            shape: The shape of one sample's draw.

        Example:
            def apply(self, image, draws):
                return tf.where(draws.chance(0.05, shape=image.shape[1:]), 0.0, image)
        """
        bits = self._pooled(shape, 0, 1)
        return (self._bits(24, shape) if bits is None else bits) < round(p * 2**24)

    def normal(self, shape: Sequence[int] = ()) -> tf.Tensor:
        """float32 `[batch, *shape]`, with mean 0 and standard deviation 1.

        Args:
            shape: The shape of one sample's draw.

        Example:
            def apply(self, image, draws):
                return tf.clip_by_value(image + 0.1 * draws.normal(shape=[1, 1, 3]), 0, 1)
        """
        bits = self._bits(48, shape)
        radius = tf.cast(tf.bitwise.right_shift(bits, np.int64(24)) + 1, tf.float32) / 2**24
        turn = tf.cast(tf.bitwise.bitwise_and(bits, np.int64(2**24 - 1)), tf.float32) / 2**24
        return tf.sqrt(-2 * tf.math.log(radius)) * tf.cos(2 * math.pi * turn)


def branch(draws: Draws, number: int) -> Draws:
    """Draws for a part of a transform, independent of these and of other branches."""
    return Draws(draws._keys, _fold_number(~draws._stream, number), draws._pool)  # noqa: SLF001
