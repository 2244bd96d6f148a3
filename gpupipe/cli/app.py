"""Runs a command, and turns its outcome, warnings and errors into output and an exit code."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

import gpupipe
from gpupipe.cli import autotune, bench, check, compare, doctor, preview, profiles
from gpupipe.cli.options import Json
from gpupipe.cli.output import (
    BAD_DATA,
    BAD_USAGE,
    INTERRUPTED,
    Outcome,
    line,
    show,
    stderr,
    with_flags,
)
from gpupipe.errors import DataError, PipelineWarning

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Rich's help pages would double the time that --help takes.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    bench.bench,
    autotune.autotune,
    check.check,
    compare.compare,
    preview.preview,
    doctor.doctor,
    profiles.profiles,
):
    app.command()(_command)

# Arguments that the library's errors may suggest, but that have no command-line option.
_PYTHON_ADVICE = re.compile(
    r"\b(classes|split|label_sep|max_value|value_range|max_pixels)=|\.labels\("
)
# MemoryError is here because gpupipe raises it for a budget or cache that the user can change.
_USAGE_ERRORS = (ValueError, TypeError, ImportError, OSError, MemoryError)
_IN_USER_CODE = "in user code:"  # how TensorFlow starts an error from a function that it traces


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
    as_json: Json = False,
) -> Outcome | None:
    """Measure, tune, check and preview image input pipelines for TensorFlow."""
    if context.invoked_subcommand is None and not version:
        context.fail("Missing command.")
    return Outcome({"version": gpupipe.__version__}, [f"gpupipe {gpupipe.__version__}"])


def wants_json(arguments: Sequence[str]) -> bool:
    """Read before parsing, so that a mistake in the arguments is reported as JSON too."""
    return "--json" in arguments and {"-h", "--help"}.isdisjoint(arguments)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    as_json = wants_json(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    aside = contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()
    with _shown_warnings() as warned, aside:
        outcome = _outcome(list(arguments) or ["--help"])
    if as_json:
        print(json.dumps(_plain({**outcome.data, "warnings": warned}), indent=2), flush=True)
    else:
        show(outcome.blocks)
    return outcome.code


def _outcome(arguments: list[str]) -> Outcome:
    try:
        result = typer.main.get_command(app).main(arguments, "gpupipe", standalone_mode=False)
    except Exception as error:
        return _failure(error, arguments[0])
    if result == INTERRUPTED:
        return _error("interrupted", INTERRUPTED)
    return result if isinstance(result, Outcome) else Outcome({}, [])  # help has been printed


def _failure(error: Exception, command: str) -> Outcome:
    if os.environ.get("GPUPIPE_TRACEBACK"):
        traceback.print_exception(error)
    if hasattr(error, "format_message"):  # Typer's usage errors have no public class in common.
        path = getattr(getattr(error, "ctx", None), "command_path", "gpupipe")
        message = error.format_message()
        quote = "Put quotes around a shard pattern. " * ("extra argument" in message)
        return _error(message, BAD_USAGE, f"{quote}`{path} --help` lists the options.")
    if isinstance(error, DataError):
        is_a_file = not re.fullmatch(r".*\.py:\d+|stage \d+|old|new", error.path)
        hint = "`gpupipe check` lists every bad sample." * (command != "check" and is_a_file)
        return _error(str(error), BAD_DATA, hint, path=error.path, reason=error.reason)
    if isinstance(error, OSError) and error.filename:
        return _error(f"{error.filename}: {error.strerror}.", BAD_USAGE)
    if isinstance(error, _USAGE_ERRORS) or _IN_USER_CODE in str(error):
        return _error(gist(error) or type(error).__name__, BAD_USAGE)
    if type(error) is RuntimeError:
        return _error(gist(error), BAD_DATA)
    hint = "GPUPIPE_TRACEBACK=1 shows where it happened."
    return _error(f"{type(error).__name__}: {gist(error)}", BAD_DATA, hint)


def gist(error: Exception) -> str:
    """The message on one line. A traceback inside it is cut down to the user's file and line."""
    text = str(error).replace(_IN_USER_CODE, "")
    frame = re.compile(r'^\s*File "(.*)", line (\d+).*(?:\n {8,}.*)?', re.MULTILINE)
    libraries = (*gpupipe.__path__, sysconfig.get_path("purelib"))
    places = [place for place in frame.findall(text) if not place[0].startswith(libraries)]
    place = [f"{file}, line {number}:" for file, number in places[-1:]]
    return " ".join(filter(None, map(str.strip, [*place, *frame.sub("", text).splitlines()])))


def _error(message: str, code: int, hint: str = "", **details: str) -> Outcome:
    if flags := with_flags(message).removeprefix(message).strip():
        hint = flags
    elif _PYTHON_ADVICE.search(message):
        hint = "To pass Python arguments, write the pipeline in a file and give file.py:name."
    show([line("Error:", message, "bold red"), *filter(None, [hint])], stderr)
    return Outcome({"error": message, **details}, [], code)


@contextlib.contextmanager
def _shown_warnings() -> Iterator[list[str]]:
    """Show each warning once, with no source line, and collect them."""
    seen: list[str] = []

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.append(str(message))
            show([line("Warning:", with_flags(str(message)), "bold yellow")], stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", PipelineWarning)
        warnings.showwarning = show_warning
        yield seen


def _plain(value: Any) -> Any:
    """Make `value` valid JSON: paths become text, and NaN and infinity become null."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
