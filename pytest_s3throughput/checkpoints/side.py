"""`throughput_meter.checkpoint`. A round is one save and one load, which are its two phases.

Each round is checked against the state, and against what the store received and sent.
"""

from __future__ import annotations

import contextlib
import gc
import socket
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from ..backends.scratch_area import ScratchArea, Version
from ..findings.checkpoints import oversized
from ..findings.requests import as_requests
from ..hooks import agent
from ..hooks.devices import wait_for_devices
from ..hooks.sources import SourceFiles
from ..hooks.tap import WRITES, Sent, Upload
from ..hooks.torch_internals import never_free_in_children
from ..meter.figures import CoreShares, contention_in
from ..meter.measurement import CheckpointPlace, Measurement
from ..meter.monitor import Activity, Monitor
from ..meter.probes import Peak, memory_in_use
from ..meter.recording import EpochRecord, Purpose, Turn, combined
from ..meter.session import MeterSession
from ..meter.watchdog import Stalled
from ..profiler.hotspots import Profile
from ..profiler.inspector import Inspection, Inspector, profile_of
from ..results.errors import CheckpointError, SettingError
from ..results.labels import CacheState, Task
from ..results.metrics import Figures, with_ratios
from ..results.redaction import redact
from ..results.result import Rank, Result
from ..results.traffic import Traffic
from ..results.units import format_size, parse_choice, plural
from . import calls
from .methods import METHODS, Method, built_in
from .state import Fingerprints, LaterStep, described

T = TypeVar("T")

_LEAST_FETCHED = 0.25
"""A load fetches at least this share of what was stored, which may hold a second copy."""
_LONGEST_CAUSE = 300
"""Characters. An error may quote a whole tensor."""
_RETURN_IT = "return its future or its thread"
_UNCUT = "no save was cut off, since interrupt= needs the simulator or moto"


def measure_checkpoint(
    session: MeterSession,
    state: object,
    own: tuple[calls.Save | None, calls.Load | None],
    method_name: str | None,
    interrupt: bool,
    given: Mapping[str, object],
) -> Result:
    """Measure the user's `own` save and load, or else a method of the test's client."""
    place = session.checkpoints
    if not place:
        raise SettingError("checkpoint() needs a place to write; add the s3_checkpoint fixture")
    save, load = own
    monitor = session.context.monitor
    with contextlib.ExitStack() as stack:
        if save is None and load is None:
            method_name = parse_choice(method_name or METHODS[0], METHODS, "method")
            rank = monitor.ranks.rank if monitor.ranks else 0
            method = stack.enter_context(built_in(method_name, place, state, rank))
        elif callable(save) and callable(load) and method_name is None:
            method = Method(save, load)
        else:
            raise SettingError(
                "pass both save(state, uri) and load(uri), or neither to use the test's client, "
                "and perhaps method="
            )
        checkpointer = Checkpointer(state, method, place)

        def perform(measurement: Measurement, turn: Turn) -> EpochRecord:
            profiles = turn.purpose is Purpose.PROFILE
            title = measurement.title(turn)
            phases = Phases(monitor, place.area, session.context.files, title, profiles)
            record = checkpointer.round(phases)
            if interrupt and place.area.can_cut and turn == Turn():
                checkpointer.check_interruptions(phases)
            return record

        workload = replace(place.sources.workload, method=method_name)
        sources = replace(place.sources, workload=workload)
        if interrupt and not place.area.can_cut:
            sources = replace(sources, warnings=(*sources.warnings, _UNCUT))
        return session.measure(Task.CHECKPOINT, given, sources, perform)


class Failure(NamedTuple):
    """The error of one rank. Failures sort by the wall clock, so the least is the first."""

    when: float
    rank: int
    text: str
    is_stall: bool = False


@dataclass
class Phase:
    """What one save or one load took on this rank."""

    began: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    cores: float = 1.0
    core_shares: CoreShares = field(default_factory=CoreShares)
    own_memory: int = 0
    """The memory of this process before the phase."""
    memory: int = 0
    """The memory of the whole pipeline before the phase."""
    rise: int = 0
    """How far the memory rose above that."""
    traffic: Traffic = field(default_factory=Traffic)
    uploaded: int | None = None
    """The bytes that botocore sent, if the store counts nothing and `traffic` is botocore's."""
    log: list[Sent] = field(default_factory=list)
    profile: Profile | None = None
    failure: Failure | None = None
    """The first failure of any rank."""
    returned: Any = None

    def raise_failure(self, hint: str = "") -> None:
        if self.failure:
            raise CheckpointError(self.failure.text + hint)


@dataclass(frozen=True)
class Phases:
    """Runs a save or a load on all ranks at once, with one outcome for all."""

    monitor: Monitor
    area: ScratchArea
    files: SourceFiles
    title: str
    profiles: bool

    @property
    def rank(self) -> int:
        return self.monitor.ranks.rank if self.monitor.ranks else 0

    def gather(self, value: T) -> list[T]:
        return self.monitor.ranks.gather(value) if self.monitor.ranks else [value]

    def run(self, name: str, work: Callable[[], object]) -> Phase:
        """Run a phase under the watchdog. An error on any rank becomes its `failure` on all."""
        monitor = self.monitor
        activity = Activity(f"{self.title}, {name}", lambda: None, awaited=f"end of the {name}")
        monitor.begin(activity)
        try:
            phase = self._measured(name, work)
        finally:
            monitor.end(activity)
        if monitor.ranks and (failures := monitor.ranks.gather_failures(phase.failure)):
            phase.failure = min(failures)  # The later ones may only have lost their peer.
        return phase

    def _measured(self, name: str, work: Callable[[], object]) -> Phase:
        instruments = self.monitor.instruments
        clock = self.monitor.clock
        wait_for_devices()
        peak = Peak()
        before = self.area.traffic()
        channel = agent.own_channel()
        self.gather(None)
        instruments.sampler.read_all()
        inspector = Inspector(channel, lambda: None, self.profiles) if channel else None
        phase = Phase(time.monotonic(), own_memory=peak.before)
        start = clock()
        try:
            with calls.raising_for_threads():
                phase.returned = work()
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
        readings = instruments.readings()
        end = clock()
        phase.cores = readings.cores
        phase.cpu_seconds = readings.cpu_seconds.at(end) - readings.cpu_seconds.at(start)
        phase.core_shares = contention_in(readings.contention, readings.cores, start, end)
        sizes = readings.unshared_memory
        phase.memory = int(max(sizes.within(0, start)[-1:], default=0))
        sampled = max(sizes.within(start, end), default=0) - phase.memory
        phase.rise = max(peak.rise(), int(sampled))
        if self.profiles:
            phase.profile = profile_of(seen, self.files, batches=1, samples=1)
        if before and (after := self.area.traffic()):
            phase.traffic = after - before
            phase.log = self.area.log(phase.began) or []
        else:
            _take_botocores_counts(phase, seen)
        return phase

    def _explained(self, name: str, error: BaseException, since: float) -> str:
        """Describe an error with its root cause, the user's line and the store's refusals."""
        rank = self.rank
        if failures := getattr(error, "failures", None):  # A distributed checkpoint has all ranks'.
            rank, (error, _) = min(failures.items())
        where = f" on rank {rank}" if self.monitor.ranks else ""
        if isinstance(error, Stalled):
            return f"the {name} hung{where}: {error}"
        causes = ", after ".join(dict.fromkeys(map(_gist, (error, _root_cause(error)))))
        text = f"the {name} failed{where}: {causes}{self._users_line(error)}"
        if refusals := self._refusals(since, needs_objects=name == "load"):
            text += f"; the store gave {refusals}"
        return redact(text)

    def _users_line(self, error: BaseException) -> str:
        callers = [
            agent.Caller(str(frame.f_globals.get("__name__")), frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        return self.files.nearest(reversed(callers))

    def _refusals(self, since: float, needs_objects: bool) -> str:
        """Describe the store's commonest errors. A save may well look for what is not there."""
        refused = Counter(
            f"{sent.status or 'no reply'} to {sent.operation}"
            for sent in self.area.log(since) or []
            if not 0 < sent.status < 400 and (sent.status != 404 or needs_objects)
        )
        return ", ".join(f"{how} ({times}×)" for how, times in refused.most_common(3))


def _take_botocores_counts(phase: Phase, seen: Inspection) -> None:
    notes = (*seen.notes, *seen.of_step)
    phase.log = [note for note in notes if isinstance(note, Sent)]
    phase.log.sort(key=lambda sent: sent.start)
    phase.uploaded = 0
    if seen.traffic.requests["PUT"]:
        phase.uploaded = sum(note.size for note in notes if isinstance(note, Upload))
    phase.traffic = replace(seen.traffic, seconds=0.0)  # botocore's times end with the headers.


def _root_cause(error: BaseException) -> BaseException:
    """Return the first error of a chain, since torch.save hides a failed write behind its own."""
    chain = [error]
    while True:
        context = None if error.__suppress_context__ else error.__context__
        cause = error.__cause__ or context
        if cause is None or cause in chain:
            return error
        error = cause
        chain.append(error)


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_CAUSE]}"


class Checkpointer:
    """Runs the rounds of one measurement, and the saves that are cut off."""

    def __init__(self, state: object, method: Method, place: CheckpointPlace) -> None:
        self._state = state
        self._method = method
        self._place = place
        self._written: set[str] = set()
        """The objects of the last round, which the next one deletes."""
        never_free_in_children(self)

    def _begin(self, phases: Phases) -> tuple[Fingerprints, dict[str, Version]]:
        """Clear the last round away, and return the state as it is and the area's objects."""
        saved = Fingerprints(self._state)
        if not len(saved):
            raise SettingError("the state is empty")
        size = sum(phases.gather(saved.size))
        if phases.rank == 0:
            self._place.allow(size)
            if self._written:
                phases.area.delete(self._written)
        self._written = set()
        phases.gather(None)
        return saved, phases.area.objects()

    def _end(self, phases: Phases, earlier: dict[str, Version]) -> dict[str, Version]:
        found = phases.area.objects()
        self._written = found.keys() - earlier.keys()
        return found

    def round(self, phases: Phases) -> EpochRecord:
        """Save and load once, and raise unless the state came back whole from the store."""
        saved, earlier = self._begin(phases)
        uri = self._place.new_uri()
        later = LaterStep(self._state)
        try:
            saving, blocked = self._timed_save(phases, uri, later)
            stored = phases.area.objects()
            size = sum(stored[name].size for name in _changed(earlier, stored))
            if not size:
                raise CheckpointError(
                    f"the save had stored nothing under {phases.area.location.uri} when it "
                    f"returned; write to its uri, and if that runs in the background, {_RETURN_IT}"
                )
            loading = self._timed_load(phases, uri, later)
            kept = min(max(0, memory_in_use() - loading.own_memory), saved.size)
            problem = _problem(saved, loading.returned, later)
            loading.returned = None  # The traceback of an error would keep this copy of the state.
            problems = phases.gather(problem)
        finally:
            later.undo()
        if late := _changed(stored, self._end(phases, earlier)):
            raise CheckpointError(
                f"{late[0]!r} was written after the save had returned, so its time would be too "
                f"short; {_RETURN_IT}"
            )
        for rank, problem in enumerate(problems):
            if problem:
                where = f"on rank {rank}, " if len(problems) > 1 else ""
                raise CheckpointError(where + problem)
        figures = _figures(saving, loading, blocked, saved.size, size, kept)
        return _record(phases, figures, saving, loading, self._method)

    def _timed_save(self, phases: Phases, uri: str, later: LaterStep) -> tuple[Phase, float]:
        """Return the save's phase, and the seconds for which it would have blocked training."""
        clock = phases.monitor.clock

        def save() -> tuple[float, float]:
            start = clock()
            pending = calls.begin_save(self._method.save, self._state, uri)
            blocked = clock() - start
            later.take()
            if pending is None:
                return blocked, blocked
            calls.wait_for(pending)
            return blocked, clock() - start

        phase = self._timed(phases, "save", save)
        blocked, phase.seconds = phase.returned
        return phase, blocked

    def _timed_load(self, phases: Phases, uri: str, later: LaterStep) -> Phase:
        # A load may find its checkpoint by the live state, which a restart would not have.
        counter = next(iter(later.counters), None)
        hint = f". By then {counter!r} had gone up by one, as in training." if counter else ""
        return self._timed(phases, "load", lambda: calls.load_state(self._method.load, uri), hint)

    def _timed(
        self, phases: Phases, name: str, work: Callable[[], object], hint: str = ""
    ) -> Phase:
        self._method.renew()
        gc.collect()  # Earlier garbage would cost the phase time, and lend it memory.
        phase = phases.run(name, work)
        phase.raise_failure(hint)
        return phase

    def check_interruptions(self, phases: Phases) -> None:
        """Cut a save off at several points, and check that a whole checkpoint is still there.

        A change is an object that appears or goes. All cuts between two changes look the same.
        """
        changes = self._save_twice(phases, None)
        for cut in sorted({0, 1, changes // 2, changes - 2, changes - 1}):
            if 0 <= cut < changes:
                self._save_twice(phases, cut)

    def _save_twice(self, phases: Phases, cut: int | None) -> int:
        """Save the state, and then a later step's to the same uri, which is cut off.

        The second save may make `cut` changes. Return how many it tried to make.
        """
        uri = self._place.new_uri()
        later = LaterStep(self._state)
        previous, earlier = self._begin(phases)

        def save() -> None:
            calls.wait_for(calls.begin_save(self._method.save, self._state, uri))

        self._method.renew()
        phases.run("save", save).raise_failure()
        try:
            later.take()
            following = Fingerprints(self._state)
            phases.area.cut_after(cut)
            try:
                second = phases.run("second save to one uri", save)
            finally:
                changes = max(phases.gather(phases.area.cut_after(None)))
            if cut is None or (second.failure and second.failure.is_stall):
                second.raise_failure()
            elif problem := self._problem_after_cut(phases, uri, previous, following):
                raise CheckpointError(
                    f"a save that is cut off after {plural(cut, 'change')}{_first_refusal(second)} "
                    f"destroys the previous checkpoint: {problem}. Write each under a new name, "
                    "and point to it last."
                )
        finally:
            later.undo()
        self._end(phases, earlier)
        return changes

    def _problem_after_cut(
        self, phases: Phases, uri: str, previous: Fingerprints, following: Fingerprints
    ) -> str | None:
        """Return what is wrong unless either state loads. The cut may follow a whole save."""
        self._method.renew()
        load = phases.run("load", lambda: Fingerprints(calls.load_state(self._method.load, uri)))
        if load.failure:
            return load.failure.text
        own = (previous.differences(load.returned), following.differences(load.returned))
        from_previous, from_following = zip(*phases.gather(own), strict=True)
        if not (any(from_previous) and any(from_following)):
            return None
        differences = next(filter(None, from_previous))
        return f"what loads is neither that checkpoint nor the new one; {described(differences)}"


def _first_refusal(save: Phase) -> str:
    refused = [sent for sent in save.log if sent.operation in WRITES and sent.status == 403]
    return f", before it could write {refused[0].key.rpartition('/')[2]!r}," if refused else ""


def _changed(before: dict[str, Version], after: dict[str, Version]) -> list[str]:
    return [name for name, version in after.items() if before.get(name) != version]


def _problem(saved: Fingerprints, loaded: object, later: LaterStep) -> str | None:
    """Return what is wrong with the loaded state, or None if it is the saved one."""
    if loaded is None:
        return "load returned None; it must return the state, so that it can be checked"
    differences = saved.differences(Fingerprints(loaded))
    if not differences:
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
    """Return one rank's figures. `kept` is the memory that the loaded state itself takes."""
    seconds = max(save.seconds + load.seconds, 1e-9)
    traffic = save.traffic + load.traffic
    longer = max(save, load, key=lambda phase: phase.seconds)
    taken_by_test, taken_by_others, cpu_wait = longer.core_shares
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
        peak_memory=max(save.memory + save.rise, load.memory + load.rise) or None,
        save_cpu_seconds=save.cpu_seconds,
        load_cpu_seconds=load.cpu_seconds,
        save_store_seconds=save.traffic.seconds or None,
        load_store_seconds=load.traffic.seconds or None,
        cpu_utilization=min(1.0, (save.cpu_seconds + load.cpu_seconds) / seconds / save.cores),
        cpu_taken_by_test=taken_by_test,
        cpu_taken_by_others=taken_by_others,
        cpu_wait=cpu_wait,
    )


def _record(phases: Phases, own: Figures, save: Phase, load: Phase, method: Method) -> EpochRecord:
    """Return the round's record, in which this rank's figures are combined with the others'."""
    profile = None
    if save.profile and load.profile:
        both = save.profile + load.profile
        profile = Profile(Counter(both.seconds), 1, both.core_wait)
    record = EpochRecord(
        figures=own,
        whole=own,
        findings=(),
        series=[],
        settings=method.settings,
        accelerator="none",
        gpu_utilization_source=None,
        cores=save.cores,
        profile=profile,
    )
    everyone = phases.gather((socket.gethostname(), save.uploaded, record))
    hosts, uploads, parts = zip(*everyone, strict=True)
    if phases.monitor.ranks:
        slowest = max(part.figures.seconds for part in parts)
        ranks = [_rank(rank, hosts[rank], part.figures, slowest) for rank, part in enumerate(parts)]
        record = combined(record, parts, tuple(ranks))
    figures = _checked(record.figures, None if None in uploads else sum(uploads))
    log = as_requests([*save.log, *load.log], save.began)
    findings = tuple(filter(None, [oversized(figures)]))
    return replace(record, figures=figures, whole=figures, request_log=log, findings=findings)


def _rank(rank: int, host: str, own: Figures, slowest: float) -> Rank:
    return Rank(
        rank=rank,
        host=host,
        samples=1,
        samples_per_second=own.samples_per_second,
        own_wait=0.0,
        own_step=own.seconds / slowest,
        gpu_utilization=None,
        blocked_seconds=own.blocked_seconds,
        save_seconds=own.save_seconds,
        load_seconds=own.load_seconds,
    )


def _checked(figures: Figures, uploaded: int | None) -> Figures:
    """Check the bytes of all ranks against the store's, and add the rates.

    `uploaded` are the bytes that botocore sent, or None where the store counts for itself.
    """
    stored = figures.bytes_stored or 0
    used = figures.bytes_delivered or 0
    fetched = figures.bytes_fetched or 0
    least = _LEAST_FETCHED * min(stored, used or stored)
    if uploaded is None and fetched < least:
        raise CheckpointError(
            f"the load fetched only {format_size(fetched)} of the {format_size(stored)} in the "
            "store, so it came from a local copy, or is lazy; read all of it from its uri"
        )
    if uploaded is not None and min(uploaded, fetched) < least:  # Another client carried the data.
        figures = replace(figures, requests=None, bytes_fetched=None)
    save = max(figures.save_seconds or 0, 1e-9)
    load = max(figures.load_seconds or 0, 1e-9)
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
    return with_ratios(figures)
