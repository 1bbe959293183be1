"""Calls a save or a load, and waits for it. A profile shows only what this module calls."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import subprocess
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ..hooks.devices import wait_for_current_streams, wait_for_devices
from ..runtime.roles import Role

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH

Save = Callable[[Any, str], object]
Load = Callable[[str], object]


def begin_save(save: Save, state: object, uri: str) -> object:
    """Save until training could go on, and return what is still to be waited for, or None."""
    returned: Any = _awaited(save(state, uri))
    if hasattr(returned, "upload_completion"):  # It is torch's AsyncSaveResponse.
        returned.staging_completion.result()
        returned = returned.upload_completion
    wait_for_current_streams()  # The next step would queue behind a non-blocking copy.
    return returned if _is_pending(returned) else None


def _is_pending(value: object) -> bool:
    if isinstance(value, list | tuple | set):
        return any(map(_is_pending, value))
    is_thread = hasattr(value, "is_alive") and hasattr(value, "join")
    return is_thread or any(callable(getattr(value, name, None)) for name in ("result", "wait"))


def wait_for(pending: Any) -> None:
    """Wait for a future of any kind, a thread, a process, or a list of them."""
    if not _is_pending(pending):
        return
    if isinstance(pending, list | tuple | set):
        for part in pending:
            wait_for(part)
    elif callable(getattr(pending, "result", None)):
        wait_for(pending.result())
    elif isinstance(pending, subprocess.Popen):
        if pending.wait():
            raise subprocess.CalledProcessError(pending.returncode, pending.args)
    elif hasattr(pending, "is_alive"):
        pending.join()
        if code := getattr(pending, "exitcode", 0):
            raise ChildProcessError(f"its process ended with code {code}")
    elif hasattr(pending, "successful"):  # A pool's AsyncResult raises its error only in `get`.
        pending.get()
    else:
        pending.wait()


@contextlib.contextmanager
def raising_for_threads() -> Iterator[None]:
    """Raise the first error that ended a thread which was started meanwhile."""
    earlier = set(threading.enumerate())
    usual = threading.excepthook
    errors = []

    def note(ended: threading.ExceptHookArgs) -> None:
        if ended.thread in earlier or not isinstance(ended.exc_value, Exception):
            usual(ended)
        else:
            errors.append(ended.exc_value)

    threading.excepthook = note
    try:
        yield
    finally:
        threading.excepthook = usual
    if errors:
        raise errors[0]


def load_state(load: Load, uri: str) -> object:
    state = _awaited(load(uri))
    wait_for_devices()
    return state


def _awaited(value: object) -> object:
    async def outcome(awaitable: Awaitable[object]) -> object:
        return await awaitable

    return asyncio.run(outcome(value)) if inspect.iscoroutine(value) else value
