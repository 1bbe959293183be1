"""Wakes the sampler, and gets it the GIL before the thread that held it can move on.

A thread that holds the GIL in native code gives it up when the call returns, and stays on that line
until its next turn. Waiters get their turns in the order in which they began to wait, but each one
begins anew whenever a switch interval has passed. So in a pool of threads the order is random, and
a sampler that only slept would miss such a line nearly half of the time.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
import threading
import time
from collections.abc import Callable

# From linux/prctl.h and timerfd.h.
_PR_SET_TIMERSLACK = 29
_TFD_TIMER_ABSTIME = 1

_PATIENCE = 1.0
"""The sampler keeps its place for this many seconds, which outlasts the turns of a whole pool."""
_SECONDS_BETWEEN_KNOCKS = 0.001
"""A knock may be over before the sampler has had a core, so it is repeated until the look."""


class Alarm:
    """A wait that another thread can cut short."""

    def __init__(self, has_ended: Callable[[], bool]) -> None:
        self._has_ended = has_ended
        self._rung = threading.Event()

    def wait_until(self, due: float, has_rivals: bool) -> None:
        """Wait for a time of `time.monotonic`, unless the profile has ended.

        `has_rivals` says that other threads may be waiting for the GIL by then.
        """
        self._rung.clear()
        if not self._has_ended():
            time.sleep(0)  # Even if the time has passed, the other threads get their turn.
            self._rung.wait(due - time.monotonic())

    def ring(self) -> None:
        """Cut the wait short, once the profile has ended."""
        self._rung.set()

    def close(self) -> None:
        pass


class _PatientAlarm(Alarm):
    """Lets the sampler keep its place in the queue for the GIL.

    A long timer slack keeps Linux from ending the sampler's switch interval, while a timerfd, which
    has no slack, still wakes it on time. Only a waiter whose interval has ended asks the holder to
    let go. So a second thread *knocks*: it waits for the GIL beside the sampler, only to ask that.
    """

    def __init__(self, has_ended: Callable[[], bool]) -> None:
        super().__init__(has_ended)
        self._libc = ctypes.PyDLL(None, use_errno=True)  # Calls through PyDLL keep the GIL.
        self._timers: list[int] = []
        self._lock = threading.Lock()
        """It keeps `ring` from a descriptor that has been closed, and may be another file's."""
        self._knocker = threading.Thread(
            target=self._knock, name=threading.current_thread().name, daemon=True
        )
        try:
            self._wake_timer = self._new_timer()
            self._knock_timer = self._new_timer()
            self._is_knocking = True
            self._knocker.start()
        except BaseException:
            self._close_timers()
            raise

    def wait_until(self, due: float, has_rivals: bool) -> None:
        self._set(self._wake_timer, due)
        if self._has_ended():
            return
        if not has_rivals:  # A knock would only cost the loader another switch.
            os.read(self._wake_timer, 8)
            return
        self._set(self._knock_timer, due, _SECONDS_BETWEEN_KNOCKS)
        self._set_slack(_PATIENCE)
        os.read(self._wake_timer, 8)
        self._set_slack(0)
        self._set(self._knock_timer, 0)

    def ring(self) -> None:
        with self._lock:
            if self._timers:
                self._set(self._wake_timer, time.monotonic())

    def close(self) -> None:
        self._is_knocking = False
        self._set(self._knock_timer, time.monotonic())
        self._knocker.join(_PATIENCE)
        self._close_timers()

    def _knock(self) -> None:
        with contextlib.suppress(OSError):  # A worker may close all that it does not know.
            while self._is_knocking:
                os.read(self._knock_timer, 8)

    def _new_timer(self) -> int:
        timer: int = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if timer < 0:
            raise OSError(ctypes.get_errno(), "cannot make a timer")
        self._timers.append(timer)
        return timer

    def _close_timers(self) -> None:
        with self._lock:
            while self._timers:
                with contextlib.suppress(OSError):
                    os.close(self._timers.pop())

    def _set(self, timer: int, due: float, period: float = 0) -> None:
        """Have a timer expire at `due`, and then after each period. A time of 0 stops it."""
        times = [*divmod(int(period * 1e9), 10**9), *divmod(int(due * 1e9), 10**9)]
        self._libc.timerfd_settime(timer, _TFD_TIMER_ABSTIME, struct.pack("4l", *times), None)

    def _set_slack(self, seconds: float) -> None:
        """Set by how much this thread's timeouts may come late. 0 restores the default."""
        self._libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(int(seconds * 1e9)))


def new_alarm(has_ended: Callable[[], bool]) -> Alarm:
    """Return the best alarm that this system allows. Its thread takes the caller's name."""
    if sys.platform != "linux":
        return Alarm(has_ended)
    try:
        return _PatientAlarm(has_ended)
    except (OSError, RuntimeError):  # The process may be allowed no more files or threads.
        return Alarm(has_ended)
