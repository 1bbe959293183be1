"""Serves a folder to a script as its bucket, and keeps the script from any other store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.base import SimulatedBackend
from ..hooks.guard import Guard
from ..simulator.conditions import Faults, Profile


@dataclass(frozen=True)
class Source:
    """A folder that a simulator serves as the root of every bucket."""

    folder: Path
    profile: Profile
    processes: int | None = None
    faults: Faults = field(default_factory=Faults)

    @contextlib.contextmanager
    def served(self, scratch: Path) -> Iterator[tuple[SimulatedBackend, Guard]]:
        """Start a simulator that keeps what is written to it in `scratch`, and yield its guard."""
        backend = SimulatedBackend(
            self.folder, self.profile, is_source=True, processes=self.processes
        )
        try:
            backend.set_faults(self.faults)
            backend.take_writes(scratch)
            backend.server.take_reads()  # This opens the account, before a dataset can download.
            url = backend.server.endpoint_url
            yield backend, Guard(url, str(scratch / "stopped"), redirects=True)
        finally:
            backend.stop()

    @staticmethod
    def pointed_at(
        backend: SimulatedBackend, guard: Guard, variables: Mapping[str, str]
    ) -> dict[str, str]:
        changed = {**variables, **backend.variables(), **guard.variables_for_children(variables)}
        return {name: value for name, value in changed.items() if value is not None}
