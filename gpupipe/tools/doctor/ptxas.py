"""Which ptxas, CUDA's compiler of kernels, the installed TensorFlow runs."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator

from gpupipe.base.cuda import libraries

_SYSTEM_CUDA = "/usr/local/cuda"
_BUILT_WITH = {(2, 14): "11.8", (2, 15): "12.2", (2, 16): "12.3", (2, 17): "12.3"}
_NEW_SEARCH = (2, 17)


def candidates(tensorflow: str | None) -> Iterator[str]:
    """Every ptxas that this version of TensorFlow would find, in its order."""
    release = _release(tensorflow)
    flag = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    given, path = [f"{root}/bin" for root in flag[-1:]], os.get_exec_path()
    first = [*given, *path] if release >= _NEW_SEARCH else [*path, *given]
    for folder in (*first, *(f"{root}/bin" for root in _usual_roots(release))):
        if found := shutil.which("ptxas", path=folder):
            yield found


def is_passed_over(tensorflow: str | None, version_text: str) -> bool:
    """Whether TensorFlow goes on to the next ptxas, given what `--version` printed for this one."""
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", version_text)
    if found is None or _release(tensorflow) < _NEW_SEARCH:
        return False
    version = tuple(map(int, found.groups()))
    return version < (11, 8) or version == (12, 3, 103)


def _release(tensorflow: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", tensorflow or "")[:2]))


def _usual_roots(release: tuple[int, ...]) -> Iterator[str]:
    if release >= (2, 21) and os.environ.get("CUDA_HOME"):
        yield os.environ["CUDA_HOME"]
    if release in _BUILT_WITH:
        yield f"{_SYSTEM_CUDA}-{_BUILT_WITH[release]}"
    yield _SYSTEM_CUDA
    if release >= (2, 22):
        yield "/opt/cuda"
    if (nvidia := libraries.pip_folder()) is not None:
        yield str(nvidia / "cuda_nvcc")
