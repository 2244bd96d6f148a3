"""A script that loads the libraries it is given, the last of which is cuDNN, and all its parts.

It prints cuDNN's version. It needs no card, and imports nothing that would slow its start.
"""

from __future__ import annotations

import ctypes
import resource
import sys

# cuDNN loads a part at the first call into it. These are cuDNN 8's, and then cuDNN 9's.
_PARTS = (
    *("CnnInfer", "CnnTrain", "OpsInfer", "OpsTrain", "AdvInfer", "AdvTrain"),
    *("Cnn", "Graph", "Ops", "Adv"),
)


def main(paths: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # An abort is an answer, and needs no dump.
    *_, cudnn = [ctypes.CDLL(path) for path in paths]
    number = cudnn.cudnnGetVersion()
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    print(major, *divmod(rest, 100), sep=".", flush=True)
    for part in _PARTS:
        if check := getattr(cudnn, f"cudnn{part}VersionCheck", None):
            check()


if __name__ == "__main__":
    main(sys.argv[1:])
