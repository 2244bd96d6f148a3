"""How long training waits for its input, and where a NaN came from."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from gpupipe.base import arguments
from gpupipe.base.lanes.keras_lanes import keras
from gpupipe.device import placement
from gpupipe.errors import DataError
from gpupipe.host.built import Built
from gpupipe.host.route import Route
from gpupipe.host.route_calls import Inspect
from gpupipe.loader import Loader, cursor_of
from gpupipe.training.keras.feed import Turn
from gpupipe.training.keras.gpu_load import GpuLoad
from gpupipe.transforms.base import Batch

T = TypeVar("T")
_PIXELS_AND_TARGETS = ("image", "label", "mask", "boxes", "keypoints")


class InputMonitor(keras.callbacks.Callback):
    """Reports the share of each epoch that was spent waiting for batches.

    Give it to `gp.fit` as a callback, or write `for batch in monitor.watch(loader)`. An epoch's
    figures, both from 0 to 1, are `input_wait` and, where NVML has it, `gpu_utilization`.

    Args:
        log_dir: Also write them here, for TensorBoard.
        check_nan: Raise a `DataError` that names the sample before training on a NaN or an
            infinity, and a `FloatingPointError` if the loss becomes one with finite data. This
            augments each batch twice and waits for each step, so it is for finding a fault.

    Attributes:
        epochs: A dict of the figures for each epoch so far.

    Example:
        history = gp.fit(model, loader, callbacks=[gp.InputMonitor()])
        print(history.history["input_wait"])

    Notes:
        - `input_wait` includes validation. A GPU may still be finishing the last step while the
          loop waits, so it is an upper bound on the GPU's idle time for want of input.
        - `gpu_utilization` is the share of time with a kernel running, averaged over the GPUs in
          use. It needs `pip install ".[nvml]"`. With mixed cards, set
          `CUDA_DEVICE_ORDER=PCI_BUS_ID` so that CUDA and NVML number them alike.
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, check_nan: bool = False
    ) -> None:
        super().__init__()
        self.epochs: list[dict[str, float]] = []
        self._log_dir = None if log_dir is None else os.fspath(log_dir)
        self._check_nan = arguments.one_of("check_nan", check_nan, (False, True))
        self._writer: Any = None
        self._loads: dict[tuple[str, ...], GpuLoad] = {}  # each warns only once
        self._load: GpuLoad | None = None
        self._sampling = contextlib.ExitStack()
        self._began = self._waited = 0.0
        self._epoch = 0

    def watch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """One epoch of a loader, or of any other iterable, for a custom loop.

        Args:
            batches: The loader or iterable.

        Example:
            monitor = gp.InputMonitor()
            for batch in monitor.watch(loader):
                model(batch["image"])
            print(monitor.epochs[-1]["input_wait"])
        """
        cursor = cursor_of(batches) if isinstance(batches, Loader) else None
        if self._check_nan:
            if cursor is None:
                raise TypeError("check_nan names a sample, and so needs the loader itself.")
            built = cursor.built
            inspect = _checked(built, _PIXELS_AND_TARGETS)
            batches = cursor.batches(Route(built.augmenter, built.device, inspect=inspect))
        extended = tf.distribute.get_strategy().extended
        device = cursor.built.device if cursor else placement.find_device(None)
        with self._attached(extended.worker_devices if tf.distribute.has_strategy() else [device]):
            self.on_epoch_begin(len(self.epochs))
            try:
                yield from self._timed(batches)
            finally:  # also after a `break`
                self.on_epoch_end(len(self.epochs))

    def check(self, loss: Any) -> None:
        """With `check_nan`, raise if a step's loss isn't finite. `gp.fit` calls this itself.

        Args:
            loss: The loss of the step that was just taken.

        Example:
            monitor = gp.InputMonitor(check_nan=True)
            for batch in monitor.watch(loader):
                monitor.check(tf.reduce_mean(model(batch["image"])))
        """
        if self._check_nan and not np.isfinite(value := np.asarray(loss, np.float64)).all():
            raise FloatingPointError(
                f"The loss became {value[~np.isfinite(value)][0]} in epoch {self._epoch + 1}, "
                "although every batch so far was finite, so it arose in the model. Look at the "
                "learning rate, at logarithms and divisions, and at labels beyond the last output."
            )

    def on_train_begin(self, logs: Any = None) -> None:
        if self._load is None:
            raise TypeError(
                "InputMonitor can't see what model.fit waits for. Use it with gp.fit, or in a "
                "custom loop as: for batch in monitor.watch(loader)"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        assert self._load is not None
        self._sampling.enter_context(self._load.sampling())
        self._epoch, self._waited, self._began = epoch, 0.0, time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        assert self._load is not None
        figures = {"input_wait": self._waited / (time.perf_counter() - self._began)}
        self._sampling.close()
        if (load := self._load.mean()) is not None:
            figures["gpu_utilization"] = load
        self.epochs.append(figures)
        if logs is not None:
            logs.update(figures)
        if self._log_dir is not None:
            self._write(epoch, figures)

    def _write(self, epoch: int, figures: dict[str, float]) -> None:
        self._writer = self._writer or tf.summary.create_file_writer(self._log_dir)
        with self._writer.as_default(), tf.summary.record_if(True):
            for name, value in figures.items():
                # Unlike tf.summary.scalar, this doesn't need TensorBoard to be installed.
                summary = tf.compat.v1.Summary(value=[{"tag": name, "simple_value": value}])
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), epoch)
        self._writer.flush()

    @contextlib.contextmanager
    def _attached(self, devices: Sequence[str]) -> Iterator[None]:
        if self._load is not None:
            raise ValueError("The monitor is already watching a loop. Give each loop its own.")
        self._load = self._loads.setdefault(tuple(devices), GpuLoad(devices))
        try:
            yield
        finally:
            self._sampling.close()
            self._load = None

    def _timed(self, batches: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            self._waited += batch.waited if isinstance(batch, Turn) else 0
            asked = time.perf_counter()
        self._waited += time.perf_counter() - asked


def timing(monitors: Sequence[InputMonitor], batches: Iterable[T]) -> Iterable[T]:
    for monitor in monitors:
        batches = monitor._timed(batches)  # noqa: SLF001
    return batches


def attach(
    monitors: Sequence[InputMonitor], devices: Sequence[str], stack: contextlib.ExitStack
) -> None:
    for monitor in monitors:
        stack.enter_context(monitor._attached(devices))  # noqa: SLF001


def checking(
    monitors: Sequence[InputMonitor], built: Built, names: Collection[str]
) -> Inspect | None:
    wanted = any(monitor._check_nan for monitor in monitors)  # noqa: SLF001
    return _checked(built, names) if wanted else None


def _checked(built: Built, names: Collection[str]) -> Inspect:
    """A look at the named entries before and after they are augmented."""
    source, augmenter = built.plan.source, built.augmenter

    def require_finite(batch: Batch, when: str) -> None:
        index = batch["index"].numpy()
        for name in sorted(batch.keys() & names):
            if batch[name].dtype.is_floating:
                finite = tf.reduce_all(tf.math.is_finite(batch[name]), range(1, batch[name].ndim))
                if len(bad := index[~finite.numpy() & (index >= 0)]):
                    reason = f"its {name!r} has a NaN or an infinity {when}"
                    raise DataError(source.name(int(bad[0])), reason)

    def checked(batch: Batch) -> None:
        require_finite(batch, "in the data")
        require_finite(augmenter(batch), "after augment(...), so look at the transforms")

    return checked
