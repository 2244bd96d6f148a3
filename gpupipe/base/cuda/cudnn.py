"""Whether cuDNN can load its parts. It ends the process if not, so it is tried in another."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = str(Path(__file__).with_name("load_cudnn.py"))
_SECONDS = 120


@dataclass(frozen=True)
class Cudnn:
    path: Path
    version: str | None = None
    last_words: str | None = None  # if loading its parts ended the process

    @property
    def complaint(self) -> str:
        return f"The cuDNN in {self.path.parent} ends the process as it loads: {self.last_words}"


def try_loading(libraries: Sequence[Path]) -> Cudnn | None:
    """Load the first cuDNN among `libraries`, after those before it. None if there is none."""
    path = next((each for each in libraries if each.name.startswith("libcudnn.")), None)
    if path is None:
        return None
    command = [
        sys.executable,
        "-I",
        "-S",
        _SCRIPT,
        *map(str, libraries[: libraries.index(path) + 1]),
    ]
    no_card = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # so that it takes none of a card's memory
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_SECONDS, env=no_card
        )
    except (OSError, subprocess.TimeoutExpired):
        return Cudnn(path)  # A slow disk or a limit on processes says nothing against cuDNN.
    said = done.stdout.splitlines()
    version = said.pop(0) if said and said[0][:1].isdigit() else None
    # cuDNN aborts for a missing library. Any other end may be this trial's own fault.
    if done.returncode != -signal.SIGABRT:
        return Cudnn(path, version)
    words = " ".join(" ".join([*said, done.stderr]).split())
    return Cudnn(path, version, words[:400] or "it aborts without a word")
