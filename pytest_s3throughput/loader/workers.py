"""Starts DataLoader workers quickly, and ends them with their owner.

`spawn` imports torch in each worker, and `fork` hangs once the parent has used s3fs or the AWS
Common Runtime. A fork server with everything imported has neither fault.
"""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import cloudpickle
import psutil

from ..meter.watchdog import STACK_SIGNAL, STACKS_VARIABLE

_warm = threading.Event()


def context() -> Any:
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload([f"{__package__}.preload"])
    return forkserver


def warm_up() -> None:
    """Start the fork server now, so that the first test's start-up is like the others'."""
    if not _warm.is_set():
        process = context().Process(target=os.getpid)
        process.start()
        process.join()
        _warm.set()


class Portable:
    """Carries lambdas, and whatever a test module defines, to a worker that cannot import them."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        test_modules = [
            module
            for name, module in list(sys.modules.items())
            if (name.rpartition(".")[2].startswith(("test_", "conftest")) or name.endswith("_test"))
            and name == getattr(module, "__name__", None)
        ]
        for module in test_modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return _unpack, (cloudpickle.dumps(self.value),)
        finally:
            for module in test_modules:
                cloudpickle.unregister_pickle_by_value(module)


def _unpack(data: bytes) -> Portable:
    return Portable(pickle.loads(data))


class Setup:
    """A worker_init_fn."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = Portable(then)
        self._owner = os.getpid()
        self.refresh()

    def refresh(self) -> None:
        """A fork server keeps the environment that it started with; workers need today's."""
        self._environment = dict(os.environ)

    def __call__(self, worker: int) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        if path := os.environ.get(STACKS_VARIABLE):
            with contextlib.suppress(OSError):
                faulthandler.register(STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_APPEND))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the owner's to handle
        threading.Thread(target=self._follow_owner, name="s3throughput-orphan", daemon=True).start()
        if self._then.value:
            self._then.value(worker)

    def _follow_owner(self) -> None:
        # torch watches a worker's parent, but that is the fork server, which waits for the workers.
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = psutil.Process(self._owner)
            while owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)
