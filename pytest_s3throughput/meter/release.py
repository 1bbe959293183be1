"""Frees the ranks that wait in a collective for one that has failed.

gloo's collectives end with an error once the failed rank hangs up. NCCL's go on spinning on the
device until every rank aborts its own communicators, and the host may be blocked behind them. So
each rank has a thread that looks for failures in the store that the ranks share.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .cuda import wait_for_devices
from .process_groups import ProcessGroups
from .torch_internals import abort_nccl_communicators

_GRACE = 3
"""In this many seconds, the other ranks may still end a collective by themselves."""
_POLL = 0.5
"""This is short beside the grace, and light on a store that a thousand ranks share."""
_ABORT_SECONDS = 30
"""An abort waits for the other ranks of the host, and never ends if one of them hangs."""
_THREAD = "s3throughput-watchdog"


class _State(NamedTuple):
    failed_first: bool
    has_hung_up: bool
    is_stuck: bool


class Release:
    """Serves one failure. All ranks make theirs at the same point."""

    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._store = groups.new_store()
        self._hang_up_at = math.inf
        self._ends_the_test = False
        self._failed_first = False
        self._has_hung_up = False
        self._has_aborted = False
        self._is_over = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name=_THREAD, daemon=True)
        self._thread.start()

    def announce_failure(self, ends_the_test: bool) -> None:
        self._ends_the_test = ends_the_test
        self._hang_up_at = time.monotonic() + _GRACE
        with contextlib.suppress(RuntimeError):  # If the store is gone, the next vote says so.
            self._failed_first = self._store.add("failures", 1) == 1

    def settle(self) -> int | None:
        """Leave every rank with groups that work, once all have heard of the failure.

        If collectives had to be ended by force, return the rank that failed first.
        """
        self._stop()
        is_stuck = self._has_aborted or _device_is_stuck()
        states = self._groups.exchange(_State(self._failed_first, self._has_hung_up, is_stuck))
        if any(state.is_stuck for state in states) and not self._has_aborted:
            _abort()
        self._thread.join(_ABORT_SECONDS)
        if not any(state.is_stuck or state.has_hung_up for state in states):
            return None
        self._groups.renew_default()
        return next((rank for rank, state in enumerate(states) if state.failed_first), None)

    def give_up(self) -> None:
        """Free this rank alone, since another one no longer answers."""
        self._stop()
        if not self._has_aborted and _device_is_stuck():
            _abort()

    def close(self) -> None:
        self._stop()
        self._thread.join(_GRACE)

    def _stop(self) -> None:
        with self._lock:
            self._is_over.set()

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store ends with the process that serves it.
            while not self._is_over.wait(_POLL):
                if self._store.add("failures", 0):
                    self._hang_up_if_due()
                    self._abort_if_stuck()

    def _hang_up_if_due(self) -> None:
        with self._lock:
            if time.monotonic() > self._hang_up_at and not self._is_over.is_set():
                self._hang_up_at = math.inf
                self._has_hung_up = True
                self._groups.hang_up(on_models=self._ends_the_test)

    def _abort_if_stuck(self) -> None:
        if self._has_aborted or not (self._store.add("stuck", 0) or _device_is_stuck()):
            return
        self._store.add("stuck", 1)
        with self._lock:
            self._has_aborted = not self._is_over.is_set()
        if self._has_aborted:
            _abort()


def _device_is_stuck() -> bool:
    return not _returns_within(_GRACE, wait_for_devices)


def _abort() -> None:
    _returns_within(_ABORT_SECONDS, abort_nccl_communicators)


def _returns_within(seconds: float, function: Callable[[], None]) -> bool:
    def call() -> None:
        with contextlib.suppress(RuntimeError):  # After an error on a device, every call raises it.
            function()

    thread = threading.Thread(target=call, name=_THREAD, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
