"""What the two sides say to each other. Both run the same copy of this package."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..meter.recording import Recording, Turn
from ..results.labels import Verdict
from ..settings import SessionSettings
from ..simulator.control import Server
from ..staging.case import CaseSpec

OWN_MODEL = "own"
"""Takes the place of a model that is a function, since the base has its own copy of that code."""


@dataclass(frozen=True)
class Greeting:
    """The first message to the base's process."""

    settings: SessionSettings
    parent: int
    folder: Path
    """The temporary folder that holds the checkout."""
    checkout: Path
    tree: Path
    files: list[str]
    """Test files to collect, beside those that the arguments name."""
    is_lent: bool
    """Whether the checkout has been lent today's tests. Then it collects only `files`."""


class Bounds(NamedTuple):
    epochs: int
    batches: int | None
    seconds: float | None


@dataclass(frozen=True)
class Goal:
    """A turn that the candidate asks the base to take."""

    name: str
    """The name of the measurement."""
    turn: Turn
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    """The candidate's bounds for each measurement, so that both sides read equally much."""
    needs_new_call: bool = False
    """Whether the turn must come in another call of the test function, to time its set-up."""
    is_owed: bool = False
    """Whether the base must take this turn even if the budget is spent."""


@dataclass(frozen=True)
class Start:
    """Asks the base to begin a test, and to reach the first goal in it."""

    path: Path
    name: str
    """The node ID after its file."""
    source: str
    """The source of the function, or nothing if it is known to differ."""
    case: CaseSpec
    """The candidate's case, so that both sides have the same data, faults and trainer."""
    goal: Goal
    simulators: Mapping[Path, Server]
    tally: Path | None
    """The file that counts the bytes which the run has read from a real store."""


@dataclass(frozen=True)
class Reply:
    recording: Recording | None = None
    problem: str | None = None
    """Why the base can do no more for this goal."""
    verdict: Verdict = Verdict.INCOMPARABLE
    """The verdict that the problem gives, if the base has measured nothing."""
    lacks_it: bool = False
    """Whether the problem is that the base has no such test, or no such measurement."""
    other_cases: tuple[str, ...] = ()
    """The parameters, in brackets, with which the base has the test that it lacks."""
    other_measurements: tuple[str, ...] = ()
    """The measurements that the base's test has, if it lacks the one that was asked for."""
    remark: str | None = None
    """A warning about which test the base ran."""
    replaced: str | None = None
    """If today's test was lent to the base, the base's own test that it may have replaced."""
    is_over: bool = False
    """Whether the base has left the test."""
    has_changed: bool = False
    """Whether the source of the test function differs from the candidate's."""
    strays: tuple[str, ...] = ()
    """The working tree's modules that the base has run by mistake."""
    is_traced: bool = False


def is_traced() -> bool:
    """Return whether a debugger, a profiler or a coverage tool slows this process down."""
    monitoring = getattr(sys, "monitoring", None)
    has_tool = monitoring and any(map(monitoring.get_tool, range(6)))
    return bool(sys.gettrace() or sys.getprofile() or has_tool)
