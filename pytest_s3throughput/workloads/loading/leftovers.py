"""Persistent workers that outlive a test, and with them its endpoint and keys."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import sys
import weakref
from collections.abc import Iterator

from ...meter.torch_internals import drop_persistent_workers

_started_on: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
"""For each worker process, the backend of the test that started it."""


@contextlib.contextmanager
def workers_for(backend: object) -> Iterator[None]:
    """Makes each DataLoader whose workers began elsewhere start new ones for its next epoch."""
    stale = {
        one for one in multiprocessing.active_children() if _started_on.get(one) is not backend
    }
    if stale and (data := sys.modules.get("torch.utils.data")):
        for found in gc.get_objects():
            if issubclass(type(found), data.DataLoader):
                drop_persistent_workers(found, stale)
    try:
        yield
    finally:
        _started_on.update(dict.fromkeys(set(multiprocessing.active_children()) - stale, backend))
