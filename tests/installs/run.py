"""Makes each documented install in a new environment, and checks it. See `make test-installs`."""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FORMAT_EXTRAS = ("coco", "dicom", "dicom-codecs", "nvml", "tiff")
# The tests that lean most on the dependencies other than TensorFlow.
TESTS_OF_BOUNDS = (
    *("decoding", "show", "sources/detection", "base/test_machine.py"),
    *("cli/test_app.py", "cli/test_inputs.py", "sources/shards/test_tfrecord.py"),
)


@dataclass(frozen=True)
class Environment:
    folder: Path
    uv: str

    def run(self, *command: str | Path) -> str:
        """Run it as a user would who has activated the environment, and no other CUDA's."""
        print("$", shlex.join(str(word).removeprefix(f"{ROOT}/") for word in command), flush=True)
        left_out = ("PYTHONPATH", "LD_LIBRARY_PATH", "XLA_FLAGS")
        variables = {name: value for name, value in os.environ.items() if name not in left_out} | {
            "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "VIRTUAL_ENV": str(self.folder),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }
        done = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
        print(done.stdout, end="", flush=True)
        done.check_returncode()
        return done.stdout


def with_remedies(environment: Environment, *extras: str) -> None:
    """Follow each remedy as gpupipe prints it, and then see that the lane still works."""
    ask = "import sys, gpupipe.errors as e; print(*map(e.install_command, sys.argv[1:]), sep='\\n')"
    for command in environment.run("python", "-I", "-c", ask, *extras).splitlines():
        environment.run(*shlex.split(command), "--quiet")
    environment.run("pip", "check")
    environment.run("python", HERE / "read_formats.py")


def with_cuda(environment: Environment, extra: str) -> None:
    environment.run("pip", "install", f".[{extra}]", "--quiet")
    environment.run("pip", "check")
    environment.run("gpupipe", "doctor", "--fix")
    environment.run("python", HERE / "cuda_libraries.py")


def plain(environment: Environment) -> None:
    environment.run("pip", "install", ".", "--quiet")
    environment.run("gpupipe", "doctor")
    with_remedies(environment, *FORMAT_EXTRAS, "replicas", "notebooks")


def k80(environment: Environment) -> None:
    environment.run("pip", "install", ".[k80]", "--quiet")
    with_remedies(environment, *FORMAT_EXTRAS, "notebooks")


def lowest(environment: Environment) -> None:
    install = (environment.uv, "pip", "install", "--quiet")
    extras = ",".join(("k80", *FORMAT_EXTRAS))
    environment.run(*install, "--resolution", "lowest-direct", "--editable", f".[{extras}]")
    versions = environment.folder / "versions.txt"
    versions.write_text(environment.run(environment.uv, "pip", "freeze", "--exclude-editable"))
    environment.run(*install, "--constraint", versions, "--editable", ".[test]")
    environment.run("python", HERE / "read_formats.py")
    tests = (f"tests/{path}" for path in TESTS_OF_BOUNDS)
    environment.run("pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", *tests)


INSTALLS: dict[str, Callable[[Environment], None]] = {
    "plain": plain,
    "cuda": lambda environment: with_cuda(environment, "cuda"),
    "k80": k80,
    "k80-cuda": lambda environment: with_cuda(environment, "k80-cuda"),
    "lowest": lowest,
}


def passes(name: str, python: str, uv: str) -> bool:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpupipe-install-") as folder:
        environment = Environment(Path(folder), uv)
        try:
            # uv only finds the interpreter. The documented installs use the pip that it ships.
            found = environment.run(uv, "python", "find", "--no-project", "--system", python)
            environment.run(found.strip(), "-m", "venv", folder)
            INSTALLS[name](environment)
        except subprocess.CalledProcessError:
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--uv", "--python", "--k80-python"):
        parser.add_argument(option, required=True)
    parser.add_argument("names", nargs="*", help=f"Some of: {', '.join(INSTALLS)}")
    given = parser.parse_args()
    if unknown := set(given.names) - set(INSTALLS):
        parser.error(f"{', '.join(sorted(unknown))} isn't one of {', '.join(INSTALLS)}")
    uv, names, failed = os.path.abspath(given.uv), given.names or list(INSTALLS), []
    for name in names:
        if not passes(name, given.python if name in ("plain", "cuda") else given.k80_python, uv):
            failed.append(name)
    print("\n" + "".join(f"FAILED {name}\n" for name in failed), end="")
    print(f"{len(names) - len(failed)} passed, {len(failed)} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
