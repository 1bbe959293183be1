"""A training command as a side of the measuring loop, at the working tree and at the base."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..against.between import Between
from ..against.checkout import Revision
from ..against.sides import Leader
from ..gate.policy import Budget
from ..meter.measurement import Measurement
from ..meter.options import ReadingOptions, parse_options
from ..meter.recording import BASE, CANDIDATE, EpochRecord, Purpose, Recording, Sources, Turn
from ..meter.session import MeterSession
from ..results.errors import SettingError, ThroughputError
from ..results.result import Difference, Result
from ..results.units import plural
from .launch import Command, Launch, NotMeasured

_SECONDS_TO_SET_UP = 600.0
"""Without a budget, a script gets this long to reach its loader."""
# A round reads for the first of these times, and goes on until its rate is steady or the second is
# up. Beside a base, the slices decide, and a round only has to give the counts and the findings.
_ROUND_ALONE = (5.0, 30.0)
_ROUND_BESIDE_BASE = (1.5, 4.0)


def reading_options(session: MeterSession, given: Mapping[str, object]) -> ReadingOptions:
    session.refresh()
    is_only_compared = session.gate.has_other_process and not session.config.thresholds
    seconds, most_seconds = _ROUND_BESIDE_BASE if is_only_compared else _ROUND_ALONE
    if budget := session.gate.budget:  # Each side needs a round, and some slices or a profile.
        most_seconds = max(min(most_seconds, budget.left_for_test / 8), 1.0)
    options = ReadingOptions(
        may_have_tokens=True, seconds=min(seconds, most_seconds), most_seconds=most_seconds
    )
    return replace(options, **parse_options(given))


def measure_script(
    session: MeterSession, command: Command, sources: Sources, name: str | None = None
) -> Result:
    """Measure the command's training loader, and under a `Leader` that of its base too."""
    gate = session.gate
    revision = gate.base.revision if isinstance(gate, Leader) else None
    candidate = gate.candidate if isinstance(gate, Between) else None
    with contextlib.ExitStack() as stack:

        def sides_of(measurement: Measurement) -> dict[str, ScriptSide]:
            sides = {CANDIDATE: ScriptSide(measurement, command, candidate, gate.budget)}
            if revision:
                sides[BASE] = ScriptSide(measurement, command, revision, gate.budget, is_base=True)
            for side in sides.values():
                stack.callback(side.close)
            with ThreadPoolExecutor() as pool:  # Each waits for git, and for its simulator.
                list(pool.map(ScriptSide.prepare, sides.values()))
            if isinstance(gate, Leader) and not candidate:  # These differ from the working tree's.
                gate.base = replace(gate.base, changed_packages=sides[BASE].changed_packages)
            for side in sides.values():
                side.start()
            for side in sides.values():  # One that is still setting up would disturb the other.
                side.wait_until_ready()
            return sides

        stack.callback(session.context.monitor.progress.clear)
        return session.measure_sides({"name": name}, sources, sides_of)


class ScriptSide:
    """What goes wrong on the candidate's side is raised, and on the base's becomes a `problem`."""

    def __init__(
        self,
        measurement: Measurement,
        command: Command,
        revision: Revision | None,
        budget: Budget | None,
        is_base: bool = False,
    ) -> None:
        self._measurement = measurement
        self._command = command
        self._revision = revision
        self._budget = budget
        self._is_base = is_base
        self._launch: Launch | None = None
        self._problem: str | None = None
        self._setup_seconds = 0.0
        self._setup_requests: int | None = None
        self._ranks = 1
        self._warnings: list[str] = []
        self.changed_packages: list[Difference] = []

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except ThroughputError as error:
            if not self._is_base:
                raise
            self._problem = f"in the base, {error}"
            self.close()

    def prepare(self) -> None:
        with self._failures():
            self._launch = self._new_launch()
            self.changed_packages = self._launch.changed_packages

    def _new_launch(self) -> Launch:
        return Launch(self._command, self._revision, self._measurement.context.monitor.progress)

    def start(self) -> None:
        with self._failures():
            if self._launch:
                self._launch.start()

    def wait_until_ready(self) -> None:
        with self._failures():
            if not (launch := self._launch):
                return
            ready = launch.wait_until_ready(self._seconds_to_set_up())
            if ready.foreign_script and self._revision:
                raise SettingError(
                    f"the command runs {ready.foreign_script} and no code of {self._command.root}, "
                    "so both sides would be the same. Run it from the script's own repository"
                )
            self._setup_seconds = launch.setup_seconds
            self._ranks = ready.ranks
            self._warnings = ready.warnings
            if launch.backend:
                self._setup_requests = launch.backend.traffic().requests.total()

    def _seconds_to_set_up(self) -> float:
        return self._budget.left if self._budget else _SECONDS_TO_SET_UP

    def take_turn(self, turn: Turn) -> Recording:
        with self._failures():
            if self._launch and turn.purpose is Purpose.START:
                return self._launch_again(turn)
            if self._launch:
                return self._read(self._launch, turn)
        return Recording(turn, self._measurement.sources, problem=self._problem)

    def _ask(self, launch: Launch, turn: Turn) -> tuple[Recording, str]:
        whose = "the base's" if self._is_base else "the"
        if turn.purpose is not Purpose.PROFILE:  # The command's own options bound each round.
            turn = replace(turn, glimpse=None)
        reply = launch.ask(turn, f"reading {whose} loader, {turn}")
        sources = self._measurement.sources
        return replace(reply.recording, sources=sources, ended_at=time.monotonic()), reply.loader

    def _read(self, launch: Launch, turn: Turn) -> Recording:
        recording, loader = self._ask(launch, turn)
        recording = replace(recording, epochs=(*map(self._with_fixed_count, recording.epochs),))
        if turn != Turn(turn.side):
            return recording
        (epoch,) = recording.epochs
        if self._ranks > 1:
            loader += f", on the first of {plural(self._ranks, 'rank')}"
        warnings = [*recording.sources.warnings, *self._warnings, *launch.notes()]
        if self._command.source and launch.backend and not launch.backend.traffic().bytes_fetched:
            warnings.append(
                f"the script read nothing of {self._command.source.folder.name} from S3"
            )
        return replace(
            recording,
            sources=replace(recording.sources, warnings=tuple(warnings), loader=loader),
            epochs=(self._with_setup(epoch),),
            setup_seconds=self._setup_seconds,
        )

    def _with_setup(self, epoch: EpochRecord) -> EpochRecord:
        changes = {"setup_seconds": self._setup_seconds, "setup_requests": self._setup_requests}
        return _restated(epoch, **changes)

    def _with_fixed_count(self, epoch: EpochRecord) -> EpochRecord:
        """Suggest a number for an unconfirmed count, since no function can be sent to a script."""
        function = epoch.figures.suggested_count
        if not function:
            return epoch
        number = f"{self._command.spell('count')}{epoch.settings.batch_size}"
        warnings = tuple(text.replace(function, number) for text in epoch.warnings)
        return replace(_restated(epoch, suggested_count=number), warnings=warnings)

    def _launch_again(self, turn: Turn) -> Recording:
        """Use a new workspace, since the first launch has left outputs and filled caches."""
        with contextlib.closing(self._new_launch()) as launch:
            launch.start()
            launch.wait_until_ready(_SECONDS_TO_SET_UP)
            recording, _ = self._ask(launch, turn)
        if not recording.epochs:
            raise NotMeasured(recording.problem or "the loader gave no batch")
        return replace(recording, setup_seconds=launch.setup_seconds)

    def close(self) -> None:
        launch = self._launch
        self._launch = None
        if launch:
            launch.close()


def _restated(epoch: EpochRecord, **changes: Any) -> EpochRecord:
    figures = replace(epoch.figures, **changes)
    return replace(epoch, figures=figures, whole=replace(epoch.whole, **changes))
