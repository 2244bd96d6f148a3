"""The `gpupipe` command. A module imports TensorFlow only inside a command, so --help is quick."""

from __future__ import annotations

import sys

from gpupipe.cli import streams
from gpupipe.cli.app import run, wants_json


def main() -> None:
    arguments = sys.argv[1:]
    with streams.without_chatter():
        if wants_json(arguments):
            streams.reserve_stdout()
        code = run(arguments)
    sys.exit(code)
