"""Running exported programs on JAX's default device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.extend
import numpy as np

from benchmarks.exported import comparing
from benchmarks.exported.folder import HELD, Arrays, Program

jax.config.update("jax_enable_x64", True)  # keys are int64

Call = Callable[[Sequence[jax.Array]], list[jax.Array]]


@dataclass(frozen=True)
class Verdict:
    faults: list[str]
    largest_error: float = 0.0
    tied_pixels: int = 0


def compiled(program: Program) -> Call:
    device, options = jax.devices()[0], jax.extend.backend.get_compile_options(1, 1)
    return device.client.compile_and_load(program.text, [device], options).execute


def check(program: Program) -> Verdict:
    inputs = [
        jax.device_put(comparing.repeated(program.given[name], shape[0]))
        for name, (shape, _) in program.inputs.items()
    ]
    expected = program.expected
    if "key" in program.given and (rows := program.inputs["key"][0][0]) > len(program.given["key"]):
        expected = {name: comparing.repeated(value, rows) for name, value in expected.items()}
    return _verdict(program, inputs, expected)


def check_large_store(program: Program, most_bytes: float) -> tuple[Verdict, dict[str, int]]:
    """A store's gather again, with its rows repeated on the device to past 2³¹ elements.

    It stops at `most_bytes`. Returns also the size reached.
    """
    [name] = (name for name in program.inputs if name.startswith(HELD))
    table, asked = program.given[name], program.given["rows"]
    period = len(table)
    copies = max(min(int(most_bytes // table.nbytes), math.ceil(1.1 * 2**31 / table.size)), 1)
    count = copies * period
    # The same rows as were asked for, from copies spread up to the last. Among them are the first
    # copies past each place where 32 bits run out.
    limits = (2**31 // table.nbytes, 2**32 // table.nbytes, 2**31 // table.size)
    past = [limit + 1 for limit in limits if limit + 1 < copies]
    chosen = np.r_[np.linspace(copies - 1, 0, len(asked) - len(past)), past].astype(asked.dtype)
    rows = chosen * period + asked
    large = jax.jit(lambda it: jax.numpy.tile(it, [copies] + [1] * (it.ndim - 1)))(table)
    # Exporting a store of this size would take as much memory, so the program's types are widened.
    widened = replace(program, text=program.text.replace(f"<{period}x", f"<{count}x"))
    verdict = _verdict(widened, [jax.device_put(rows), large], program.expected)
    return verdict, {"bytes": large.nbytes, "elements": large.size}


def _verdict(program: Program, inputs: Sequence[jax.Array], expected: Arrays) -> Verdict:
    try:
        values = [np.asarray(value) for value in compiled(program)(inputs)]
    except jax.errors.JaxRuntimeError as error:
        return Verdict([f"did not run: {str(error)[:300]}"])
    result = dict(zip(program.outputs, values, strict=True))
    if faults := comparing.faults(result, expected, program.tolerance):
        return Verdict(faults)
    return Verdict(
        [], comparing.largest_error(result, expected), comparing.tied_pixels(result, expected)
    )
