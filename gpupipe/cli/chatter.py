"""Copies stdin to stdout, less the lines that TensorFlow logs on a healthy machine.

It runs as a process of its own, with only the standard library: see `streams.without_chatter`.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator

# "2024-01-31 12:00:00.000000: E file.cc:1] " or "E0000 00:00:1706702400.000000  42 file.cc:1] "
_RECORD = re.compile(rb"(?:[\d-]+ [\d:.]+: ([IWEF])|([IWEF])\d{4} [\d:.]+ +\d+) \S+:\d+\] ")
_HARMLESS = re.compile(
    rb"Unable to register cu\w+ factory"
    rb"|computation placer already registered"
    rb"|TF-TRT Warning"
    rb"|SetPriority unimplemented"
    rb"|Local rendezvous is aborting"
    # No driver or no card: commands name their device, and `gpupipe doctor` says why.
    rb"|call to cuInit.*(\(303\)|CUDA_ERROR_NO_DEVICE)"
    # These echo an error that Python gets too.
    rb"|OP_REQUIRES failed|\[bad sample\]|DataError"
)
_BANNER = b"WARNING: All log messages before absl::InitializeLog()"
_CONTINUATION = re.compile(
    rb"=== Source Location Trace|\S+\.(cc|h):\d+\s*$|\s*\[\[|\s*$|To enable the following instr"
)


def without_chatter(lines: Iterable[bytes]) -> Iterator[bytes]:
    dropping = False
    for line in lines:
        if record := _RECORD.match(line):
            level = record[1] or record[2]
            dropping = level == b"I" or (level != b"F" and bool(_HARMLESS.search(line)))
        else:
            dropping = line.startswith(_BANNER) or (dropping and bool(_CONTINUATION.match(line)))
        if not dropping:
            yield line


if __name__ == "__main__":
    for kept in without_chatter(sys.stdin.buffer):
        sys.stdout.buffer.write(kept)
        sys.stdout.buffer.flush()
