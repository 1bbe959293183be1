"""A round of a checkpoint: one save and one load, checked against the state and the store."""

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
from ..findings.checkpoints import oversized
from ..findings.requests import as_requests
from ..hooks import agent
from ..hooks.devices import wait_for_devices
from ..hooks.sources import SourceFiles
from ..hooks.tap import WRITES, Sent, Upload
from ..hooks.torch_internals import never_free_in_children
from ..meter.figures import CoreShares, contention_in
from ..meter.monitor import Activity, Monitor
from ..meter.probes import Peak, memory_in_use
from ..meter.recording import EpochRecord, combined
from ..meter.watchdog import Stalled
from ..profiler.hotspots import Profile
from ..profiler.inspector import Inspection, Inspector, profile_of
from ..results.errors import CheckpointError, SettingError
from ..results.labels import CacheState
from ..results.metrics import Figures, with_ratios
from ..results.redaction import redact
from ..results.result import Rank
from ..results.traffic import Traffic
from ..results.units import format_size, plural
from . import calls
from .methods import Method
from .state import Fingerprints, LaterStep, described

T = TypeVar("T")

_LEAST_FETCHED = 0.25
"""A load fetches at least this share of what was stored, which may hold a second copy."""
_LONGEST_CAUSE = 300
"""Characters. An error may quote a whole tensor."""
_RETURN_IT = "return its future or its thread"


class Failure(NamedTuple):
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
    is_counted: bool = False
    """Whether `traffic` is the store's own count, and not only botocore's."""
    uploaded: int = 0
    """The bytes that botocore sent."""
    log: list[Sent] = field(default_factory=list)
    profile: Profile | None = None
    failure: Failure | None = None
    """The first failure of any rank."""


@dataclass(frozen=True)
class Phases:
    """Runs a save or a load on all ranks at once, with one outcome for all."""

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
        """Run a phase, and raise if it fails. `work` is given the time at which it began."""
        if self.is_timed:
            gc.collect()  # Earlier garbage would cost it time, and lend it memory.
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
            phase.failure = min(failures)  # The later ones may only have lost their peer.
        return phase

    def _watched(self, name: str, work: Callable[[float], None]) -> Phase:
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
        return self._with_requests(phase, before, seen)

    def _with_requests(self, phase: Phase, before: Traffic | None, seen: Inspection) -> Phase:
        if before and (after := self.area.traffic()):
            log = self.area.log(phase.began) or []
            return replace(phase, traffic=after - before, is_counted=True, log=log)
        notes = (*seen.notes, *seen.of_step)
        log = [note for note in notes if isinstance(note, Sent)]
        log.sort(key=lambda sent: sent.start)
        uploaded = 0
        if seen.traffic.requests["PUT"]:
            uploaded = sum(note.size for note in notes if isinstance(note, Upload))
        traffic = replace(seen.traffic, seconds=0.0)  # botocore's times end with the headers.
        return replace(phase, traffic=traffic, uploaded=uploaded, log=log)

    def _explained(self, name: str, error: BaseException, since: float) -> str:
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
        """Clear the last round away, and return the state as it is and the area's objects."""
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
        saved, earlier = self.begin(phases)
        uri = self.new_uri()
        later = LaterStep(self.state)
        try:
            saving, blocked = self._save(phases, uri, later)
            stored = phases.area.objects()
            size = sum(stored[name].size for name in _changed(earlier, stored))
            if not size:
                raise CheckpointError(
                    f"the save had stored nothing under {phases.area.location.uri} when it "
                    f"returned; write to its uri, and if that runs in the background, {_RETURN_IT}"
                )
            loading, loaded = self._load(phases, uri, later)
            kept = min(max(0, memory_in_use() - loading.own_memory), saved.size)
            problem = _problem(saved, loaded, later)
            del loaded  # The traceback of an error would keep this copy of the state.
            problems = phases.gather(problem)
        finally:
            later.undo()
        if late := _changed(stored, self.end(phases, earlier)):
            raise CheckpointError(
                f"{late[0]!r} was written after the save had returned, so its time would be too "
                f"short; {_RETURN_IT}"
            )
        for rank, problem in enumerate(problems):
            if problem:
                where = f"on rank {rank}, " if len(problems) > 1 else ""
                raise CheckpointError(where + problem)
        figures = _figures(saving, loading, blocked, saved.size, size, kept)
        return _record(phases, figures, saving, loading, self.method)

    def _save(self, phases: Phases, uri: str, later: LaterStep) -> tuple[Phase, float]:
        """Return the save's phase, and the seconds for which it would have blocked training."""
        clock = phases.monitor.clock
        blocked = 0.0
        durable = 0.0

        def save(start: float) -> None:
            nonlocal blocked, durable
            pending = calls.begin_save(self.method.save, self.state, uri)
            blocked = clock() - start
            durable = blocked
            later.take()
            if pending is not None:
                calls.wait_for(pending)
                durable = clock() - start

        self.method.renew()
        phase = phases.run("save", save)
        return replace(phase, seconds=durable), blocked

    def _load(self, phases: Phases, uri: str, later: LaterStep) -> tuple[Phase, object]:
        loaded = []

        def load(start: float) -> None:
            loaded.append(calls.load_state(self.method.load, uri))

        # A load may find its checkpoint by the live state, which a restart would not have.
        counter = next(iter(later.counters), None)
        hint = f". By then {counter!r} had gone up by one, as in training." if counter else ""
        self.method.renew()
        phase = phases.run("load", load, hint)
        return phase, loaded.pop()


def _changed(before: dict[str, Version], after: dict[str, Version]) -> list[str]:
    return [name for name, version in after.items() if before.get(name) != version]


def _problem(saved: Fingerprints, loaded: object, later: LaterStep) -> str | None:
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
    figures = _checked(record.figures, None if save.is_counted else sum(uploads))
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


def check_interruptions(checkpointer: Checkpointer, phases: Phases) -> None:
    """Cut a save off at several points, and check that a whole checkpoint is still there.

    A change is an object that appears or goes. A cut anywhere between two of them looks the same.
    """
    changes = _Trial(checkpointer, phases).run(None)
    for cut in sorted({0, 1, changes // 2, changes - 2, changes - 1}):
        if 0 <= cut < changes:
            _Trial(checkpointer, phases).run(cut)


class _Trial:
    """Saves the state, and then to the same uri the state of a later step."""

    def __init__(self, checkpointer: Checkpointer, phases: Phases) -> None:
        self._checkpointer = checkpointer
        self._phases = phases
        self._state = checkpointer.state
        self._method = checkpointer.method
        self._uri = checkpointer.new_uri()

    def _save(self, _: float) -> None:
        calls.wait_for(calls.begin_save(self._method.save, self._state, self._uri))

    def run(self, cut: int | None) -> int:
        """Stop the second save after `cut` changes, and return how many it tried to make."""
        phases = self._phases
        later = LaterStep(self._state)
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
                    f"a save that is cut off after {plural(cut, 'change')}{_first_refusal(second)} "
                    f"destroys the previous checkpoint: {problem}. Write each under a new name, "
                    "and point to it last."
                )
        finally:
            later.undo()
        self._checkpointer.end(phases, earlier)
        return changes

    def _problem(self, previous: Fingerprints, following: Fingerprints) -> str | None:
        """Return what is wrong unless either state loads. The cut may follow a whole save."""
        loaded = []

        def load(start: float) -> None:
            loaded.append(Fingerprints(calls.load_state(self._method.load, self._uri)))

        self._method.renew()
        if failure := self._phases.attempt("load", load).failure:
            return failure.text
        own = (previous.differences(loaded[0]), following.differences(loaded[0]))
        from_previous, from_following = zip(*self._phases.gather(own), strict=True)
        if not (any(from_previous) and any(from_following)):
            return None
        differences = next(filter(None, from_previous))
        return f"what loads is neither that checkpoint nor the new one; {described(differences)}"


def _first_refusal(save: Phase) -> str:
    refused = [sent for sent in save.log if sent.operation in WRITES and sent.status == 403]
    return f", before it could write {refused[0].key.rpartition('/')[2]!r}," if refused else ""
