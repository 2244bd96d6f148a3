"""Leaving a card's memory to JAX. TensorFlow would take nearly all of it as it starts."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os

import tensorflow as tf

from gpupipe.errors import warn


@functools.cache
def leave_room_for_jax() -> None:
    """Where JAX is installed, TensorFlow takes memory only as it needs it, if it hasn't begun."""
    for card in tf.config.list_physical_devices("GPU") if importlib.util.find_spec("jax") else ():
        # It raises once TensorFlow has started, and where the user has set a limit.
        with contextlib.suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(card, True)


def warn_if_tensorflow_took_the_card() -> None:
    def is_modest(card: tf.config.PhysicalDevice) -> bool:
        is_limited = tf.config.get_logical_device_configuration(card)
        return bool(is_limited or tf.config.experimental.get_memory_growth(card))

    is_forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    if not (is_forced or all(map(is_modest, tf.config.get_visible_devices("GPU")))):
        warn(
            "TensorFlow was started before gpupipe could hold it back, and has taken the GPU's "
            "memory. To leave that to JAX, set TF_FORCE_GPU_ALLOW_GROWTH=true before Python starts."
        )
