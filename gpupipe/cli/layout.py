"""The options that say where a data set keeps its images, labels and masks."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Where a data target keeps its parts, if not in the usual places."""

    image: str | None = None
    label: str | None = None
    masks: str | None = None
    root: str | None = None
    shape: str | None = None
    arg: list[str] | None = None

    def allow(self, kind: str, *names: str) -> None:
        """Refuse the options that would do nothing."""
        for name, value in vars(self).items():
            if value not in (None, []) and name not in names:
                raise ValueError(f"--{name} doesn't apply to {kind}. Leave it out.")
