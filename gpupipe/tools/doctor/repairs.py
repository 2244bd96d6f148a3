"""The links that NVIDIA's packages lack, which `doctor --fix` makes. It replaces no file."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpupipe.base.cuda import libraries
from gpupipe.errors import on_k80_lane


@dataclass(frozen=True)
class Link:
    path: Path
    target: Path


def missing_links() -> list[Link]:
    nvidia = libraries.pip_folder()
    wanted = [*_nvrtc_links(nvidia), *_ptxas_links(nvidia)] if nvidia else []
    return [link for link in wanted if not os.path.exists(link.path)]


def make(link: Link) -> None:
    """Raises `OSError` if the place is read-only, or belongs to another environment."""
    folder = link.path.parent.resolve()
    homes = [sys.prefix, *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    if not any(folder.is_relative_to(Path(home).resolve()) for home in homes):
        raise OSError("That is outside this Python environment")
    if link.path.is_symlink():  # Its target went in an upgrade.
        link.path.unlink()
    # Relative, so that it survives a move of the environment.
    link.path.symlink_to(os.path.relpath(link.target.parent.resolve() / link.target.name, folder))


def _nvrtc_links(nvidia: Path) -> Iterator[Link]:
    """NVRTC compiles kernels at run time. Its users look for it beside themselves, where it isn't.

    cuDNN 8.7 then ends the process, also if it was cuBLAS that looked, and cuDNN 9.10 does without
    those kernels. NVRTC in turn looks for its builtins beside the link.
    """
    cuda, users = (11, ("cudnn", "cublas")) if on_k80_lane() else (12, ("cudnn",))
    source = nvidia / "cuda_nvrtc" / "lib"
    nvrtc = min(source.glob(f"libnvrtc.so.{cuda}*"), default=None)
    if nvrtc is None:
        return
    files = [nvrtc, *sorted(source.glob(f"libnvrtc-builtins.so.{cuda}*"))]
    targets = {"libnvrtc.so": nvrtc} | {file.name: file for file in files}
    for folder in (nvidia / user / "lib" for user in users):
        if folder.is_dir():
            yield from (Link(folder / name, target) for name, target in targets.items())


def _ptxas_links(nvidia: Path) -> Iterator[Link]:
    """TensorFlow takes a system's ptxas before pip's, though it may have dropped the card.

    An active environment's commands come first on PATH. A system's Python shares that folder with
    everything else, so it gets no link.
    """
    ptxas = nvidia / "cuda_nvcc" / "bin" / "ptxas"
    is_private = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()
    if is_private and ptxas.exists():
        yield Link(Path(sysconfig.get_path("scripts"), "ptxas"), ptxas)
