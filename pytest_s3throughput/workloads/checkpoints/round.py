"""A round: one save and one load, checked against the state and against the store."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...meter.forks import never_free_in_children
from ...meter.peak import memory_in_use
from ...model import pooling
from ...model.errors import CheckpointError, SettingError
from ...model.labels import CacheState
from ...model.metrics import Figures
from ...model.result import Rank
from ...model.units import format_size
from ...storage.backends.scratch_area import Version
from ..findings.requests import as_requests
from ..profiling.hotspots import Profile
from ..record import EpochRecord, combined
from . import calls
from .later_step import LaterStep
from .methods import Method
from .phases import Phase, Phases
from .state import Fingerprints, described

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
