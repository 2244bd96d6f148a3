"""What a manifest's text means: numbers in any country's style, and lists that became text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from gpupipe.sources.labels import NO_NUMBER, NUMBER


def _style(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}([{thousands} '’][0-9]{{3}})+([{decimal}][0-9]+)?"
    return re.compile(NUMBER.pattern.replace(r"\.", f"[{decimal}]") + f"|[+-]?{grouped}")


# By their decimal mark: 1,200.5 and 1.200,5.
_STYLES = {".": _style(".", ","), ",": _style(",", ".")}
# The last is Label Studio's, for several choices.
_LIST = re.compile(r'\[(.*)\]|\{([^:]*)\}|\((.*,.*|)\)|\{"choices": ?\[(.*)\]\}', re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")


def numerals(cells: Collection[str]) -> dict[str, str]:
    """The cells that aren't blank, with plain digits, signs and spaces."""
    return {
        cell: unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        for cell in cells
        if cell.lower() not in NO_NUMBER
    }


def decimal_marks(texts: Collection[str], separator: str) -> list[str]:
    """Those under which all of a column's texts are numbers."""
    marks = [mark for mark, style in _STYLES.items() if all(map(style.fullmatch, texts))]
    # In a comma-separated file, a cell such as "1,5" is more likely a list.
    is_list = separator == "," and marks == [","] and any("," in text for text in texts)
    return [] if is_list else marks


def rewritten(
    cells: Collection[str], separator: str, mark_elsewhere: Callable[[], str | None]
) -> dict[str, str]:
    """A column's numbers in the style 1200.5. Nothing if they aren't all numbers, or are in doubt.

    1,200 and 1.200 each have two readings, so the file's other columns are asked. Raises
    `ValueError` where the text, left as it is, would pass for a number.
    """
    texts = numerals(cells)
    marks = decimal_marks(texts.values(), separator)
    used = {mark for mark in marks if any(mark in text for text in texts.values())}
    mark = marks[0] if len(marks) == 1 or (marks and not used) else None
    if used and mark is None:
        mark = mark_elsewhere()
    if used == {"."} and mark is None:
        # For fractions a program would write 950.000 or 1.2, and semicolons go with decimal commas.
        is_padded = any("." in text and text.endswith("0") for text in texts.values())
        has_whole = any("." not in text for text in texts.values())
        if separator == ";" and is_padded and has_whole:
            example = min(text for text in texts.values() if "." in text)
            raise ValueError(
                f"{example} may be {float(example):g} or {example.replace('.', '')}. Save the "
                "numbers with no thousands separator, or all with their decimals"
            )
        mark = "."
    if mark is None:
        return {}
    changes = dict.fromkeys(map(ord, "., '’"), "") | {ord(mark): "."}
    return {cell: text.translate(changes) for cell, text in texts.items()}


def as_lists(cells: list[str]) -> list[list[str | int | float]] | None:
    """A column of what Python, NumPy or JSON prints for a list, a tuple or a set. Else None."""
    distinct = set(cells) - {"", "set()"}
    found = {
        cell: match[match.lastindex or 0] for cell in distinct if (match := _LIST.fullmatch(cell))
    }
    # Among plain cells, one such as [unknown] is a name.
    is_sure = len(found) == len(distinct) or any(
        re.search("['\",]", text) for text in found.values()
    )
    if not (found and is_sure):
        return None
    parsed: dict[str, Any] = {
        cell: _items(found[cell]) if cell in found else [cell] for cell in distinct
    }
    return [parsed.get(cell, []) for cell in cells]


def _items(text: str) -> list[str | int | float]:
    text = unicodedata.normalize("NFC", _NUMPY_SCALAR.sub(r"\1", text))
    # NumPy parts its items by spaces alone. Anywhere else, a space may be part of a name.
    is_numpy = all(map(_is_number, text.split()))
    found = re.findall(rf"{_QUOTED}|[^\s,]+" if is_numpy else rf"{_QUOTED}|[^\s,][^,]*", text)
    return [_item(each.strip()) for each in found]


def _is_number(text: str) -> bool:
    return text.lower() in ("true", "false", "nan", "...") or NUMBER.fullmatch(text) is not None


def _item(text: str) -> str | int | float:
    if text == "...":
        raise ValueError("it is a list that NumPy cut short with '...'. Save it with .tolist()")
    if re.fullmatch(_QUOTED, text):
        escaped = text[1:-1].encode("latin-1", "backslashreplace")
        return unicodedata.normalize("NFC", escaped.decode("unicode_escape"))
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    if not _is_number(text):
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text)
