"""What `check` and `bench` do with a hand-written dataset."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpupipe.cli.output import BAD_DATA, FINE, Outcome, working
from gpupipe.tuning.handwritten.diagnosis import CHANGING_THE_DATA, diagnose
from gpupipe.tuning.handwritten.result import listed, verdict
from gpupipe.tuning.handwritten.tuner import tune_dataset
from gpupipe.tuning.running import Limits

_PATIENCE = 20  # seconds, for a dataset that is slow to give its first element


def check(held: Mapping[str, Any]) -> Outcome:
    with working("Looking into the dataset"):
        found = diagnose(held, Limits(time.perf_counter() + _PATIENCE))
    data = {"mistakes": [*map(asdict, found.mistakes)], "notes": found.notes}
    blocks = [verdict(found.mistakes), *listed(found.mistakes), *[""] * bool(found.notes)]
    is_wrong = any(mistake.kind in CHANGING_THE_DATA for mistake in found.mistakes)
    return Outcome(data, [*blocks, *found.notes], BAD_DATA if is_wrong else FINE)


def bench(held: Mapping[str, Any], seconds: float) -> Outcome:
    with working("Timing each stage"):
        deadline = time.perf_counter() + max(seconds, _PATIENCE)
        result = tune_dataset(held, None, deadline, only_timing=seconds)
    keys = ("images_per_second", "stages", "bottleneck", "mistakes", "notes")
    return Outcome({key: result.as_json()[key] for key in keys}, [str(result)])
