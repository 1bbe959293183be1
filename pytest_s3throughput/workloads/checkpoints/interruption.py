"""Cuts a save off at several points, and checks that a whole checkpoint is still there."""

from __future__ import annotations

from ...model.errors import CheckpointError
from ...model.units import plural
from ...storage.tap import WRITES
from . import calls
from .later_step import LaterStep
from .phases import Phase, Phases
from .round import Checkpointer
from .state import Fingerprints, described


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
