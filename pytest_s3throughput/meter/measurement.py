"""One `run`, `watch` or checkpoint of a test: its recordings so far, and how to make more."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..gate.policy import RoundPolicy
from .context import ReadingContext
from .head_start import Setup, is_under_way
from .measure import TimeLimit
from .recording import CANDIDATE, Purpose, Recording, Sources, Turn, of_side
from .round import Round
from .slicing import Slicer

if TYPE_CHECKING:
    from ..backends.scratch_area import ScratchArea
    from ..clients.base import LocalPaths


@dataclass(frozen=True)
class CheckpointPlace:
    """What the `s3_checkpoint` fixture lends to the meter."""

    area: ScratchArea
    sources: Sources
    client: str
    paths: LocalPaths
    new_uri: Callable[[], str]
    """Gives the URI of another checkpoint, and restarts the store's faults."""
    allow: Callable[[int], None]


@dataclass(eq=False)
class Measurement:
    name: str
    sources: Sources
    limits: RoundPolicy
    time: TimeLimit
    context: ReadingContext
    on_active: Callable[[Measurement], None] = lambda measurement: None
    repeats: bool = True
    """Whether it can run another round without another call of the test function."""
    is_compared: bool = False
    """Whether its figures will be compared with those of another process."""
    has_own_base: bool = False
    """Whether it starts the base revision's side itself, as a script does."""
    side: str = CANDIDATE
    partner: Measurement | None = None
    """The other loader of a `compare()`. The two share their recordings."""
    recordings: list[Recording] = field(default_factory=list)
    waiting_turn: Turn | None = field(default_factory=Turn)
    """The turn that is next, if it has to wait for the user's loop or for the test's next call."""
    open_round: tuple[Turn, Round] | None = None
    """The round that is under way. The user's loops add to it until the test function returns."""
    setup: Setup | None = None
    grows_again: bool | None = None
    """Whether the loader's memory rose in a second pass too, once one has been read to see that."""
    remarks: list[str] = field(default_factory=list)

    def title(self, purpose: object) -> str:
        return f"{self.sources.test.rpartition('::')[2] or 'measuring'}, {purpose}"

    def prepare(self, turn: Turn, loader: object = None) -> None:
        """Collect the garbage of earlier work before the first round, and before a profile.

        If it were freed during the round, it would hide a leak of the same size. A forked worker
        could also inherit a full collection that is nearly due, which takes 0.3 s with torch.
        """
        is_first_round = turn.purpose is Purpose.ROUND and turn.number == 0
        # A started iterator would read ahead during the collection. In a comparison, both do.
        would_get_head_start = is_under_way(loader) and not self.is_compared
        if (is_first_round and not would_get_head_start) or turn.purpose is Purpose.PROFILE:
            gc.collect()

    def new_round(
        self, turn: Turn, raises: bool = True, profiles: bool = False, part: str = ""
    ) -> Round:
        return Round(
            self.context,
            subject=self,
            title=self.title(f"{turn}, {part}" if part else turn),
            raises=raises,
            on_active=lambda: self.on_active(self),
            slicer=Slicer(turn.plan, self.context) if turn.plan else None,
            profiles=profiles,
            setup=self.setup,
        )

    def recording_of(self, turn: Turn, round: Round) -> Recording:
        if round.slicer:  # Its pauses distort the epoch's figures, so only its slices are kept.
            return Recording(turn, self.sources, slice=round.slicer.last_slice)
        ended, still_open = round.so_far()
        error = round.error if turn.purpose is Purpose.ROUND else None
        return Recording(
            turn, self.sources, ended, still_open, is_profiled=round.profiles, error=error
        )

    def close_round(self) -> None:
        """Keep the recording of the open round, whose loops have ended."""
        if self.open_round:
            turn, round = self.open_round
            recording = self.recording_of(turn, round)
            if round.epochs or recording.open_epochs or recording.error:
                self.recordings.append(recording)
            self.open_round = None

    def so_far(self) -> list[Recording]:
        """Return the recordings of both sides, and one of the open round. Any thread may ask."""
        open_round = self.open_round
        recordings = list(self.recordings)
        if open_round:
            turn, round = open_round
            if not turn.plan and all(recording.turn != turn for recording in recordings):
                recordings.append(self.recording_of(turn, round))
        return recordings

    @property
    def error(self) -> Exception | None:
        errors = [recording.error for recording in of_side(self.recordings, self.side)]
        if self.open_round and self.open_round[0].purpose is Purpose.ROUND:
            errors.append(self.open_round[1].error)
        return next(filter(None, errors), None)


def waiting_turns(measurements: Iterable[Measurement]) -> dict[Measurement, Turn]:
    return {waiting: waiting.waiting_turn for waiting in measurements if waiting.waiting_turn}
