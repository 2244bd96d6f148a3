"""Fast image input pipelines for TensorFlow: decode on the CPU, augment on the GPU.

The names in `__all__` and `gpupipe.compat.tfa_image` are public. Every other submodule is private.
"""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi. They load on first use, so that --help needs no TensorFlow.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
