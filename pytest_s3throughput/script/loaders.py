"""What can be told of a script's loader from outside: its arguments, its origin and its use.

Both the observer of `run` and the driver of `check` use this.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ..hooks.sources import Site, SourceFiles, own_site
from ..meter.context import ReadingContext
from ..meter.loaders import attribute, facts_of, is_a, length_of
from ..meter.monitor import Monitor
from ..meter.reads import ReadHistory
from ..runtime.roles import Role
from .choice import has_gradients, is_shuffled, leaning, words_in
from .records import Description, Orders

FRAME_ROLE = Role.PASSES_THROUGH


_COUNTERS = {"step", "i", "it", "iter", "iteration", "iter_num", "idx", "index", "batch_idx"}


class Calls:
    """A loader each of whose batches is the result of one call. An argument `step` counts up."""

    def __init__(self, call: functools.partial[Any]) -> None:
        self._function = call.func
        self._arguments = inspect.signature(call.func).bind(*call.args, **call.keywords)
        given = self._arguments.arguments
        self._counters = {name: given[name] for name in _COUNTERS if type(given.get(name)) is int}

    def __iter__(self) -> Iterator[Any]:
        arguments = self._arguments
        for number in itertools.count():
            for name, first in self._counters.items():
                arguments.arguments[name] = first + number
            try:
                yield self._function(*arguments.args, **arguments.kwargs)
            except StopIteration:
                return
            except IndexError:  # The counter has passed the end of the data.
                if number and self._counters:
                    return
                raise


def describe(loader: object) -> Description:
    dataset = attribute(loader, "dataset")
    facts = facts_of(loader)
    call = attribute(loader, "function_call")
    words = words_in(call) if call else []
    return Description(
        kind=f"{call.func.__name__}({', '.join(map(repr, words))})"
        if call
        else type(loader).__name__,
        dataset=None if dataset is None else type(dataset).__name__,
        length=None if is_a(dataset, "IterableDataset") else length_of(dataset),
        batch_size=facts.size or facts.likely_size,
        workers=attribute(loader, "num_workers") or 0,
        is_shuffled=is_shuffled(loader),
        has_gradients=has_gradients(),
        is_for_evaluation=any(leaning(word) < 0 for word in words),
    )


class Sites:
    """Knows the line of the user's that made each living loader."""

    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        self._by_id: dict[int, Site] = {}

    def note(self, loader: object) -> None:
        if site := own_site(self._files, inspect.currentframe()):
            self._by_id[id(loader)] = site
            weakref.finalize(loader, self._by_id.pop, id(loader), None).atexit = False

    def place_of(self, loader: object) -> str | None:
        wrapped = attribute(loader, "base_dataloader")  # accelerate's adapters have one.
        site = self._by_id.get(id(loader)) or self._by_id.get(id(wrapped))
        return site.place(self._files) if site else None


def reading_context(
    orders: Orders, monitor: Monitor, files: SourceFiles, sees_store: bool
) -> ReadingContext:
    """`sees_store` says that the simulator's requests, if there is one, are all this process's."""
    context = ReadingContext(monitor, files=files)
    server = orders.server
    if server and sees_store:
        monitor.count_traffic = server.traffic
        monitor.read_served = server.served
        context.take_log = server.take_log
        context.reads_without_dataset = ReadHistory(
            functools.partial(server.take_reads, orders.pid)
        )
    else:
        context.reads.has_missed_the_start = True
    return context


def rank_and_ranks() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    ranks = os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdigit() and ranks.isdigit() else (0, 1)
