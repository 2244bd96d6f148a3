"""Read a text file in any common encoding, with any line ends."""

from __future__ import annotations

import charset_normalizer
from charset_normalizer.utils import any_specified_encoding

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing

# Among all encodings, a short file would often be taken for the wrong one.
_ENCODINGS = ("ascii", "utf_8", "utf_16", "utf_32", "cp1252")
_NOT_TEXT = (
    "is not a text file, or is UTF-16 with no byte order mark. Unpack it, or save it as UTF-8."
)


def read_text(path: str) -> str:
    """A file's text, with "\\n" line ends."""
    data = listing.read_bytes(path)
    encodings = [*_ENCODINGS, *filter(None, [any_specified_encoding(data, 100)])]  # as XML does
    readings = charset_normalizer.from_bytes(data, threshold=9, cp_isolation=encodings)
    # Almost any bytes are Windows-1252, and "Â°C" may even score better than "°C".
    best = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if best is None or "\0" in (text := str(best)):
        raise DataError(path, _NOT_TEXT)
    if best.encoding == "cp1252":
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 to be sure.")
    # Concatenated files have byte order marks in the middle, and DOS ended a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str) -> list[str]:
    """The lines that aren't blank, without the spaces around them."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def column_key(name: str) -> str:
    """A column's name, however it was typed: "Patient ID" is patient_id."""
    return "_".join(name.lower().split())
