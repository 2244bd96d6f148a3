"""Telling the type of bytes that were written with `tobytes()`, from the values that they give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupipe.errors import DataError
from gpupipe.sources.shards.record_values import MOST_LABEL_BYTES, is_binary

_LARGEST_WHOLE = 1 << 24  # as a float's bits, any usual number is far above it
_USUAL_FLOATS = (1e-12, 1e12)


def wide_type(data: bytes, size: int) -> str | None:
    """The type of 4 or 8 bytes under which these are sensible numbers, if there is one."""
    whole = np.frombuffer(data, f"<i{size}")
    if ((whole > -_LARGEST_WHOLE) & (whole < _LARGEST_WHOLE)).all():
        return f"int{8 * size}"
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.frombuffer(data, f"<f{size}")[whole != 0])
        is_usual = ((sizes > _USUAL_FLOATS[0]) & (sizes < _USUAL_FLOATS[1])) | (sizes == 0)
    return f"float{8 * size}" if is_usual.mean() > 0.9 else None


def rival_of_uint16(data: bytes) -> str | None:
    """The other type of 2 bytes that these pixels may well have."""
    unsigned, signed = np.frombuffer(data, "<u2"), np.frombuffer(data, "<i2")
    if signed.min() < 0 and signed.std() < unsigned.std() / 2:
        return "int16"
    floats = np.frombuffer(data, "<f2")[unsigned != 0]
    with np.errstate(invalid="ignore"):
        is_picture = floats.size and np.abs(floats).max() <= 255 and np.median(abs(floats)) > 0.02
    return "float16" if is_picture else None


def decoded_labels(
    labels: list[list[Any] | None], key: str, name: Callable[[int], str]
) -> list[list[Any] | None]:
    """With the records' bytes as text or, if any are binary, as the numbers that they hold."""
    texts = {each for label in labels for each in label or () if isinstance(each, str)}
    stored = {text: text.encode("utf-8", "surrogateescape") for text in texts}
    if not any(map(is_binary, stored.values())):
        names = {text: data.decode("utf-8", "backslashreplace") for text, data in stored.items()}
        if all(text == written for text, written in names.items()):
            return labels
        return [label and [names.get(each, each) for each in label] for label in labels]
    if (rows := _numbers(list(stored.values()))) is None:
        owner, data = next(
            (n, stored[each])
            for n, label in enumerate(labels)
            for each in label or ()
            if each in stored and is_binary(stored[each])
        )
        size = f"{len(data):,}" if len(data) <= MOST_LABEL_BYTES else "many"
        raise DataError(
            name(owner),
            f"its label {key!r} is {size} bytes of binary data, and no class's name or number. If "
            f"it is a mask, give from_tfrecord mask={key!r}. Otherwise decode it in parse=.",
        )
    numbers = dict(zip(stored, rows.tolist(), strict=True))
    return [label and [n for each in label for n in numbers.get(each, [each])] for label in labels]


def _numbers(distinct: list[bytes]) -> np.ndarray | None:
    """A row for each: one number, or one-hot flags. None if neither reading fits them all."""
    size, data = len(distinct[0]), b"".join(distinct)
    if size > MOST_LABEL_BYTES or len(Counter(map(len, distinct))) > 1:
        return None
    for dtype in map(np.dtype, ("<f4", "<f8", "<i8", "<i4", "u1")):
        if len(distinct) > 1 and size > dtype.itemsize and not size % dtype.itemsize:
            flags = np.frombuffer(data, dtype).reshape(len(distinct), -1)
            if np.isin(flags, (0, 1)).all() and (flags.sum(1) == 1).all():
                return flags
    scalar = wide_type(data, size) if size in (4, 8) else {1: "uint8", 2: "int16"}.get(size)
    return None if scalar is None else np.frombuffer(data, scalar)[:, None]
