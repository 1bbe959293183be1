"""What a comparison found, as data. `wording` turns it into sentences."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..results.labels import Verdict
from ..results.metrics import Metric
from ..results.result import Difference, Result
from .policy import Standing
from .statistics import Decision

MainFigures = dict[str, list[float | None]]
"""The baseline's and the candidate's value of each main figure, by name."""

# The names that `Comparison.decided_by` has beside those of the metrics.
WHOLE_EPOCH = "seconds"
SETUP = "setup_seconds"
START = "start_seconds"
"""The time from a script's launch to its first batch."""
COLD_RATE = "cold_samples_per_second"
WARM_RATE = "warm_samples_per_second"


class Against(Enum):
    """What a candidate is compared with."""

    SAVED_RUN = auto()
    REVISION = auto()
    """Another revision, which runs in turn with the candidate."""
    LOADER = auto()
    """Another loader of the same test, which runs in turn with the candidate."""


class Speed(Enum):
    """The ways in which a rate is measured. `max_regression` gates each that both sides have."""

    STEADY = auto()
    WHOLE_EPOCH = auto()
    COLD_ROUND = auto()
    WARM_ROUNDS = auto()
    SAVE = auto()
    LOAD = auto()
    RETURN_OF_SAVE = auto()
    SAVE_AND_LOAD = auto()


class Span(Enum):
    """A time that `max_regression` gates beside the rates."""

    START = auto()
    """From a script's launch to its first batch."""


class Ruling(NamedTuple):
    """The statistical rule's decision on one figure, and what it rests on."""

    subject: Speed | Span | Metric
    decision: Decision
    rounds: int = 0
    pairs_of_slices: int | None = None
    value: float | None = None
    """The candidate's median, if whole rounds or launches were ruled on."""
    glimpses: int = 0
    """The pairs of short rounds, beside the whole `rounds`."""


class Growth(NamedTuple):
    """A count that has grown."""

    metric: Metric
    before: float
    after: float


class Unmeasured(NamedTuple):
    """A metric that has a tolerance, and that one side lacks."""

    metric: Metric


class Ungated(NamedTuple):
    """A metric that has no tolerance, and has grown a lot."""

    metric: Metric


class Note(Enum):
    """A fact that needs no figures beyond those of the two results."""

    SPEED_NOT_JUDGED_ON_MOTO = auto()
    COUNTS_AS_BEFORE = auto()
    COUNTS_NOT_GATED = auto()
    MEMORY_MAY_HIDE_GROWTH = auto()
    ONE_COLD_ROUND = auto()
    SHORT_BASELINE = auto()
    FEWER_SAMPLES = auto()
    NO_COMMON_COUNT = auto()
    OTHER_BUFFER = auto()
    ONLY_THE_START = auto()


class BeforeAndAfter(NamedTuple):
    before: float | None
    after: float | None


class WorseBaseline(NamedTuple):
    """The machine was worse under the baseline than now. What was no worse is None."""

    load: BeforeAndAfter | None
    """The share of the cores that other processes took."""
    reference: BeforeAndAfter | None
    """The seconds that a fixed workload took."""


class LostHeadroom(NamedTuple):
    """The loader is slower, and its step hides that."""

    before: float
    after: float
    """The rate that the loader could deliver, as a multiple of what the step takes."""
    cpu_seconds_per_sample: BeforeAndAfter


class SlowerSetup(NamedTuple):
    """The test function takes longer to reach its loop, or makes more requests on the way."""

    seconds: BeforeAndAfter
    requests: BeforeAndAfter


class BusyWhileSaving(NamedTuple):
    """Other processes held up a run that is about to become a baseline."""

    load: float | None


Fact = Ruling | Growth | Unmeasured | Ungated | Note | WorseBaseline


class Blame(Enum):
    """How far a worse machine accounts for a loss."""

    CANNOT_EXPLAIN = auto()
    CODE_COMPUTES_MORE = auto()
    ROUNDS_LEFT_OUT = auto()
    MAY_BE_THE_CAUSE = auto()


@dataclass(frozen=True)
class WorseMachine:
    """The machine is worse than under the baseline. The figures are as in `WorseBaseline`."""

    blame: Blame
    load: BeforeAndAfter | None
    reference: BeforeAndAfter | None
    busy_rounds: int
    rounds: int
    cpu_growth: float | None = None


class Absence(Enum):
    """Why a test has no saved baseline."""

    NOT_REQUESTED = auto()
    NO_SAVED_RUN = auto()
    ALL_REGRESSED = auto()
    NO_SUCH_TEST = auto()


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Everything that a comparison found."""

    before: Result
    after: Result
    against: Against
    verdict: Verdict
    figures: MainFigures
    standing: Standing = Standing.FINAL
    reasons: tuple[Fact, ...] = ()
    """In the order in which they are told, with the decisive one first."""
    warnings: tuple[Fact, ...] = ()
    growths: tuple[Growth, ...] = ()
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    tolerance: float | None = None
    rounds: int = 0
    is_suspect: bool = False
    unit: str | None = None
    """The unit in which the rates were judged, unless that is samples."""
    differences: list[Difference] = field(default_factory=list)
    """What makes the two results incomparable."""
    changed: list[Difference] = field(default_factory=list)
    """The loader's settings that differ, and may be the cause of a change."""
    packages: list[Difference] = field(default_factory=list)
    """The versions of libraries that differ from a saved run's."""
    machine: tuple[WorseMachine, ...] = ()
    origin: str | None = None
    """The name of the saved run that was the baseline."""
    newer_origin: str | None = None
    """The name of a newer saved run, which had too few rounds to take its place."""
