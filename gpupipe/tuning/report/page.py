"""A tuning result as one HTML page that needs no other file."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator

from gpupipe.base import machine
from gpupipe.errors import printable
from gpupipe.plan import settings
from gpupipe.plan.shuffle_quality import WELL_MIXED
from gpupipe.tuning import result as words
from gpupipe.tuning.buffers import BufferStudy
from gpupipe.tuning.result import Grid, TuneResult, details_of

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5b6675; --rule: #dde2e8; --page: #fff;
  --plain: #4a7fb5; --marked: #d9531e }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #a0aab8; --rule: #343c48;
  --page: #14181e; --plain: #6ea3d8; --marked: #ff8a50 } }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 54rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin-top: 2.2rem; border-bottom: 1px solid var(--rule) }
p { overflow-wrap: anywhere } .soft { color: var(--soft); font-size: .9rem }
.lead { font-size: 1.2rem }
.plots { display: grid; gap: 1rem 1.5rem; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
.table { overflow-x: auto; margin: .8rem 0 }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid var(--rule) }
tr > :last-child { white-space: nowrap }
tr > :first-child, tr > :last-child { text-align: left }
figure { display: grid; grid-template-columns: auto 1fr auto; gap: .3rem .6rem; margin: .8rem 0;
  align-items: center; font-size: .9rem; text-align: right; font-variant-numeric: tabular-nums }
figcaption { grid-column: 1 / -1; text-align: left; font-weight: 600 }
.bar { height: 1.1rem; background: var(--plain) } .marked { background: var(--marked) }
"""


def render(result: TuneResult) -> str:
    body = _body(result) if result.dataset is None else _body_for_a_dataset(result)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>gpupipe autotune</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _body_for_a_dataset(result: TuneResult) -> Iterator[str]:
    yield "<h1>gpupipe autotune</h1>"
    if result.stages:
        yield _stage_plot(result)
    lines = "\n".join(map(_escaped, str(result).splitlines()))
    yield f'<pre style="white-space: pre-wrap">{lines}</pre>'


def _body(result: TuneResult) -> Iterator[str]:
    details = details_of(result)
    yield "<h1>gpupipe autotune</h1>"
    hardware = f"{details.device}; {machine.cores()} cores of {machine.processor()}"
    yield _paragraph(f"{details.target} on {hardware}", "soft")
    yield _paragraph(words.headline(result), "lead")
    yield f"<p><code>{_escaped(words.best_settings(result))}</code></p>"
    yield _paragraph(f"{words.memory_use(details)} {words.noise_note(details)}")
    yield from (_paragraph(note, "soft") for note in (*details.notes, words.outcome(result)))
    if result.stages:
        yield f"<h2>{words.diagnosis(result) or 'Stages'}</h2>"
        yield from (_prose(advice.text) for advice in details.advice)
        yield _stage_plot(result)
    if details.trials:
        yield "<h2>Settings</h2>"
        yield _paragraph(
            "Images a second, ± one standard error, as one setting changes and the others "
            "stay. Orange is the chosen value.",
            "soft",
        )
        yield f'<div class="plots">{"".join(_setting_plots(result))}</div>'
        yield _table(words.trial_table(result))
    if (study := details.study) is not None:
        yield "<h2>Shuffle buffer</h2>"
        yield _prose(study.verdict)
        yield _paragraph(
            "Mixing is the variety of classes in a stretch of the epoch, against a permutation's. "
            f"{WELL_MIXED:.0%} or more counts as good. A stall with ~ is worked out from the "
            "measured reading rate.",
            "soft",
        )
        yield f'<div class="plots">{_mixing_plot(study)}{_table(words.buffer_table(study))}</div>'


def _stage_plot(result: TuneResult) -> str:
    # Rates differ a hundredfold, which at full scale would hide the slow stages that matter.
    full = min(max(result.stages.values()), 6 * min(result.stages.values()))
    bars = (
        _bar(name, rate / full, f"{'▸ ' * (rate > full)}{rate:,.0f}", name == result.bottleneck)
        for name, rate in result.stages.items()
    )
    return _plot("Images a second of each stage alone (▸ marks a bar that is cut short)", bars)


def _setting_plots(result: TuneResult) -> Iterator[str]:
    trials, noise = details_of(result).trials, details_of(result).noise or 0
    for name in settings.TUNABLE:
        origins = [t.varied_from for t in trials if t.varies == name and t.varied_from is not None]
        if not origins:
            continue
        origin = max(reversed(origins), key=origins.count)  # the fullest sweep, or else the latest
        sweep = [
            trials[origin],
            *(t for t in trials if (t.varies, t.varied_from) == (name, origin)),
        ]
        sweep.sort(key=lambda t: value if isinstance(value := t.settings[name], int) else -2)
        rates = [(trial, rate) for trial in sweep if (rate := trial.images_per_second)]
        bars = [
            _bar(
                words.show_value(trial.settings[name]),
                rate / max(rate for _, rate in rates),
                f"{rate:,.0f} ± {trial.error(noise):,.0f}",
                trial.settings[name] == result.best[name],
            )
            for trial, rate in rates
        ]
        yield _plot(name, bars)


def _mixing_plot(study: BufferStudy) -> str:
    chosen = None if study.exact_is_used else study.chosen.size
    bars = (
        _bar(f"{buffer.size:,}", buffer.mixing, f"{buffer.mixing:.0%}", buffer.size == chosen)
        for buffer in study.buffers
        if buffer.mixing is not None
    )
    return _plot("Mixing for each buffer size", bars)


def _plot(title: str, bars: Iterable[str]) -> str:
    rows = "".join(bars)
    return rows and f"<figure><figcaption>{_escaped(title)}</figcaption>{rows}</figure>"


def _bar(label: str, length: float, value: str, marked: bool) -> str:
    """One row of a plot. `length` is a share of the plot's width."""
    bar = f'<div class="bar{" marked" * marked}" style="width: {min(length, 1):.1%}"></div>'
    return f"<span>{_escaped(label)}</span>{bar}<span>{value}</span>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _paragraph(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{_escaped(text)}</p>'


def _prose(text: str) -> str:
    """Our own sentences, which have code between backticks."""
    return re.sub("`(.+?)`", r"<code>\1</code>", _paragraph(text))


def _table(table: Grid) -> str:
    rows = (
        "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in row)
        for row, tag in zip(table, ["th"] + ["td"] * len(table), strict=False)
    )
    return f'<div class="table"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'
