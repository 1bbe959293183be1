"""Keeps a forked child from freeing objects that may hold CUDA's events, streams or tensors.

CUDA cannot be called in a forked child, so torch aborts a worker that frees such an object. A
worker would do so when it collects the cyclic garbage that it inherited. `gc.freeze` would prevent
that too, but it would also hide what the collector costs the loader that is being measured.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref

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
