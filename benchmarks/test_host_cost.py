"""What a batch costs the host beside a stand-in GPU that takes no time. A real one is slower."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import stand_in

FLOWERS = Path(__file__).parents[2] / "shared" / "data" / "flowers"
WHY_NOT = stand_in.why_not() or (None if FLOWERS.is_dir() else "../shared/data is absent")
pytestmark = pytest.mark.skipif(WHY_NOT is not None, reason=WHY_NOT or "")


@pytest.fixture
def measured(benchmark, report, tmp_path):
    """Each way has a process of its own, so that none inherits another's threads or heap."""

    def one(way):
        variables = stand_in.environment(tmp_path / "log") | {"STAND_IN_FREE_COPIES": "1"}
        command = [sys.executable, Path(__file__).with_name("host_cost.py"), FLOWERS, way]
        figures = json.loads(subprocess.check_output(command, env=variables))
        report(f"  {way:<28}" + ", ".join(f"{value:,.2f} {k}" for k, value in figures.items()))
        return figures

    def run(*ways):
        figures = benchmark.pedantic(lambda: {way: one(way) for way in ways}, rounds=1)
        benchmark.extra_info["figures"] = figures
        return figures

    return run


def ratios(figures, peer, figure, least):
    """How many times as much the peer takes, for each way, beside the least that it should."""
    return {
        f"{way}: {figure}, {peer}'s over ours": (figures[peer][figure] / figures[way][figure], n)
        for way, n in least.items()
    }


def test_photographs(measured, targets):
    ours = ["no cache", "echo(4)", "quality=90", "memory", "device", "auto"]
    figures = measured("bare", "hand-written", *ours)
    targets(
        ratios(figures, "hand-written", "Python ms", dict.fromkeys(ours, 0.5))
        | ratios(figures, "hand-written", "ms", {"no cache": 1.8, "echo(4)": 3.5, "memory": 15})
        | ratios(figures, "bare", "ms", {"device": 1, "auto": 1})
    )


def test_small_images(measured, targets):
    least = {"small arrays": 6, "small on the device": 15}
    figures = measured("bare", "small hand-written", *least)
    targets(
        ratios(figures, "small hand-written", "Python ms", dict.fromkeys(least, 0.5))
        | ratios(figures, "small hand-written", "ms", least)
        | ratios(figures, "bare", "ms", {"small on the device": 1})
    )


def test_a_training_step(measured, targets):
    ours = ["gp.fit", "gp.fit on the device"]
    targets(ratios(measured("model.fit", *ours), "model.fit", "Python ms", dict.fromkeys(ours, 1)))


@pytest.mark.skipif(stand_in.CARD == stand_in.K80, reason="Keras 2 counts its steps on the GPU")
def test_ten_steps_in_a_call(measured, targets):
    keras, ours = "model.fit, 10 steps a call", "gp.fit, 10 steps a call"
    targets(ratios(measured(keras, ours), keras, "Python ms", {ours: 1}))
