"""The `gpupipe` command. A module imports TensorFlow only inside a command, so --help is quick."""

from __future__ import annotations

import os
import sys
import threading

from gpupipe.cli.app import run, wants_json


def main() -> None:
    # TensorFlow logs errors even on a healthy machine. Level 3 leaves only the message of a crash.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    arguments = sys.argv[1:]
    if wants_json(arguments):
        # Native code prints straight to descriptor 1, so send that to stderr and print to a copy.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, closefd=False)
        os.dup2(2, 1)
    code = run(arguments)
    running = {thread.name for thread in threading.enumerate()}
    if "gpupipe-timed" in running or ("gpupipe-feeder" in running and "autotune" in arguments):
        # The user's code may have outlasted its deadline, and TensorFlow would wait for it at exit.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
