"""Notes when the loop's process receives its workers' batches, and what they hold."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ..runtime.roles import Role
from . import agent
from .channel import Slot
from .fetches import SAMPLING, TIMED_BATCHES
from .imports import when_imported
from .torch_internals import worker_pids, workers_and_prefetch

FRAME_ROLE = Role.PASSES_THROUGH

_STATE = "_s3throughput_hand_over"
_LISTENER = "_s3throughput_listener"
"""An iterator may keep a function here, which gets each message as it comes from a worker."""
_ITERATORS = {
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}
_DEEPEST_BATCH = 5
_WIDEST_BATCH = 512
"""The count of a batch's tensors goes no deeper, and looks at no more items of each container."""

pickled_datasets: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
"""The datasets that were pickled for workers which are not forked, by the first worker's PID."""


class Received(NamedTuple):
    """One wait for the next message of any of a DataLoader's workers."""

    pid: int
    workers: tuple[int, ...]
    began: float
    ended: float
    is_batch: bool
    """Otherwise a persistent worker said that it has begun another pass."""
    tensors: int = 0
    sampling: float = 0.0
    """The first batch has its number of tensors, and the seconds that the sampler took for it."""


@functools.cache
def install() -> None:
    for module, name in _ITERATORS.items():
        when_imported(module, functools.partial(_follow, name))


def _follow(name: str, module: Any) -> None:
    kind: Any = getattr(module, name, None)
    original = getattr(kind, "_get_data", None)
    if original is None:
        return

    @functools.wraps(original)
    def receive(self: Any, *arguments: object, **options: object) -> object:
        began = time.monotonic()
        message = original(self, *arguments, **options)
        ended = time.monotonic()
        state = vars(self)
        if _LISTENER in state:
            state[_LISTENER](message)
        channel = agent.listening()
        if channel and channel.owner == os.getpid():
            epoch = channel.slots[Slot.EPOCH]
            if _STATE not in state or state[_STATE].epoch != epoch:
                state[_STATE] = _Receipts(self, epoch)
            if note := state[_STATE].note(self, message, began, ended):
                agent.send(channel, note)
        return message

    kind._get_data = receive  # noqa: SLF001


class _Receipts:
    """What one iterator has received in one epoch."""

    def __init__(self, iterator: Any, epoch: int) -> None:
        self.epoch = epoch
        self._workers = tuple(worker_pids(iterator))
        self._batches = 0
        if self._workers and not _has_forked(iterator):
            dataset = vars(iterator).get("_dataset")
            if hasattr(dataset, "__weakref__"):
                pickled_datasets[self._workers[0]] = dataset

    def note(self, iterator: Any, message: object, began: float, ended: float) -> Received | None:
        if self._batches >= TIMED_BATCHES * len(self._workers):
            return None
        match message:
            case (int(), batch):
                self._batches += 1
                note = Received(os.getpid(), self._workers, began, ended, is_batch=True)
                if self._batches > 1:
                    return note
                tensors = _tensors_in(batch, _DEEPEST_BATCH)
                return note._replace(tensors=tensors, sampling=vars(iterator).pop(SAMPLING, 0))
        return Received(os.getpid(), self._workers, began, ended, is_batch=False)


def _has_forked(iterator: Any) -> bool:
    worker = vars(iterator)["_workers"][0]
    method = getattr(worker, "_start_method", None)
    return (method or multiprocessing.get_start_method(allow_none=True)) == "fork"


def _tensors_in(part: object, depth: int) -> int:
    """Count a batch's tensors without calling any code of the user's, which may change it."""
    if isinstance(part, sys.modules["torch"].Tensor):
        return 1
    if not depth:
        return 0
    if isinstance(part, list | tuple):
        items = list.__iter__(part) if isinstance(part, list) else tuple.__iter__(part)
    elif isinstance(part, dict):
        items = iter(dict.values(part))
    elif type(part).__dictoffset__:
        items = iter(vars(part).values())
    else:
        return 0
    return sum(_tensors_in(item, depth - 1) for item in itertools.islice(items, _WIDEST_BATCH))


# The loop gets batches in their order, so one late worker hides how early the others were.


def first_arrivals(iterator: Any, clock: Callable[[], float]) -> list[float]:
    """Return a list that gets a time for each worker. It stays empty for any other iterator."""
    times: list[float] = []
    workers, _ = workers_and_prefetch(iterator) or (0, 0)

    def note(message: object) -> None:
        match message:
            case (int(number), _) if number < workers and len(times) < workers:
                times.append(clock())

    if workers > 1 and hasattr(type(iterator), "_get_data"):
        install()
        vars(iterator)[_LISTENER] = note
    return times
