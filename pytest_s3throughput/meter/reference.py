"""A fixed piece of work, whose CPU time tells how fast the machine is today."""

from __future__ import annotations

import random
import time
import zlib

_TRIES = 12
_SECOND_LOOKS, _PAUSE = 8, 0.3


def settled_reference(expected: float | None) -> float:
    """A shared host's cores slow down for a second or two at times, which must excuse nothing."""
    best = reference_seconds()
    for _ in range(_SECOND_LOOKS):
        if expected is None or best <= expected:
            break
        time.sleep(_PAUSE)
        best = min(best, reference_seconds())
    return best


def reference_seconds() -> float:
    """The best of several tries, in this thread's CPU time, which a neighbour leaves alone.

    The work is native and makes few objects, so that nothing the code under test switches on (a
    tracer, tracemalloc) passes for a slow machine. Saved runs hold its time: never change it.
    """
    draw = random.Random(0).random
    numbers = [draw() for _ in range(20_000)]
    text = bytes(int(32 * number * number) for number in numbers) * 2

    def timed() -> float:
        began = time.thread_time()
        sorted(numbers)
        for level in (1, 6, 9):
            zlib.decompress(zlib.compress(text, level))
        return time.thread_time() - began

    return min(timed() for _ in range(_TRIES))
