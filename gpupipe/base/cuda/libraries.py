"""Where CUDA's libraries are: those that pip installed, and those that this process has loaded."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
from pathlib import Path

# In the order in which TensorFlow loads them, which decides whether cuDNN 8 survives its own load.
_CUBLAS_AND_CUDNN = ("libcublas.so.11", "libcublas.so.12", "libcudnn.so.8", "libcudnn.so.9")
_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_size_t), ("path", ctypes.c_char_p))


def pip_folder() -> Path | None:
    """The folder of NVIDIA's packages. TensorFlow looks only in the one beside its own."""
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parents[1] / "nvidia"
    return folder if folder.is_dir() else None


def installed() -> list[Path]:
    """The cuBLAS and the cuDNN that pip installed for TensorFlow."""
    folder = pip_folder()
    if folder is None:
        return []
    return [path for name in _CUBLAS_AND_CUDNN for path in folder.glob(f"cu*/lib/{name}")]


def loaded() -> list[Path]:
    """The cuBLAS and the cuDNN in this process. TensorFlow loads both when it finds a card."""
    paths = []
    for name in _CUBLAS_AND_CUDNN:
        if (library := if_loaded(name)) is not None:
            # /proc/self/maps would resolve links, but a library seeks its parts beside the link.
            entry = ctypes.POINTER(_LinkMap)()
            handle = ctypes.c_void_p(library._handle)  # noqa: SLF001
            if ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(entry)) == 0:
                paths.append(Path(os.path.abspath(os.fsdecode(entry.contents.path))))
    return paths


def if_loaded(name: str) -> ctypes.CDLL | None:
    """A library that is in this process already. Asking loads nothing."""
    if sys.platform != "linux":
        return None
    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
