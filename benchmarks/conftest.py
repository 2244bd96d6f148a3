"""Races between contenders that take turns in one run, and the table of their ratios."""

import os
import statistics
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest

import gpupipe as gp
from gpupipe.tuning.measure import steady_rate

ROUNDS = 3
_lines = []


@pytest.fixture(scope="session")
def photos():
    """A folder of JPEGs for each class: yours in GPUPIPE_BENCH_DATA, or the built-in sample."""
    return Path(os.environ.get("GPUPIPE_BENCH_DATA") or gp.sample_folder())


@pytest.fixture
def race(benchmark, request):
    """Time contenders, each a function that makes an endless stream of batches.

    Gives the median images a second of each. A stream is made anew for each turn, so that no idle
    one fills a buffer on another's time.
    """

    def run(contenders, seconds=2.0):
        rates = {name: [] for name in contenders}

        def one_round():
            for name, stream in contenders.items():
                rates[name].append(steady_rate(stream(), seconds))

        benchmark.pedantic(one_round, rounds=ROUNDS)
        benchmark.extra_info["images_per_second"] = rates
        _lines.append(request.node.name)
        for name, each in rates.items():
            spread = f"{min(each):,.0f} to {max(each):,.0f}"
            _lines.append(f"  {name:<44}{statistics.median(each):>9,.0f} a second ({spread})")
        return {name: statistics.median(each) for name, each in rates.items()}

    return run


@pytest.fixture
def targets(benchmark):
    """Record `{what: (ratio, least)}`, then fail on those that are short."""

    def check(ratios):
        benchmark.extra_info["targets"] = ratios
        for what, (ratio, least) in ratios.items():
            verdict = "met" if ratio >= least else "SHORT"
            _lines.append(f"  {what:<44}{ratio:>9.2f} times (target {least}: {verdict})")
        assert not [what for what, (ratio, least) in ratios.items() if ratio < least]

    return check


@pytest.fixture
def report():
    return _lines.append


def pytest_terminal_summary(terminalreporter):
    if _lines:
        terminalreporter.section("images a second, and ratios")
        terminalreporter.write_line("\n".join(_lines))
