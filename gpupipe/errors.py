"""The errors and warnings that every layer raises, and the install commands that they give."""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
import re
import sys
import threading
import warnings
from types import FrameType, ModuleType
from typing import Any

# A warning skips the frames of these packages, to point at the user's own line.
_LIBRARIES = {"gpupipe", "tensorflow", "keras", "tf_keras", "tensorflow_estimator"}


class DataError(Exception):
    """A file, record or row can't be used.

    Attributes:
        path: The file, with the record or row where there is one.
        reason: What is wrong with it.

    Example:
        try:
            gp.from_files(["missing.jpg"]).decode(32).batch(1).build()
        except gp.DataError as error:
            print(error.path, error.reason)
    """

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.reason}")


class PipelineWarning(UserWarning):
    """The pipeline runs, but probably not as its author meant.

    Example:
        import warnings

        with warnings.catch_warnings():
            warnings.simplefilter("error", gp.PipelineWarning)
            loader = pipeline.build()
    """


def printable(text: str) -> str:
    """Escape what a terminal would obey or fail on: control codes and undecodable bytes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(message: str) -> None:
    """Issue a `PipelineWarning` that points at the user's line."""
    # A worker thread runs none of the user's code, so the line is where the main thread waits.
    main = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    frame = _users_frame(inspect.currentframe()) or _users_frame(main)
    if frame is None:
        return warnings.warn(printable(message), PipelineWarning, stacklevel=2)
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    shown = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(printable(message), PipelineWarning, *place, registry=shown)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in _LIBRARIES or package in ("contextlib", "threading", "concurrent")
        if not is_library and "__autograph_generated" not in frame.f_code.co_filename:
            return frame
        frame = frame.f_back
    return None


def gist(error: Any) -> str:
    """The cause of TensorFlow's `OpError`, without the nodes and the Python stack."""
    text = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*|Error in user-defined .*?: ", "", error.message)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    preamble = ("Graph execution error", "Detected at node", "File ", "Node:", "<stack")
    causes = [line for line in lines if not line.startswith(preamble)]
    return (causes or lines or [type(error).__name__])[0][:300].rstrip(".")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}. In gpupipe's folder, run: {install_command(extra)}"
        ) from error


def on_k80_lane() -> bool:
    """Read from pip's records, so that it works where TensorFlow doesn't start."""
    try:
        return importlib.metadata.version("tensorflow").startswith("2.14.")
    except importlib.metadata.PackageNotFoundError:
        return False


def install_command(extra: str) -> str:
    """On the K80 lane it names that extra too, or pip might bring a NumPy that breaks the lane."""
    return f'pip install ".[k80,{extra}]"' if on_k80_lane() else f'pip install ".[{extra}]"'


def cuda_commands(k80: bool) -> tuple[str, str]:
    """The commands that give a lane all of CUDA's libraries."""
    return 'pip install ".[k80-cuda]"' if k80 else 'pip install ".[cuda]"', "gpupipe doctor --fix"
