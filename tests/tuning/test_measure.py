"""The timer, on a clock that the batches themselves move."""

import itertools
import types

import numpy as np
import pytest

from gpupipe.tuning import measure
from gpupipe.tuning.measure import steady_rate

BATCH = {"image": np.zeros((10, 1))}


@pytest.fixture
def arriving(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def batches(waits, batch=BATCH, at_the_end=0.0):
        for wait in waits:
            clock.now += wait
            yield batch
        clock.now += at_the_end

    batches.clock = clock
    return batches


def then_steady(*waits):
    return itertools.chain(waits, itertools.repeat(0.01))


@pytest.mark.parametrize(
    "start",
    [[], [30.0], [1.0, *[0.05] * 4], [1.0, *[0.0] * 500], [1.0, *[0.002] * 250]],
    ids=["steady", "compile", "warm-up", "full buffer", "slowly draining buffer"],
)
def test_the_start_is_kept_out(arriving, start):
    assert steady_rate(arriving(then_steady(*start)), 1) == pytest.approx(1000)


def test_bursts_are_counted_whole(arriving):
    assert steady_rate(arriving(itertools.cycle([0.16, *[0.0] * 15])), 1) == pytest.approx(1000)


def test_it_takes_the_time_asked_for(arriving):
    steady_rate(arriving(then_steady()), 2)
    assert arriving.clock.now == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("count", [2, 40, 80])
def test_a_stall_at_the_end_of_a_stream_is_kept_out(arriving, count):
    assert steady_rate(arriving([0.01] * count, at_the_end=1.28), 1) == pytest.approx(1000)


@pytest.mark.parametrize("batch", [{"index": range(10)}, (BATCH["image"], None), BATCH["image"]])
def test_batches_of_other_forms(arriving, batch):
    assert steady_rate(arriving(then_steady(), batch), 1) == pytest.approx(1000)


def test_one_batch_is_too_few():
    with pytest.raises(ValueError, match="at least two batches"):
        steady_rate([BATCH], 1)
