"""Sets `throughput_meter.checkpoint` up as one side of the measuring loop."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from ..clients import client_class
from ..meter.measurement import CheckpointPlace, Measurement
from ..meter.recording import EpochRecord, Purpose, Turn
from ..meter.session import MeterSession
from ..results.errors import MissingClientError, MissingPartError, SettingError
from ..results.labels import Task
from ..results.result import Result
from ..results.units import parse_choice
from .calls import Load, Save
from .methods import BY_CLIENT, METHODS, Files, Method, built_in
from .round import Checkpointer, Phases, check_interruptions

_UNCUT = "no save was cut off, since interrupt= needs the simulator or moto"


def measure_checkpoint(
    session: MeterSession,
    state: object,
    own: tuple[Save | None, Load | None],
    method_name: str | None,
    interrupt: bool,
    given: Mapping[str, object],
) -> Result:
    place = session.checkpoints
    if not place:
        raise SettingError("checkpoint() needs a place to write; add the s3_checkpoint fixture")
    save, load = own
    context = session.context
    with contextlib.ExitStack() as stack:
        if save is None and load is None:
            method_name = parse_choice(method_name or METHODS[0], METHODS, "method")
            files = stack.enter_context(contextlib.closing(_files_of(place)))
            rank = context.monitor.ranks.rank if context.monitor.ranks else 0
            method = built_in(method_name, place.client, files, state, rank)
        elif callable(save) and callable(load) and method_name is None:
            method = Method(save, load)
        else:
            raise SettingError(
                "pass both save(state, uri) and load(uri), or neither to use the test's client, "
                "and perhaps method="
            )
        checkpointer = Checkpointer(state, method, place.new_uri, place.allow)

        def perform(measurement: Measurement, turn: Turn) -> EpochRecord:
            title = measurement.title(turn)
            profiles = turn.purpose is Purpose.PROFILE
            phases = Phases(context.monitor, place.area, context.files, title, profiles)
            record = checkpointer.round(phases)
            if interrupt and place.area.can_cut and turn == Turn():
                check_interruptions(checkpointer, replace(phases, is_timed=False))
            return record

        workload = replace(place.sources.workload, method=method_name)
        sources = replace(place.sources, workload=workload)
        if interrupt and not place.area.can_cut:
            sources = replace(sources, warnings=(*sources.warnings, _UNCUT))
        return session.measure(Task.CHECKPOINT, given, sources, perform)


def _files_of(place: CheckpointPlace) -> Files:
    if place.client not in BY_CLIENT:
        raise MissingPartError(
            f"{place.client} has no built-in way to save; pass save= and load=, or choose "
            "s3torchconnector, fsspec, boto3 or mountpoint"
        )
    if reason := client_class(place.client, {}).missing():
        raise MissingClientError(reason)
    return BY_CLIENT[place.client](place.area.location, place.paths)
