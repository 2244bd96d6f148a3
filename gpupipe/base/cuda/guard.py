"""What `build()` checks of CUDA, so that a bad install is named before a model meets it."""

from __future__ import annotations

import ctypes
import functools

import tensorflow as tf

from gpupipe.base.cuda import cudnn, libraries
from gpupipe.errors import cuda_commands, on_k80_lane, warn


@functools.cache  # A refusal isn't kept, so a repair takes effect in a running notebook.
def check_cuda() -> None:
    """Refuse a cuDNN that would end the process, and warn of a card that TensorFlow passed over."""
    commands = " && ".join(cuda_commands(on_k80_lane()))
    if tf.config.get_visible_devices("GPU"):
        tried = cudnn.try_loading(libraries.loaded())
        if tried is not None and tried.last_words is not None:
            raise RuntimeError(
                f"{tried.complaint}\nA model's first convolution would do the same. Take any other "
                f"cuDNN off LD_LIBRARY_PATH, and in gpupipe's folder run: {commands}"
            )
    elif not tf.config.list_physical_devices("GPU") and _driver_offers_a_card():
        warn(
            "TensorFlow can't use this machine's GPU, so everything runs on the CPU. "
            "`gpupipe doctor` says why. If CUDA's libraries are missing, run this in gpupipe's "
            f"folder: {commands}"
        )


def _driver_offers_a_card() -> bool:
    """TensorFlow has started the driver, whose count leaves out what CUDA_VISIBLE_DEVICES hides."""
    driver, count = libraries.if_loaded("libcuda.so.1"), ctypes.c_int()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value
