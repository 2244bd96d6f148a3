"""A loader's position as JSON-ready data, and the check that it still applies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from gpupipe.plan import identity, migrations
from gpupipe.plan.epoch import Position
from gpupipe.plan.plan import Plan

FORMAT, VERSION = "gpupipe-loader-state", 1


class StateFormat:
    """Writes and reads the states of one plan. Making one hashes the source's table."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._digests = {"identity": identity.of_state(plan), "details": identity.details(plan)}

    def encode(self, position: Position, buffer: int | None) -> dict[str, Any]:
        header = {"format": FORMAT, "version": VERSION}
        digests = {key: dict(parts) for key, parts in self._digests.items()}
        return {**header, **asdict(position), "shuffle_buffer": buffer, **digests}

    def decode(self, state: Any) -> tuple[Position, int | None]:
        """The position, and the size of the shuffle buffer that it was reached with."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError(f"restore() takes the dict that state() gave, but got {state!r:.80}.")
        if state.get("version") != VERSION:
            raise ValueError(
                f"The state has version {state.get('version')!r}, and this gpupipe reads version "
                f"{VERSION}. Upgrade gpupipe."
            )
        state = migrations.upgraded_state(state, self._plan, self._digests)
        numbers: list[Any] = [state.get(each.name) for each in fields(Position)]
        buffer = state.get("shuffle_buffer")
        counts = numbers if buffer is None else [*numbers, buffer]
        whole = all(type(n) is int and 0 <= n < 2**63 for n in counts) and buffer != 0
        if not whole or not all(isinstance(state.get(key), Mapping) for key in self._digests):
            raise ValueError("The state is damaged. Restore an earlier one, or start a new epoch.")
        changed = {
            name: None
            for key, parts in self._digests.items()
            for name, digest in parts.items()
            if state[key].get(name) != digest
        }
        if changed:
            raise ValueError(
                f"The state is from a different pipeline. What has changed: {', '.join(changed)}. "
                f"Build the loader as it was, or start afresh from loader.epoch({numbers[0]})."
                + migrations.upgrade_steps(changed, self._plan)
            )
        return Position(*numbers), buffer
