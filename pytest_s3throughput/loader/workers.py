"""Starts DataLoader workers quickly, and ends them with their owner.

`spawn` imports torch in each worker, and `fork` hangs once the parent has used s3fs or the AWS
Common Runtime. A fork server with everything imported has neither fault.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import psutil

from ..hooks.torch_internals import drop_persistent_workers
from ..meter.watchdog import STACK_SIGNAL, STACKS_VARIABLE

_backend_of: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
"""Maps each worker process to the backend of the test that started it."""


def context() -> Any:
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload([f"{__package__}.preload"])
    return forkserver


@functools.cache
def warm_up() -> None:
    """Start the fork server now, so that the first test does not pay for that."""
    process = context().Process(target=os.getpid)
    process.start()
    process.join()


@contextlib.contextmanager
def workers_for(backend: object) -> Iterator[None]:
    """Make each DataLoader whose workers began on another backend start new ones.

    Persistent workers outlive their test, and still have its endpoint and its keys.
    """
    children = multiprocessing.active_children()
    stale = {child for child in children if _backend_of.get(child) is not backend}
    torch_data = sys.modules.get("torch.utils.data")
    if stale and torch_data:
        for found in gc.get_objects():
            if issubclass(type(found), torch_data.DataLoader):
                drop_persistent_workers(found, stale)
    try:
        yield
    finally:
        _backend_of.update(dict.fromkeys(set(multiprocessing.active_children()) - stale, backend))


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
    """The built-in loader's `worker_init_fn`. It ends by calling the user's own."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = Portable(users_own)
        self._owner = os.getpid()
        self.refresh()

    def refresh(self) -> None:
        """Note the environment for the next workers, since the fork server's is out of date."""
        self._environment = dict(os.environ)

    def __call__(self, worker: int) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        if path := os.environ.get(STACKS_VARIABLE):
            with contextlib.suppress(OSError):
                faulthandler.register(STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_APPEND))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the owner's to handle.
        threading.Thread(target=self._follow_owner, name="s3throughput-orphan", daemon=True).start()
        if self._users_own.value:
            self._users_own.value(worker)

    def _follow_owner(self) -> None:
        # torch watches a worker's parent, but that is the fork server, which waits for the workers.
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = psutil.Process(self._owner)
            while owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)
