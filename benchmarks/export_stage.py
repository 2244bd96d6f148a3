"""Export the device stage as StableHLO, for `run_exported` to check where there is no TensorFlow.

Usage, on the current lane: python -m benchmarks.export_stage FOLDER
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import tensorflow as tf

from benchmarks.exported import folder
from benchmarks.exported.cases import Case, checked_cases, timed_cases
from benchmarks.exported.folder import HELD, Arrays, Program
from gpupipe.base import lanes
from gpupipe.base.tracing import traced
from gpupipe.device.store import DeviceStore
from gpupipe.transforms.base import Batch

_CPU = "/device:CPU:0"


def exported(case: Case) -> Program:
    """The program as a GPU gets it, with its input and the result of the CPU's graph engine."""
    store = DeviceStore(case.stored, _CPU) if case.stored else None

    def on_a_gpu(batch: Batch) -> Batch:
        batch = dict(batch)
        if store:
            batch |= store.gather(batch.pop("rows"))
        return case.stage.run(batch, fused=True, cpu=False) if case.stage else batch

    function = traced(on_a_gpu, jit_compile=True)
    with tf.device(_CPU), mock.patch.object(lanes, "wants_determinism", lambda: case.deterministic):
        batch = {
            name: tf.zeros([case.rows or len(value), *value.shape[1:]], value.dtype)
            for name, value in sorted(case.batch.items())
        }
        concrete = function.get_concrete_function(batch)
        text = function.experimental_get_compiler_ir(batch)(stage="stablehlo")
    held = _held(concrete)
    inputs = {k: (list(v.shape), tf.as_dtype(v.dtype).name) for k, v in (batch | held).items()}
    outputs = sorted(concrete.structured_outputs)
    if case.tolerance is None:
        return Program(case.name, text, inputs, outputs)
    return Program(
        case.name, text, inputs, outputs, case.batch | held, _expected(case), case.tolerance
    )


def _held(concrete: tf.types.experimental.ConcreteFunction) -> Arrays:
    """The tensors and variables that a function captured, which XLA takes after its arguments."""
    variables = {id(variable.handle): variable for variable in concrete.variables}
    return {
        f"{HELD}{number}": variables.get(id(value), value).numpy()
        for number, value in enumerate(concrete.captured_inputs)
    }


def _expected(case: Case) -> Arrays:
    """By another route than the program's: NumPy picks the rows, and no op goes through XLA."""
    batch = dict(case.batch)
    if case.stored:
        rows = batch.pop("rows")
        batch |= {name: value[rows] for name, value in case.stored.items()}
    if case.stage is None:
        return batch
    with tf.device(_CPU):
        tensors = {name: tf.constant(value) for name, value in batch.items()}
        result = case.stage.run(tensors, fused=False, cpu=True)
    return {name: value.numpy() for name, value in result.items()}


def export(path: Path, cases: Iterable[Case]) -> None:
    folder.write(path, map(exported, cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    export(parser.parse_args().folder, [*checked_cases(), *timed_cases()])
