"""The errors and warnings that every layer raises."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from types import FrameType, ModuleType

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


class DataError(Exception):
    """A file, record or row can't be used.

    Attributes:
        path: The file, with the record or row where there is one.
        reason: What is wrong with it.
    """

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.reason}")


class PipelineWarning(UserWarning):
    """The pipeline runs, but probably not as its author meant."""


def printable(text: str) -> str:
    """Escape what a terminal would obey or fail on: control codes and undecodable bytes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(message: str) -> None:
    """Issue a `PipelineWarning` that points at the user's line, not ours."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), PipelineWarning, stacklevel=level)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs {module}. In gpupipe\'s folder, run: pip install ".[{extra}]"'
        ) from error
