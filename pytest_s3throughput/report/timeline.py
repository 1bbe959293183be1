"""What `s3throughput history` found, as plain data for the terminal, the JSON and the page."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    commit: str
    subject: str
    relative_rate: float | None
    """Its rate over that of the first commit that ran, or None if it was not measured."""
    skipped: str | None
    """Why it cannot run, if it was tried in vain."""


@dataclass(frozen=True)
class Entry:
    """A change, which came after the commit `before`, up to and including `commit`."""

    kind: str
    before: str
    commit: str
    direction: str | None
    ratio: float | None
    place: str
    size: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.size}; {self.cause}"


@dataclass(frozen=True)
class Timeline:
    """The history of one measurement."""

    name: str
    commits: list[Point]
    changes: list[Entry]
    doubts: list[Entry]
    notes: list[str]
    stand_ins: str
    is_finished: bool
