"""Read text files as people save them."""

from __future__ import annotations

import codecs
import re

from gpupipe.errors import DataError, warn
from gpupipe.sources import listing

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DECLARED = re.compile(rb"\s*<\?xml[^>]{0,40}encoding=[\"']([\w-]{1,40})")


def read_text(path: str) -> str:
    """A file's text, with "\\n" line ends."""
    data = listing.read_bytes(path)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except (UnicodeError, LookupError) as error:
        if encoding:
            raise DataError(path, f"is not valid {encoding}. Save it as UTF-8.") from error
        text = data.decode("cp1252", "replace")
        if "\0" not in text:
            warn(
                f"{path} is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 to be sure."
            )
    if "\0" in text:
        raise DataError(path, "is not a text file. Unpack it, or export it as UTF-8 text.")
    # Joined files have marks in the middle, and DOS ended a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str) -> list[str]:
    """The lines that aren't blank, without the spaces around them."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def column_key(name: str) -> str:
    """A column's name, however it was typed: "Patient ID" is patient_id."""
    return "_".join(name.lower().split())


def _encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if re.match(rb"([^\0]\0){4}", data):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){4}", data):
        return "utf-16-be"
    declared = _DECLARED.match(data)
    # A declaration that can be read byte by byte is not in UTF-16, whatever it claims.
    if declared and not declared[1].lower().startswith(b"utf"):
        return declared[1].decode()
    return None
