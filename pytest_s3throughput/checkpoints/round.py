"""A round: one save and one load, checked against the state and against the store."""

from __future__ import annotations

import gc
import socket
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from ..backends.scratch_area import ScratchArea, Version
from ..findings.requests import as_requests
from ..hooks import agent
from ..hooks.devices import wait_for_devices
from ..hooks.sources import SourceFiles
from ..hooks.tap import WRITES, Sent, Upload
from ..hooks.torch_internals import never_free_in_children
from ..meter.figures import contention_in
from ..meter.monitor import Activity, Monitor
from ..meter.probes import Peak, memory_in_use
from ..meter.recording import EpochRecord, combined
from ..meter.watchdog import Stalled
from ..profiler.hotspots import Profile
from ..profiler.inspector import Inspection, Inspector, profile_of
from ..results import metrics as pooling
from ..results.errors import CheckpointError, SettingError
from ..results.labels import CacheState
from ..results.metrics import Figures
from ..results.redaction import redact
from ..results.result import Rank
from ..results.traffic import Traffic
from ..results.units import format_size, plural
from . import calls
from .calls import raising_for_threads
from .methods import Method
from .state import Fingerprints, LaterStep, described

# One save or load on all ranks at once: watched, timed, and with one outcome for all.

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


_LEAST_FETCHED = 0.25
"""Of what was stored, which may be compressed, or hold a second copy."""
_RETURN_IT = "return its future or its thread"


@dataclass
class Checkpointer:
    """What the rounds of one measurement share."""

    state: object
    method: Method
    new_uri: Callable[[], str]
    allow: Callable[[int], None]
    """May refuse to save and load that many bytes, by raising."""
    _written: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        never_free_in_children(self)

    def begin(self, phases: Phases) -> tuple[Fingerprints, dict[str, Version]]:
        """Clears the last round away. Returns the state as it is, and the area's objects."""
        saved = Fingerprints(self.state)
        if not len(saved):
            raise SettingError("the state is empty")
        size = sum(phases.gather(saved.size))
        if phases.rank == 0:
            self.allow(size)
            if self._written:
                phases.area.delete(self._written)
        self._written = set()
        phases.gather(None)
        return saved, phases.area.objects()

    def end(self, phases: Phases, earlier: dict[str, Version]) -> dict[str, Version]:
        found = phases.area.objects()
        self._written = found.keys() - earlier.keys()
        return found

    def round(self, phases: Phases) -> EpochRecord:
        (saved, earlier), uri, later = self.begin(phases), self.new_uri(), LaterStep(self.state)
        clock, method, loaded = phases.monitor.clock, self.method, []
        blocked = durable = 0.0

        def save(start: float) -> None:
            nonlocal blocked, durable
            pending = calls.begin_save(method.save, self.state, uri)
            blocked = durable = clock() - start
            later.take()
            if pending is not None:
                calls.wait_for(pending)
                durable = clock() - start

        try:
            method.renew()
            saving = replace(phases.run("save", save), seconds=durable)
            stored = phases.area.objects()
            size = sum(one.size for name, one in stored.items() if earlier.get(name) != one)
            if not size:
                raise CheckpointError(
                    f"the save had stored nothing under {phases.area.location.uri} when it "
                    f"returned; write to its uri, and if that runs in the background, {_RETURN_IT}"
                )
            method.renew()
            loading = phases.run(
                "load", lambda _: loaded.append(calls.load_state(method.load, uri)), _hint(later)
            )
            kept = min(max(0, memory_in_use() - loading.own_memory), saved.size)
            problems = phases.gather(_problem(saved, loaded.pop(), later))
        finally:
            later.undo()
        if late := [
            name for name, one in self.end(phases, earlier).items() if stored.get(name) != one
        ]:
            raise CheckpointError(
                f"{late[0]!r} was written after the save had returned, so its time would be too "
                f"short; {_RETURN_IT}"
            )
        for rank, problem in enumerate(problems):
            if problem:
                raise CheckpointError(f"on rank {rank}, " * bool(problems[1:]) + problem)
        figures = _figures(saving, loading, blocked, saved.size, size, kept)
        return _record(phases, figures, saving, loading, method)


def _hint(later: LaterStep) -> str:
    """For a load that finds its checkpoint by the live state, which a restart would not have."""
    name = next(iter(later.counters), None)
    return f". By then {name!r} had gone up by one, as in training." * bool(name)


def _problem(saved: Fingerprints, loaded: object, later: LaterStep) -> str | None:
    if loaded is None:
        return "load returned None; it must return the state, so that it can be checked"
    if not (differences := saved.differences(Fingerprints(loaded))):
        return None
    changed = {
        name: is_own for name, is_own in later.shows_in(loaded).items() if name in differences
    }
    if untouched := [name for name, is_own in changed.items() if is_own]:
        found = described(dict.fromkeys(untouched, "is the state's own, with later values"))
        return f"the load did not bring the saved values back: {found}"
    if changed:
        found = described(dict.fromkeys(changed, "has values from after save returned"))
        return (
            f"a later training step leaked into the checkpoint: {found}. "
            "Copy the state before save returns."
        )
    return f"what was loaded is not what was saved: {described(differences)}"


def _figures(
    save: Phase, load: Phase, blocked: float, used: int, stored: int, kept: int
) -> Figures:
    """`kept` is the memory that the loaded state itself takes."""
    seconds, traffic = max(save.seconds + load.seconds, 1e-9), save.traffic + load.traffic
    longer = max(save, load, key=lambda phase: phase.seconds)
    return Figures(
        samples=1,
        seconds=seconds,
        samples_per_second=1 / seconds,
        data_wait=0.0,
        time_to_first_batch=0.0,
        blocked_seconds=blocked,
        save_seconds=save.seconds,
        load_seconds=load.seconds,
        bytes_stored=stored,
        bytes_delivered=used,
        bytes_fetched=load.traffic.bytes_fetched,
        requests=dict(traffic.requests),
        faults=dict(traffic.faults),
        extra_memory=max(save.rise, load.rise - kept, 0),
        peak_memory=max(one.memory + one.rise for one in (save, load)) or None,
        save_cpu_seconds=save.cpu_seconds,
        load_cpu_seconds=load.cpu_seconds,
        save_store_seconds=save.traffic.seconds or None,
        load_store_seconds=load.traffic.seconds or None,
        cpu_utilization=min(1.0, (save.cpu_seconds + load.cpu_seconds) / seconds / save.cores),
        cpu_taken_by_test=longer.contention[0],
        cpu_taken_by_others=longer.contention[1],
        cpu_wait=longer.contention[2],
    )


def _record(phases: Phases, own: Figures, save: Phase, load: Phase, method: Method) -> EpochRecord:
    profile = None
    if save.profile and load.profile:
        both = save.profile + load.profile
        profile = Profile(Counter(both.seconds), 1, both.core_wait)
    record = EpochRecord(own, own, (), [], method.settings, "none", None, save.cores)
    record = replace(record, profile=profile)
    everyone = phases.gather((socket.gethostname(), save.uploaded, record))
    if phases.monitor.ranks:
        parts = [part for *_, part in everyone]
        slowest = max(part.figures.seconds for part in parts)
        ranks = (
            _rank(n, host, part.figures, slowest) for n, (host, _, part) in enumerate(everyone)
        )
        record = combined(record, parts, tuple(ranks))
    uploaded = None if save.is_counted else sum(size for _, size, _ in everyone)
    figures = _checked(record.figures, uploaded)
    log = as_requests([*save.log, *load.log], save.began)
    return replace(record, figures=figures, whole=figures, request_log=log)


def _rank(rank: int, host: str, own: Figures, slowest: float) -> Rank:
    times = own.blocked_seconds, own.save_seconds, own.load_seconds
    return Rank(rank, host, 1, own.samples_per_second, 0.0, own.seconds / slowest, None, *times)


def _checked(figures: Figures, uploaded: int | None) -> Figures:
    """Over all ranks. `uploaded` are botocore's bytes, where the store counts none itself."""
    stored, used = figures.bytes_stored or 0, figures.bytes_delivered or 0
    least, fetched = _LEAST_FETCHED * min(stored, used or stored), figures.bytes_fetched or 0
    if uploaded is None and fetched < least:
        raise CheckpointError(
            f"the load fetched only {format_size(fetched)} of the {format_size(stored)} in the "
            "store, so it came from a local copy, or is lazy; read all of it from its uri"
        )
    if uploaded is not None and min(uploaded, fetched) < least:  # another client carried the data
        figures = replace(figures, requests=None, bytes_fetched=None)
    save, load = (max(one or 0, 1e-9) for one in (figures.save_seconds, figures.load_seconds))
    loaded = min(used, figures.bytes_fetched or stored * figures.samples)
    figures = replace(
        figures,
        samples=1,
        seconds=save + load,
        samples_per_second=1 / (save + load),
        save_bytes_per_second=stored / save,
        load_bytes_per_second=loaded / load,
        cache=CacheState.COLD if figures.bytes_fetched else CacheState.UNKNOWN,
    )
    return pooling.with_ratios(figures)


# Cuts a save off at several points, and checks that a whole checkpoint is still there.


def check_interruptions(checkpointer: Checkpointer, phases: Phases) -> None:
    """A change is an object that appears or goes. Between two of them, nothing can be seen."""
    changes = _Trial(checkpointer, phases).run(None)
    for cut in sorted({0, 1, changes // 2, changes - 2, changes - 1}):
        if 0 <= cut < changes:
            _Trial(checkpointer, phases).run(cut)


class _Trial:
    """Saves the state, and then to the same uri the state of a later step."""

    def __init__(self, checkpointer: Checkpointer, phases: Phases) -> None:
        self._checkpointer, self._phases = checkpointer, phases
        self._state, self._method = checkpointer.state, checkpointer.method
        self._uri = checkpointer.new_uri()

    def _save(self, _: float) -> None:
        calls.wait_for(calls.begin_save(self._method.save, self._state, self._uri))

    def run(self, cut: int | None) -> int:
        """Returns the changes that the second save tried to make."""
        phases, later = self._phases, LaterStep(self._state)
        previous, earlier = self._checkpointer.begin(phases)
        self._method.renew()
        phases.run("save", self._save)
        try:
            later.take()
            following = Fingerprints(self._state)
            phases.area.cut_after(cut)
            try:
                second = phases.attempt("second save to one uri", self._save)
            finally:
                changes = max(phases.gather(phases.area.cut_after(None)))
            if second.failure and (cut is None or second.failure.is_stall):
                raise CheckpointError(second.failure.text)
            if cut is not None and (problem := self._problem(previous, following)):
                raise CheckpointError(
                    f"a save that is cut off after {plural(cut, 'change')}{_last(second)} destroys "
                    f"the previous checkpoint: {problem}. Write each under a new name, and point "
                    "to it last."
                )
        finally:
            later.undo()
        self._checkpointer.end(phases, earlier)
        return changes

    def _problem(self, previous: Fingerprints, following: Fingerprints) -> str | None:
        """Either will do, since the cut may have come after the save was whole."""
        loaded, method = [], self._method
        method.renew()
        failure = self._phases.attempt(
            "load", lambda _: loaded.append(Fingerprints(calls.load_state(method.load, self._uri)))
        ).failure
        if failure:
            return failure.text
        own = [one.differences(loaded[0]) for one in (previous, following)]
        old, new = zip(*self._phases.gather(own), strict=True)
        if not (any(old) and any(new)):
            return None
        return f"what loads is neither it nor the new one; {described(next(filter(None, old)))}"


def _last(save: Phase) -> str:
    refused = [one for one in save.log if one.operation in WRITES and one.status == 403]
    return f", before it could write {refused[0].key.rpartition('/')[2]!r}," if refused else ""
