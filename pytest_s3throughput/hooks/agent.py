"""Installs our hooks and the channel in each of a loader's workers, and marks the step's notes.

All meters of a process share one channel, since a worker may outlive its meter.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import context, reduction, util
from types import FrameType
from typing import Any, NamedTuple

from ..runtime.roles import Role, role_of
from . import children
from .channel import Channel, Slot

Hook = Callable[[], None]

# These are global, as the patches and the start of a process are.
_channel: Channel | None = None
_agents: weakref.WeakSet[Agent] = weakref.WeakSet()
_inherited_agent: Agent | None = None
"""A worker that was not forked keeps its agent alive here."""
_thread = threading.local()
_was_started_by_step = False


class Agent:
    """Has new workers run its hooks, until it is dismissed or collected.

    A hook may be run more than once in a process.
    """

    def __init__(self, everywhere: Iterable[Hook], in_workers: Iterable[Hook] = ()) -> None:
        self.hooks = (*everywhere, *in_workers)
        _agents.add(self)
        _follow_forks()
        children.send_to_workers(_pack)
        for hook in everywhere:
            hook()

    def dismiss(self) -> None:
        _agents.discard(self)


def _all_hooks() -> tuple[Hook, ...]:
    return tuple(dict.fromkeys(hook for agent in list(_agents) for hook in agent.hooks))


@functools.cache
def _follow_forks() -> None:
    def renew_lock() -> None:
        if _channel:
            _channel.after_fork()

    def run_hooks(_: object) -> None:
        global _was_started_by_step
        _was_started_by_step |= _is_in_step()  # This is still the stack that forked.
        for hook in _all_hooks():
            hook()

    os.register_at_fork(after_in_child=renew_lock)
    util.register_after_fork(Agent, run_hooks)


def _pack() -> Hook | None:
    """Return the call that gives a worker which is not forked our channel and our hooks."""
    if not (_channel and _agents and context.get_spawning_popen()):
        return None
    descriptor = reduction.DupFd(_channel.descriptor)
    return functools.partial(_join, descriptor, _all_hooks(), _was_started_by_step or _is_in_step())


def _join(descriptor: Any, hooks: tuple[Hook, ...], was_started_by_step: bool) -> None:
    global _channel, _inherited_agent, _was_started_by_step
    _channel = Channel(descriptor.detach())
    _was_started_by_step = was_started_by_step
    _inherited_agent = Agent(hooks)


def own_channel() -> Channel | None:
    """Return the channel that this process owns, or None if the system has no room for one."""
    global _channel, _was_started_by_step
    if not _channel or _channel.owner != os.getpid():
        _channel = None
        _was_started_by_step = False
        with contextlib.suppress(OSError):
            _channel = Channel()
    return _channel


def listening() -> Channel | None:
    """Return the channel, while an epoch is open in the process that owns it."""
    return _channel if _channel and _channel.slots[Slot.EPOCH] else None


def count(slot: Slot) -> None:
    """Add one to a shared number, whether or not an epoch is open."""
    if _channel:
        _channel.send(None, (slot, 1))


def counted(slot: Slot) -> int:
    return _channel.slots[slot] if _channel else 0


def auditing() -> Channel | None:
    """Return the channel, while an audit wants to know which reads succeed."""
    if _channel and (_channel.slots[Slot.EPOCH] or _channel.slots[Slot.LISTENERS]):
        return _channel
    return None


class OfStep(NamedTuple):
    """Wraps a note that comes from the training step, or from a process that the step started."""

    note: object


def runs_a_loop() -> None:
    """Count what this thread does outside a loader as the step's work, from now on."""
    _thread.has_loop = True


def attributed(channel: Channel, note: object) -> object:
    """Return the note, wrapped in `OfStep` if the caller works for the step."""
    is_of_step = _is_in_step() if channel.owner == os.getpid() else _was_started_by_step
    return OfStep(note) if is_of_step else note


def send(channel: Channel, note: object) -> None:
    """Send a note, marked as the step's if the caller works for the step."""
    channel.send(attributed(channel, note))


def _is_in_step() -> bool:
    """Return whether this thread runs a measured loop, and is outside the loader."""
    if not (listening() and getattr(_thread, "has_loop", False)):
        return False
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame:
        if _calls_workload(str(frame.f_globals.get("__name__"))):
            return False
        frame = frame.f_back
    return True


@functools.lru_cache(maxsize=1024)  # Each request asks this of every frame on its stack.
def _calls_workload(module: str) -> bool:
    return Role.CALLS_WORKLOAD in role_of(module)


class Caller(NamedTuple):
    module: str
    file: str
    line: int


def callers(frame: FrameType | None, most: int = 40) -> tuple[Caller, ...]:
    """Return the places on the stack of `frame`, the innermost first."""
    found: list[Caller] = []
    while frame and len(found) < most:
        module = str(frame.f_globals.get("__name__"))
        found.append(Caller(module, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(found)
