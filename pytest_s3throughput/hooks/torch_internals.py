"""Our uses of torch's private attributes. Each use still works if its attribute is missing."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES


def shut_down(iterator: Any, at_once: bool = False) -> None:
    """End an iterator's workers. Without `at_once`, torch waits 5 s for each that is stuck."""
    if at_once:
        for worker in getattr(iterator, "_workers", ()):
            worker.terminate()
    with contextlib.suppress(AttributeError, RuntimeError, OSError):
        iterator._shutdown_workers()


def drop_persistent_workers(loader: Any, among: set[Any]) -> None:
    """Have the loader's next epoch start new workers, if its present ones are among these."""
    iterator = getattr(loader, "_iterator", None)
    if among.intersection(getattr(iterator, "_workers", ())):
        shut_down(iterator)
        loader._iterator = None


def workers_and_prefetch(iterator: Any) -> tuple[int, int] | None:
    workers = getattr(iterator, "_num_workers", None)
    if not isinstance(workers, int):
        return None
    return workers, getattr(iterator, "_prefetch_factor", 0) if workers else 0


def worker_pids(iterator: Any) -> list[int]:
    if not workers_and_prefetch(iterator):
        return []
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def with_workers(loader: Any, count: int) -> Any:
    """Return a copy of a DataLoader with that many workers, and the same dataset and sampler."""
    twin = copy.copy(loader)
    twin.num_workers = count
    twin._iterator = None
    twin.check_worker_number_rationality = lambda: None
    return twin


def is_map_style(iterator: Any) -> bool:
    return getattr(iterator, "_dataset_kind", None) == 0


def backlog_reader(iterator: Any) -> Callable[[], int] | None:
    """Return a function that counts the batches that workers were asked for and still owe."""
    try:
        queues = {iterator._worker_result_queue, iterator._data_queue}

        def backlog() -> int:
            if iterator._shutdown:
                return 0
            unfinished: int = iterator._tasks_outstanding
            for queue in queues:
                unfinished -= queue.qsize()
            return unfinished

        backlog()
    except (AttributeError, NotImplementedError):  # macOS has no qsize.
        return None
    return backlog


def batches_taken(iterator: Any) -> int | None:
    return getattr(iterator, "_num_yielded", None)


def is_running_out(iterator: Any) -> bool:
    """Return whether the workers are asked for fewer batches than their queue has room for."""
    try:
        asked_for: int = iterator._send_idx - iterator._rcvd_idx
        return bool(asked_for < iterator._num_workers * iterator._prefetch_factor)
    except AttributeError:
        return False


def has_cuda_context(device: int) -> bool:
    """Return whether this process has a context on the device, without creating one."""
    ask = getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", None)
    return bool(ask and ask(device))


def abort_nccl_communicators() -> None:
    """End this process's NCCL kernels. Its groups can then still be destroyed, but not used."""
    import torch
    from torch.distributed import distributed_c10d

    nccl = getattr(torch.distributed, "ProcessGroupNCCL", ())
    backends: list[Any] = []
    with contextlib.suppress(AttributeError):
        for group in list(distributed_c10d._world.pg_map):
            with contextlib.suppress(RuntimeError):  # It has no backend for CUDA.
                backends.append(group._get_backend(torch.device("cuda")))
    backends = [backend for backend in backends if isinstance(backend, nccl)]
    if not backends:
        return
    # Unless they are aborted as one, each can wait for a kernel of another.
    _call_first(backends[0], "_group_start")
    for backend in backends:
        _call_first(backend, "abort", "_shutdown", "_abort")  # The name varies with the release.
    _call_first(backends[0], "_group_end")


def _call_first(owner: object, *names: str) -> None:
    for name in names:
        if method := getattr(owner, name, None):
            with contextlib.suppress(RuntimeError):
                method()
            return


def default_store() -> Any:
    """Return the store of the process group that the user has started."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


# CUDA cannot be called in a forked child, so torch aborts a worker that frees an event, a stream or
# a tensor of CUDA's. A worker would do so when it collects the cyclic garbage that it inherited.
# `gc.freeze` would prevent that, but also hide what the collector costs the measured loader.

_owners: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_held: dict[int, list[object]] = {}
"""The owners that each forking thread holds until its fork has returned."""


def never_free_in_children(*owners: object) -> None:
    """Make the owners, and all that they refer to, immortal in every child that inherits them.

    In this process they are freed as before.
    """
    for owner in owners:
        with contextlib.suppress(TypeError):  # A list or None has no weak reference.
            _owners[id(owner)] = owner


def _hold() -> None:
    # This cannot wait for the child, where another library's hook may start a collection first.
    _held[threading.get_ident()] = [reference() for reference in _owners.valuerefs()]


def _let_go() -> None:
    _held.pop(threading.get_ident(), None)


def _hold_for_ever() -> None:
    # A reference that is never given back also outlasts the interpreter's shutdown.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_held.values())))


os.register_at_fork(before=_hold, after_in_parent=_let_go, after_in_child=_hold_for_ever)
