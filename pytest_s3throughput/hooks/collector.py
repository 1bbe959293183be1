"""Keeps the total of the time that this process spends in the garbage collector.

The callback is made of native functions alone. Python would run a pending signal handler inside a
callback that is written in Python, and then swallow its KeyboardInterrupt.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import operator
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator

total = deque([0.0], maxlen=1)
"""Its one item is the seconds so far. Reading that is quick enough for the meter's loop."""
by_thread: defaultdict[int, float] = defaultdict(float)
"""The same seconds, by the ident of the thread that set the collector off."""
_FROZEN_BY_PYTHON = 1000
"""Python 3.12 counts a few hundred immortal objects of its own as frozen."""


def readings(cell: deque[float]) -> Iterator[float]:
    """Return an iterator that gives the cell's one item at each step, and runs no Python code."""
    return map(operator.itemgetter(0), itertools.repeat(cell))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Make many objects without setting off a full collection, which takes 0.2 s with torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Make objects that live for ever, as an import does, and keep them from the young generations.

    Otherwise they would count towards the next full collection, here and in each forked worker.
    """
    # A user who has turned the collector off, or has frozen objects, manages the generations.
    may_promote = gc.isenabled() and gc.get_freeze_count() < _FROZEN_BY_PYTHON
    if may_promote:
        gc.collect(1)  # Young garbage, which may hold a checkpoint, must not be promoted too.
    with paused():
        yield
        if may_promote:
            gc.freeze()
            gc.unfreeze()  # This puts every object in the oldest generation.


@functools.cache
def install() -> None:
    began = deque([time.perf_counter()], maxlen=1)
    clock = iter(time.perf_counter, None)
    pauses, pauses_again = itertools.tee(map(operator.sub, clock, readings(began)))
    add_to_total = map(total.append, itertools.accumulate(pauses))
    threads = iter(threading.get_ident, None)
    threads_totals = map(operator.add, map(by_thread.__getitem__, threads), pauses_again)
    add_to_thread = map(by_thread.__setitem__, threads, threads_totals)

    class Phases:
        start = _advancing(map(began.append, clock))
        stop = _advancing(zip(add_to_total, add_to_thread, strict=True))

    # The collector calls this with "start" or "stop", and with details that serve as the default.
    gc.callbacks.append(functools.partial(getattr, Phases()))


def _advancing(steps: Iterator[object]) -> property:
    """Return a property that takes the iterator's next step whenever it is read."""
    return property(functools.partial(next, steps))
