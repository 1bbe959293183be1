"""Records the loops of one of a script's processes, and reports them to the command."""

from __future__ import annotations

import functools
import inspect
import math
import os
import re
import signal
import socket
import sys
import threading
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing import util
from pathlib import Path
from types import FrameType
from typing import Any

from ..hooks import agent
from ..hooks.channel import Slot
from ..hooks.sources import Site, SourceFiles, own_site
from ..meter.context import ReadingContext
from ..meter.loaders import attribute, facts_of, is_a, length_of
from ..meter.monitor import Monitor
from ..meter.options import ReadingOptions
from ..meter.reads import ReadHistory
from ..meter.round import Loop, Round
from ..profiler.inspector import new_agent
from ..results.redaction import redact
from ..results.units import format_seconds
from .records import Description, Folder, LoaderRecord, Origin, ProcessRecord

# What can be told of a script's loader from outside.

_EVALUATION = re.compile(r"(^|_)(eval|val$|val_|valid|predict|test$)")
_USUAL: dict[str, int | None] = {"drop_last": False, "prefetch_factor": 2, "pin_memory": False}
_USUAL |= {"persistent_workers": False}
_USUAL |= dict.fromkeys(("sampler", "collate_fn", "worker_init_fn", "multiprocessing_context"))
_IMPLIED = ("function", "RandomSampler", "SequentialSampler", "_InfiniteConstantSampler")


def describe(loader: object) -> Description:
    dataset, facts = attribute(loader, "dataset"), facts_of(loader)
    batches = attribute(loader, "batch_sampler")
    samplers = (
        attribute(one, "sampler") for one in (loader, batches, attribute(batches, "batch_sampler"))
    )
    return Description(
        kind=type(loader).__name__,
        dataset=type(dataset).__name__,
        length=None if is_a(dataset, "IterableDataset") else length_of(dataset),
        batch_size=facts.size or facts.likely_size,
        workers=attribute(loader, "num_workers") or 0,
        is_shuffled=any(
            "Random" in type(it).__name__ or attribute(it, "shuffle") is True for it in samplers
        ),
        has_gradients=sys.modules["torch"].is_grad_enabled(),
        arguments=tuple(_other_arguments(loader)),
    )


def _other_arguments(loader: object) -> Iterator[str]:
    for name, usual in _USUAL.items():
        value = attribute(loader, name)
        is_torchs = str(attribute(value, "__module__")).startswith("torch.utils.data")
        if isinstance(value, int):
            yield from [f"{name}={value}"] * (value != usual)
        elif value is not None and not (is_torchs and type(value).__name__ in _IMPLIED):
            yield f"{name}=..."


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def is_in_evaluation() -> bool:
    callers = (frame for frame in _frames() if frame.f_globals is not globals())
    return any(_EVALUATION.search(frame.f_code.co_name) for frame in callers)


def origin_of(site: Site, files: SourceFiles) -> Origin:
    """Called from the loader's loop. A function that is still running does more than make it."""
    code, name = site.code, site.module
    place = f"{files.name(code.co_filename)}:{site.line}"
    function = attribute(sys.modules.get(name), code.co_name)
    if attribute(function, "__code__") is not code or any(it.f_code is code for it in _frames()):
        return Origin(place)
    if name in ("__main__", "__mp_main__"):
        if (
            not os.path.isfile(path := code.co_filename)
            or b"__main__" not in Path(path).read_bytes()
        ):
            return Origin(place)  # importing it would start the training
        name = files.name(path).removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in name.split(".")):
        return Origin(place)
    parameters = inspect.signature(function).parameters.values()
    needs = any(it.default is it.empty and it.kind < it.VAR_POSITIONAL for it in parameters)
    return Origin(place, name, code.co_name, needs)


# Ends a script from within, between two batches, once its --seconds are up.

_SECONDS_TO_REACT = 10.0
"""A script that catches Ctrl-C may want a few more batches before it saves and leaves."""


class Stopper:
    """One for each process that runs a loop. It is made when the first loop begins."""

    def __init__(self, folder: Folder, seconds: float, has_other_ranks: bool) -> None:
        self._folder = folder
        self._has_other_ranks = has_other_ranks
        self._deadline = folder.agree("deadline", time.monotonic() + seconds)
        self._batches: Counter[str] = Counter()
        self._is_stopping = False
        self._interrupted_at: float | None = None

    def is_due(self, loader: str) -> bool:
        """Count a request for a batch of that loader, and return whether to stop instead."""
        self._batches[loader] += 1
        if time.monotonic() < self._deadline:
            return False
        if not self._has_other_ranks:
            return True
        # Another rank may have begun this step, and would wait for us in it for ever.
        last = self._folder.agree(f"last-batch-{loader}", self._batches[loader] + 1)
        return self._batches[loader] >= last

    def stop(self) -> None:
        """Do what Ctrl-C would. If the script goes on asking for batches, make it exit."""
        if not self._is_stopping:
            self._is_stopping = True
            self._folder.mark("stopped")
            util.Finalize(None, self._wait_for_leave, exitpriority=50)
        if threading.current_thread() is not threading.main_thread():
            self._stop_main_thread()
        elif self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._folder.mark("interrupted")
            if not callable(signal.getsignal(signal.SIGINT)):
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)  # The script's own handler runs before this returns.
        elif time.monotonic() - self._interrupted_at > _SECONDS_TO_REACT:
            raise SystemExit(0)

    def _stop_main_thread(self) -> None:
        """Hold this thread's batches back until the command has given the main thread its Ctrl-C.

        An exception in a thread that prefetches would look like the end of an epoch to the main
        one, which would go on to save a model that it has not trained.
        """
        self._folder.mark("held")
        self._folder.wait_for("signalled")
        if not threading.main_thread().is_alive():
            raise SystemExit(0)

    def _wait_for_leave(self) -> None:
        """An exit would end a save in a background thread, and make torchrun kill other ranks."""
        self._folder.mark("leaving")
        self._folder.wait_for("leave")


_SPARSENESS = 5
"""Stacks are sampled this many times less often than in a round that only profiles."""
_PROFILED_SECONDS = 60
_ALWAYS_MEASURED = 5
_OVERHEAD = 0.005
"""After a loader's first epochs, one is measured only while their fixed costs stay under this."""
_POLL, _PATIENCE = 0.2, 2.0
_LONG_WAIT = 5.0
_clock = time.perf_counter


@dataclass(eq=False)
class _Stream:
    """A loader, or those that a script makes anew for each epoch."""

    record: LoaderRecord
    round: Round
    loader: Callable[[], object]
    open: Pass | None = None


class Pass:
    """One loop of the script's."""

    def __init__(self, observer: Observer, stream: _Stream, loop: Loop, length: int | None) -> None:
        self._observer, self._stream, self._loop = observer, stream, loop
        self.left, self._pid = length, os.getpid()
        self._steps, self._in_steps = 0, 0.0
        self._handed: float | None = None
        self.asked: float | None = None
        """Set while the loop waits."""
        self._optimizer_steps = observer.optimizer_steps()
        self._profile_ends = _clock() + _seconds_left_to_profile(stream.round)

    def advance(self) -> None:
        """Fetches a batch through the meter, unless the measuring has ended."""
        observer = self._observer
        if self._stream.open is not self or self._pid != os.getpid():
            return
        if observer.is_asked_to_finish:
            return observer.finish()
        self.asked, steps = _clock(), observer.optimizer_steps()
        if self._handed is not None and self.asked > self._profile_ends:
            self._profile_ends = math.inf
            self._loop.stop_profiling()
        if self._handed is not None:
            self._steps, self._in_steps = (
                self._steps + 1,
                self._in_steps + self.asked - self._handed,
            )
            if steps != self._optimizer_steps and sys.modules["torch"].is_grad_enabled():
                self._stream.record.trains = True
        self._optimizer_steps, self._handed = steps, None
        try:
            next(self._loop)
        except StopIteration:
            return self.leave()
        self.asked, self._handed, self.left = None, _clock(), self.left and self.left - 1

    def leave(self) -> None:
        """What follows a script's last batch may be anything, so that step is taken to be usual."""
        if self._stream.open is not self or self._pid != os.getpid():
            return
        self._stream.open, began = None, _clock()
        is_known = self._handed is not None and self._steps
        self._loop.leave((self._handed or 0) + self._in_steps / self._steps if is_known else None)
        self._observer.report()
        self._observer.spent += _clock() - began


class Observer:
    def __init__(self, folder: str, on_fault: Callable[[Exception], None]) -> None:
        self._folder, self._on_fault = Folder(Path(folder)), on_fault
        self._orders = self._folder.orders()
        self._files = SourceFiles(self._orders.root)
        self._sites: dict[int, Site] = {}
        self._streams: list[_Stream] = []
        self._context: ReadingContext | None = None
        self._has_stepped, self._steps = False, 0
        self._writing = threading.RLock()
        self.is_asked_to_finish = self._is_finished = False
        self.spent = 0.0
        self._stopper: Stopper | None = None

    def note_origin(self, loader: object) -> None:
        if site := own_site(self._files, inspect.currentframe()):
            self._sites[id(loader)] = site
            weakref.finalize(loader, self._sites.pop, id(loader), None).atexit = False

    def stop_check_for(self, loader: object) -> Callable[[], None] | None:
        """Return what must be called before each of its batches, if there is a time limit."""
        if not self._orders.seconds:
            return None
        self._stopper = stopper = self._stopper or Stopper(
            self._folder, self._orders.seconds, has_other_ranks=_place()[1] > 1
        )
        # A name for the loader that is the same on every rank.
        about = describe(loader)
        name = str(zlib.crc32(f"{about.dataset} {about.batch_size} {about.is_shuffled}".encode()))

        def stop_if_due() -> None:
            if stopper.is_due(name):
                self._carefully(self.finish)
                stopper.stop()

        return stop_if_due

    def _start(self) -> ReadingContext:
        self._record, self._began = ProcessRecord(*_place(), socket.gethostname()), _clock()
        server = self._orders.server
        monitor = Monitor(servers=lambda: server.pids if server else ())
        context = ReadingContext(monitor, files=self._files)
        if server and self._record.ranks == 1:  # it cannot tell whose requests are whose
            monitor.count_traffic, monitor.read_served = server.traffic, server.served
            context.take_log = server.take_log
            take_reads = functools.partial(server.take_reads, self._orders.pid)
            context.reads_without_dataset = ReadHistory(take_reads)
        else:
            context.reads.has_missed_the_start = True
        self._agent = new_agent(may_profile=True)
        if channel := agent.own_channel():
            channel.slots[Slot.SPARSENESS] = _SPARSENESS
        from torch.optim.optimizer import register_optimizer_step_post_hook

        # It reads nothing, so that torch.compile has nothing to guard.
        register_optimizer_step_post_hook(lambda *_: setattr(self, "_has_stepped", True))
        util.Finalize(None, self._carefully, [self.finish], exitpriority=100)
        self.report()
        threading.Thread(target=self._stand_by, name="s3throughput-script", daemon=True).start()
        return context

    def optimizer_steps(self) -> int:
        """Changes if there was one since the last call."""
        if self._has_stepped:
            self._has_stepped, self._steps = False, self._steps + 1
        return self._steps

    def begin(self, loader: Any, seconds_in_loader: Callable[[], float]) -> Pass | None:
        """None for an epoch that is not measured."""
        if self._is_finished or self.is_asked_to_finish:
            return None
        context = self._context = self._context or self._start()
        stream = self._stream_of(loader, context)
        for one in self._streams:  # frameworks never ask for the batch after the last
            if one.open and (one is stream or one.open.left == 0):
                one.open.leave()
        began, epochs = _clock(), stream.round.epochs
        stream.record.passes += 1
        is_dear = self.spent > _OVERHEAD * (began - self._began)
        if stream.round.error or (len(epochs) >= _ALWAYS_MEASURED and is_dear):
            return None
        stream.round.profiles = _seconds_left_to_profile(stream.round) > 0
        options = ReadingOptions(has_step=True, may_have_tokens=True, tokens=self._orders.tokens)
        loop = Loop(stream.round, loader, options, alone=False)
        stream.open = Pass(self, stream, loop, length_of(loader))
        self.spent += 3 * (_clock() - began - seconds_in_loader())  # its end costs twice as much
        return stream.open

    def _stream_of(self, loader: object, context: ReadingContext) -> _Stream:
        about, dataset = describe(loader), attribute(loader, "dataset")
        base = attribute(loader, "base_dataloader")
        site = self._sites.get(id(loader)) or self._sites.get(id(base))
        origin = origin_of(site, self._files) if site else None
        alike = [one for one in self._streams if one.record.about == about]
        for stream in sorted(alike, key=lambda one: one.loader() is not loader):
            last, was = stream.loader(), stream.record.origin
            is_done = not stream.open or stream.open.left == 0
            is_made_anew = last is None and (was and was.place) == (origin and origin.place)
            has_its_data = last is not None and attribute(last, "dataset") is dataset
            if last is loader or (is_done and (is_made_anew or has_its_data)):
                stream.loader = weakref.ref(loader)
                return stream
        record = LoaderRecord(about, origin, is_in_evaluation())
        one = Round(context, len(self._streams), about.dataset, raises=False)
        self._streams.append(_Stream(record, one, weakref.ref(loader)))
        return self._streams[-1]

    def report(self, is_final: bool = False) -> None:
        if self._is_finished and not is_final:
            return
        loaders = []
        for stream in list(self._streams):
            ended, still_open = stream.round.so_far()
            error = redact(str(stream.round.error or ""))
            loaders.append(replace(stream.record, epochs=[*ended, *still_open], error=error))
        with self._writing:
            if is_final or not self._is_finished:
                self._folder.report(replace(self._record, loaders=loaders, is_final=is_final))

    def finish(self) -> None:
        with self._writing:
            if self._is_finished:
                return
            self._is_finished = True
        for stream in self._streams[::-1]:
            if loop := stream.open:
                if loop.asked and (waited := _clock() - loop.asked) > _LONG_WAIT:
                    text = f"at the end, the loop had waited {format_seconds(waited)} for a batch"
                    stream.record.warnings.append(f"{text}, which the figures lack")
                self._carefully(loop.leave)
        self._agent.dismiss()
        self.report(is_final=True)

    def _carefully(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:
            self._on_fault(error)

    def _stand_by(self) -> None:
        """Reports now and then, in case the script is killed."""
        due = _clock() + _PATIENCE
        while not (self._is_finished or self._folder.is_finished):
            time.sleep(_POLL)
            if _clock() > due:
                began = time.thread_time()
                self._carefully(self.report)
                due = _clock() + max(_PATIENCE, 1000 * (time.thread_time() - began))
        self.is_asked_to_finish = True
        time.sleep(_PATIENCE)  # the loop's own thread ends it better, between two batches
        self._carefully(self.finish)


def _seconds_left_to_profile(round: Round) -> float:
    return _PROFILED_SECONDS - sum(epoch.figures.seconds for epoch in round.epochs)


def _place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)
