"""Takes the training loader from a script, and reads it for as long as the command asks.

The script's own code never goes on from there, so it runs no training step.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from ..against import redirect
from ..against.base_imports import loaded_modules
from ..gate.policy import RoundPolicy
from ..hooks import no_gpu
from ..hooks.sources import SourceFiles, own_site
from ..meter.measure import TimeLimit
from ..meter.measurement import Measurement
from ..meter.monitor import Monitor
from ..meter.options import Loader, ReadingOptions, is_one_shot
from ..meter.recording import Purpose, Recording, Sources, Turn
from ..meter.sides import LoaderSide
from ..meter.slicing import wait_until_still
from ..profiler.inspector import new_agent
from ..results.errors import AuditError, ThroughputError
from ..results.redaction import redact
from ..runtime import POLL_SECONDS
from ..runtime.roles import Role
from ..runtime.scratch import settle_sockets
from . import loaders
from .functions import holds_batches, split
from .loaders import Calls, Candidate, Sites, describe, rank_and_ranks, reading_context
from .records import Cause, Failure, Folder, Pipes, Ready, State

FRAME_ROLE = Role.CATCHES_STALLS | Role.PASSES_THROUGH

_BATCHES_OF_OTHERS = 2
"""A loop over another loader ends after this many batches. A script may divide by one less."""
_SECONDS_FOR_RANKS = 10.0
"""The other ranks get this long to reach the loader. A rank that waits for rank 0 never does."""
_PROFILE_SECONDS = 1.5
"""This gives over a hundred samples of each worker's stack."""
_NO_GPU = re.compile("CUDA|NVIDIA|accelerator|pin_memory|pinned")
"""torch's errors for a missing GPU have one of these words, whichever build it is."""


class _RunsModel(BaseException):
    """The wrapper around a loader computes with a model, so it is more than data code."""


class Driver:
    """Each of the script's processes has a driver. Rank 0 reads, and the others stand still."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._orders = folder.orders()
        self._files = SourceFiles(self._orders.root)
        self.sites = Sites(self._files)
        self._passed_over: dict[str, str] = {}
        """The loaders that were seen and not taken, each with its description."""
        self._excused_seconds = 0.0
        """The time in loops over those loaders, which is no part of the set-up."""
        self.has_optimizer = False
        self._warnings: list[str] = []
        self._is_driving = False
        self._lock = threading.RLock()

    # The choice.

    def iterate(self, loader: object, open_loader: Callable[[], Any], is_outermost: bool) -> Any:
        """Drive this loader or another that has been built, or else let the script go on."""
        if self._is_driving or not is_outermost or split(self._orders.loader):
            return open_loader()
        candidates = loaders.in_sight(loader, self._files)
        try:
            chosen = loaders.choose(candidates, self._orders.loader, self._is_too_early)
        except loaders.Unclear as doubt:
            names = {candidate.name: self._describe(candidate) for candidate in doubt.candidates}
            self._give_up(Failure(Cause.UNCLEAR, loaders=names))
        if chosen:
            self._take(chosen, candidates)
        self._passed_over |= {candidate.name: self._describe(candidate) for candidate in candidates}
        self._folder.note_loaders(self._passed_over)
        return self._shortened(time.monotonic(), open_loader())

    def _is_too_early(self) -> bool:
        return not self.has_optimizer and loaders.expects_better_loader(self._files)

    def _take(self, chosen: Candidate, candidates: list[Candidate]) -> NoReturn:
        """Drive the chosen loader, with its wrapper if that can be started again."""
        _, ranks = rank_and_ranks()
        wrapper = None
        holder = type(chosen.wrapper).__name__ if chosen.wrapper is not None else None
        if chosen is candidates[0]:  # With several ranks, a library's wrapper may wait for others.
            wrapper = loaders.wrapper_on_stack(self._files, may_cross_libraries=ranks == 1)
        elif holder:
            wrapper = holder, chosen.wrapper
        left_out = None if wrapper else holder
        if left_out or threading.current_thread() is not threading.main_thread():
            self._warnings.append(
                f"the work of {left_out or 'the thread'} around the loader is not measured; to "
                "measure it, name a function that returns its batches as the loader"
            )
        others = [
            candidate.name
            for candidate in candidates
            if candidate is not chosen and candidate.score > 0
        ]
        if others and not self._orders.loader:
            self._warnings.append(
                f"{', '.join(others)} may train too, and is not measured; name it as the loader "
                "of another check"
            )
        about = f"a {self._describe(chosen)}"
        self._drive(
            f"{chosen.name}, {about}" if chosen.has_variable else about, chosen.loader, wrapper
        )

    def _describe(self, candidate: Candidate) -> str:
        text = str(describe(candidate.loader))
        place = self.sites.place_of(candidate.loader)
        return f"{text}, made at {place}" if place else text

    def _shortened(self, began: float, batches: Iterator[object]) -> Iterator[object]:
        """End a `for` loop early, since the model would run on each batch. `next` must not fail."""
        try:
            for number, batch in enumerate(batches, start=1):
                yield batch
                if number >= _BATCHES_OF_OTHERS and _is_in_for_loop():
                    self._folder.mark(State.SHORT_LOOP)
                    return
        finally:
            self._excused_seconds += time.monotonic() - began

    def call(self, call: functools.partial[Any]) -> Any:
        """Drive the function that --loader names, unless this call is for other data."""
        if self._is_driving:
            return call()
        leanings = set(map(loaders.leaning, loaders.words_in(call)))
        if call.args and hasattr(call.args[0], call.func.__name__):  # It is a method.
            leanings.add(loaders.in_sight(call.args[0], self._files)[0].leaning)
        is_evaluation = loaders.leaning_of_callers() < 0 or not loaders.has_gradients()
        if -1 in leanings or (is_evaluation and 1 not in leanings):
            return call()
        self._is_driving = True  # The function may open a loader itself.
        gives_batches = holds_batches(call())
        if gives_batches and any(map(is_one_shot, (*call.args, *call.keywords.values()))):
            text = "its function is given an iterator, which cannot be read again; name its caller"
            self._give_up(Failure(Cause.LOADER, text))
        self._drive(
            f"the function {self._orders.loader}", call if gives_batches else Calls(call), None
        )

    def before_step(self) -> None:
        """Stop a script whose optimizer is about to step, since it has passed its loader by."""
        if self._is_driving:
            raise _RunsModel
        frames = loaders.callers()
        site = own_site(self._files, frames[0])
        self._give_up(
            Failure(
                Cause.TRAINS,
                text=site.place(self._files) if site else "",
                loaders=self._passed_over or self._functions_of_batches(frames),
            )
        )

    def _functions_of_batches(self, frames: list[Any]) -> dict[str, str]:
        """Return the user's functions with "batch" in their names, to suggest for --loader."""
        found = {}
        for frame in frames:
            for value in (*frame.f_globals.values(), *frame.f_locals.values()):
                if type(value).__name__ != "function" or "batch" not in value.__name__.lower():
                    continue
                file = inspect.unwrap(value).__code__.co_filename
                if self._files.is_own(value.__module__, file):
                    found[f"{self._files.name(file)}:{value.__name__}"] = "function"
        return found

    # The driving.

    def _give_up(self, failure: Failure) -> NoReturn:
        self._claim().outgoing.send(failure)
        self._stand_still()

    def _claim(self) -> Pipes:
        """Return the connection to the command. Only one thread of one process ever returns."""
        self._lock.acquire()  # Other threads that open a loader stay here.
        rank, _ = rank_and_ranks()
        if rank or self._folder.agree("driver", os.getpid()) != os.getpid():
            self._folder.mark(State.WAITING)
            self._stand_still()
        return self._folder.connection(is_command=False)

    def _stand_still(self) -> NoReturn:
        """Wait to be killed. If the command was killed first, its folder soon goes."""
        while self._folder.path.exists():
            time.sleep(POLL_SECONDS)
        os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def _drive(self, about: str, loader: Loader, wrapper: tuple[str, Loader] | None) -> NoReturn:
        set_up_at = time.monotonic() - self._excused_seconds
        pipes = self._claim()
        self._is_driving = True
        threading.Thread(target=self._stand_still, name="s3throughput-orphan", daemon=True).start()
        assert self._orders.options
        try:
            self._wait_for_other_ranks()
            reader = _Reader(self._new_measurement(), loader, wrapper, self._orders.options)
            pipes.outgoing.send(Ready(set_up_at, self._runs_foreign_code()))
            while turn := pipes.incoming.recv():
                recording = reader.take_turn(turn)
                if strays := redirect.strays():
                    raise ThroughputError(f"it ran the code of another revision: {strays[0]}")
                pipes.outgoing.send(
                    replace(recording, sources=self._sources(about + reader.remark))
                )
            reader.close()
            pipes.outgoing.send(None)
        except AuditError as error:
            pipes.outgoing.send(Failure(Cause.AUDIT, redact(str(error))))
        except ThroughputError as error:
            pipes.outgoing.send(Failure(Cause.LOADER, redact(str(error))))
        except BaseException as error:
            pipes.outgoing.send(Failure(Cause.LOADER, redact(self._traceback_of(error))))
        self._stand_still()

    def _new_measurement(self) -> Measurement:
        settle_sockets()  # Our temporary folder may have too long a path for the workers.
        monitor = Monitor(self._orders.timeout, servers=self._orders.server_pids)
        context = reading_context(self._orders, monitor, self._files, sees_store=True)
        self._agent = new_agent(may_profile=True)
        return Measurement(
            "1", Sources(), RoundPolicy(), TimeLimit(None, None), context, is_compared=True
        )

    def _sources(self, loader: str) -> Sources:
        """Return what a result must say about the loader that was read."""
        _, ranks = rank_and_ranks()
        if ranks > 1:
            loader += f", on the first of {ranks} ranks"
        return Sources(loader=loader, warnings=tuple(self._warnings))

    def _wait_for_other_ranks(self) -> None:
        """Wait until the other ranks have set up, which would take the cores from the loader."""
        others = int(os.environ.get("LOCAL_WORLD_SIZE") or rank_and_ranks()[1]) - 1
        deadline = time.monotonic() + _SECONDS_FOR_RANKS
        while len(self._folder.pids(State.WAITING)) < others and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _runs_foreign_code(self) -> str | None:
        """Return the main script if it lies outside the repository, and imports nothing of it."""
        root = f"{self._orders.root}{os.sep}"
        main = getattr(sys.modules["__main__"], "__file__", None) or ""
        has_own = any(os.path.realpath(path).startswith(root) for _, path in loaded_modules())
        is_script = main.endswith(".py") and self._files.is_own("__main__", main)
        return main if is_script and not has_own else None

    def _traceback_of(self, error: BaseException) -> str:
        """Return the error as Python would print it, without the frames of the meter."""
        summary = traceback.TracebackException.from_exception(error)
        ours = os.path.dirname(os.path.dirname(__file__))
        summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
        return "".join(summary.format())


def _is_in_for_loop() -> bool:
    """Return whether the batch is asked for by a `for` statement, and not by a call of `next`."""
    frame = loaders.callers()[0]
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


class _Reader:
    """Reads through the user's wrapper if that is only data code, and otherwise the bare loader."""

    def __init__(
        self,
        measurement: Measurement,
        loader: Loader,
        wrapper: tuple[str, Loader] | None,
        options: ReadingOptions,
    ) -> None:
        self._measurement = measurement
        self._options = replace(options, sees_through_wrapper=True)
        self._loader = loader
        self._wrapper = wrapper
        self.remark = f", read through {wrapper[0]}" if wrapper else ""
        self._side: LoaderSide | None = None

    def take_turn(self, turn: Turn) -> Recording:
        if self._side:
            return self._read(self._loader, turn)
        no_gpu.stop_catching_devices()
        try:
            return self._take_first_turn(turn)
        except (AssertionError, RuntimeError) as error:
            # Few loaders make tensors on the GPU, so only those pay for the stand-in.
            if not (_NO_GPU.search(str(error)) and no_gpu.catch_devices_again()):
                raise
        return self._take_first_turn(turn)

    def _take_first_turn(self, turn: Turn) -> Recording:
        if self._wrapper:
            name, wrapper = self._wrapper
            try:
                with _without_model():
                    recording = self._read(wrapper, turn)
                self._loader = wrapper
                return recording
            except _RunsModel:
                self._wrapper = None
                self.remark = f", read without {name}, which runs a model"
        return self._read(self._loader, turn)

    def _read(self, loader: Loader, turn: Turn) -> Recording:
        if not (self._side and turn.plan and turn.number):  # Only a slice goes on from the last.
            self.close()
            self._side = LoaderSide(self._measurement, loader, self._options_for(turn))
        recording = self._side.take_turn(turn)
        if not recording.slice:  # Persistent workers are still filling their queue.
            wait_until_still(self._measurement.context.monitor)
        return recording

    def _options_for(self, turn: Turn) -> ReadingOptions:
        if turn.purpose is Purpose.PROFILE:  # It needs no steady rate.
            seconds = max(_PROFILE_SECONDS, turn.glimpse or 0)
            return replace(self._options, seconds=seconds, most_seconds=seconds)
        return self._options

    def close(self) -> None:
        if self._side:
            self._side.close()


@contextlib.contextmanager
def _without_model() -> Iterator[None]:
    """Raise `_RunsModel` if this thread calls a module that has weights, outside a dataset."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    here = os.getpid(), threading.get_ident()

    def refuse(module: Any, inputs: object) -> None:
        is_here = (os.getpid(), threading.get_ident()) == here
        if is_here and next(module.parameters(), None) is not None:
            modules = (str(frame.f_globals.get("__name__")) for frame in loaders.callers())
            if not any(name.endswith("_utils.fetch") for name in modules):
                raise _RunsModel

    with register_module_forward_pre_hook(refuse):
        yield
