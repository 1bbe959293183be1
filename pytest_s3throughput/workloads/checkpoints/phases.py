"""One save or load on all ranks at once: watched, timed, and with one outcome for all."""

from __future__ import annotations

import gc
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from ...meter.cuda import wait_for_devices
from ...meter.figures import contention_in
from ...meter.monitor import Activity, Monitor
from ...meter.peak import Peak
from ...meter.watchdog import Stalled
from ...model.errors import CheckpointError
from ...model.traffic import Traffic
from ...model.units import redact
from ...runtime import agent
from ...storage.backends.scratch_area import ScratchArea
from ...storage.tap import Sent, Upload
from ..inspection.inspector import Inspection, Inspector
from ..inspection.profile import profile_of
from ..profiling.hotspots import Profile
from ..profiling.sources import SourceFiles
from .calls import raising_for_threads

T = TypeVar("T")


class Failure(NamedTuple):
    when: float
    rank: int
    text: str
    is_stall: bool = False


@dataclass
class Phase:
    began: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    cores: float = 1.0
    contention: tuple[float | None, float | None, float | None] = (None, None, None)
    own_memory: int = 0
    """This process's, before."""
    memory: int = 0
    """The whole pipeline's, before."""
    rise: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    is_counted: bool = False
    """Whether `traffic` is the store's own count, and not only botocore's."""
    uploaded: int = 0
    """The bytes that botocore sent."""
    log: list[Sent] = field(default_factory=list)
    profile: Profile | None = None
    failure: Failure | None = None
    """The first of any rank."""


@dataclass(frozen=True)
class Phases:
    monitor: Monitor
    area: ScratchArea
    files: SourceFiles
    title: str
    profiles: bool = False
    is_timed: bool = True

    @property
    def rank(self) -> int:
        return self.monitor.ranks.rank if self.monitor.ranks else 0

    def gather(self, value: T) -> list[T]:
        return self.monitor.ranks.gather(value) if self.monitor.ranks else [value]

    def run(self, name: str, work: Callable[[float], None], hint: str = "") -> Phase:
        """`work` is given the time at which it began."""
        if self.is_timed:
            gc.collect()  # or earlier rubbish would cost it time, and lend it memory
        phase = self.attempt(name, work)
        if phase.failure:
            raise CheckpointError(phase.failure.text + hint)
        return phase

    def attempt(self, name: str, work: Callable[[float], None]) -> Phase:
        monitor = self.monitor
        activity = Activity(f"{self.title}, {name}", lambda: None, awaited=f"end of the {name}")
        monitor.begin(activity)
        try:
            phase = self._watched(name, work)
        finally:
            monitor.end(activity)
        if monitor.ranks and (failures := monitor.ranks.gather_failures(phase.failure)):
            phase.failure = min(failures)  # the later ones may only have lost their peer
        return phase

    def _watched(self, name: str, work: Callable[[float], None]) -> Phase:
        instruments, clock = self.monitor.instruments, self.monitor.clock
        wait_for_devices()
        peak, before, channel = Peak(), self.area.traffic(), agent.own_channel()
        self.gather(None)
        instruments.sampler.read_all()
        inspector = channel and Inspector(channel, lambda: None, self.profiles)
        phase, start = Phase(time.monotonic(), own_memory=peak.before), clock()
        try:
            with raising_for_threads():
                work(start)
        except BaseException as error:
            # A distributed checkpoint's own error is no Exception.
            if not (isinstance(error, Exception | Stalled) or hasattr(error, "failures")):
                raise
            text = self._explained(name, error, phase.began)
            phase.failure = Failure(time.time(), self.rank, text, isinstance(error, Stalled))
        finally:
            phase.seconds = clock() - start
            seen = inspector.close(()) if inspector else Inspection()
        instruments.sampler.read_all()
        readings, end = instruments.readings(), clock()
        phase.cores = readings.cores
        phase.cpu_seconds = readings.cpu_seconds.at(end) - readings.cpu_seconds.at(start)
        phase.contention = contention_in(readings.contention, readings.cores, start, end)
        sizes = readings.unshared_memory
        phase.memory = int(max(sizes.within(0, start)[-1:], default=0))
        sampled = max(sizes.within(start, end), default=0) - phase.memory
        phase.rise = max(peak.rise(), int(sampled))
        if self.profiles:
            phase.profile = profile_of(seen, self.files, 1, 1)
        return self._with_requests(phase, before, seen)

    def _with_requests(self, phase: Phase, before: Traffic | None, seen: Inspection) -> Phase:
        if before and (after := self.area.traffic()):
            log = self.area.log(phase.began) or []
            return replace(phase, traffic=after - before, is_counted=True, log=log)
        notes = (*seen.notes, *seen.of_step)
        log = sorted((one for one in notes if isinstance(one, Sent)), key=lambda one: one.start)
        uploaded = sum(one.size for one in notes if isinstance(one, Upload))
        uploaded *= bool(seen.traffic.requests["PUT"])
        traffic = replace(seen.traffic, seconds=0.0)  # botocore's times end with the headers
        return replace(phase, traffic=traffic, uploaded=uploaded, log=log)

    def _explained(self, name: str, error: BaseException, since: float) -> str:
        where = f" on rank {self.rank}" if self.monitor.ranks else ""
        if isinstance(error, Stalled):
            return f"the {name} hung{where}: {error}"
        if failures := getattr(error, "failures", None):
            rank, (error, _) = min(failures.items())
            where = f" on rank {rank}" * bool(where)
        causes = dict.fromkeys(
            f"{type(one).__name__}: {_gist(one)}" for one in (error, _root(error))
        )
        text = f"the {name} failed{where}: {', after '.join(causes)}"
        own = [
            f" ({self.files.name(frame.f_code.co_filename)}:{line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if self.files.is_own(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)
        ]
        log = self.area.log(since) or []
        refused = Counter(
            f"{one.status or 'no reply'} to {one.operation}"
            for one in log
            if not 0 < one.status < 400 and (one.status != 404 or name == "load")
        )
        said = ", ".join(f"{how} ({times}×)" for how, times in refused.most_common(3))
        return redact(text + "".join(own[-1:]) + f"; the store gave {said}" * bool(said))


def _root(error: BaseException) -> BaseException:
    """torch.save hides a failed write behind an error of its own."""
    for _ in range(20):
        error = error.__cause__ or (not error.__suppress_context__ and error.__context__) or error
    return error


def _gist(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]
