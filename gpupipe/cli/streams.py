"""Control of what native code writes straight to file descriptors 1 and 2."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import TextIO

from gpupipe.cli import chatter


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    """Filter descriptor 2, and let Python's own stderr go round the filter.

    The filter is a process and not a thread, so that it still delivers the message with which
    TensorFlow aborts this one. TF_CPP_MIN_LOG_LEVEL=0 turns it off.
    """
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1") == "0" or sys.stderr is None:
        yield
        return
    sys.stderr = _duplicate(sys.stderr)
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", chatter.__file__],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C
    )
    assert process.stdin is not None
    with process.stdin as pipe:
        os.dup2(pipe.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(sys.stderr.fileno(), 2)
        # A process that the user's own code started may still hold the pipe.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def reserve_stdout() -> None:
    """Keep the real stdout for `sys.stdout`, and send descriptor 1 to stderr."""
    sys.stdout = _duplicate(sys.stdout)
    os.dup2(sys.stderr.fileno(), 1)


def _duplicate(stream: TextIO) -> TextIO:
    stream.flush()
    descriptor = os.dup(stream.fileno())
    return open(descriptor, "w", 1, stream.encoding, "backslashreplace", closefd=False)
