"""The `from_*` functions, which start a pipeline."""

import os

Path = str | os.PathLike[str]
