"""The library's own transforms, by their public names."""

from __future__ import annotations

import inspect

from gpupipe.transforms import (
    choice,
    color,
    crops,
    detection,
    distortions,
    filters,
    geometry,
    keep_target,
    mixing,
    output,
    policies,
    scans,
    tone,
)
from gpupipe.transforms.base import Transform

_MODULES = (
    choice,
    color,
    crops,
    detection,
    distortions,
    filters,
    geometry,
    mixing,
    output,
    keep_target,
    policies,
    scans,
    tone,
)

BUILT_IN: dict[str, type[Transform]] = {
    name: each
    for module in _MODULES
    for name, each in vars(module).items()
    if isinstance(each, type) and issubclass(each, Transform)
    if "__dataclass_fields__" in vars(each) and not name.startswith("_")
    if not inspect.isabstract(each)
}
