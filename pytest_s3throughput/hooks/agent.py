"""Gets our hooks, and the channel, into each worker that multiprocessing starts.

A forked worker inherits them. One that is spawned, or comes from a fork server, unpickles them with
its `Process`. All meters of a process share one channel, since a worker may outlive its meter.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import context, reduction, util
from types import FrameType
from typing import Any, NamedTuple

from ..runtime.roles import Role, role_of
from .channel import Channel, Slot

Hook = Callable[[], None]
_KEY = "s3throughput-agent"

# Global, as the patches and the start of a process are.
_channel: Channel | None = None
_agents: weakref.WeakSet[Agent] = weakref.WeakSet()
_thread = threading.local()
_step_started_us = False


class Agent:
    """Until it is dismissed or collected, new workers run its hooks. Each must be idempotent."""

    def __init__(self, everywhere: Iterable[Hook], in_workers: Iterable[Hook] = ()) -> None:
        self.hooks = (*everywhere, *in_workers)
        _agents.add(self)
        _follow_forks()
        _config()[_KEY] = _Invitation()
        for hook in everywhere:
            hook()

    def dismiss(self) -> None:
        _agents.discard(self)
        if not _agents:
            _config().pop(_KEY, None)


def own_channel() -> Channel | None:
    """Made on first use. None if the system has no room for one."""
    global _channel, _step_started_us
    if not _channel or _channel.owner != os.getpid():
        _channel, _step_started_us = None, False
        with contextlib.suppress(OSError):
            _channel = Channel()
    return _channel


def listening() -> Channel | None:
    """The channel, while an epoch is open in the process that owns it."""
    return _channel if _channel and _channel.slots[Slot.EPOCH] else None


def auditing() -> Channel | None:
    """The channel, while an audit wants to know which reads succeed."""
    if _channel and (_channel.slots[Slot.EPOCH] or _channel.slots[Slot.LISTENERS]):
        return _channel
    return None


class OfStep(NamedTuple):
    """A note of the step's doing, or of a process that it started, as a validation does."""

    note: object


def runs_a_loop() -> None:
    """What this thread does outside a loader is from now on the step's."""
    _thread.has_loop = True


def attributed(channel: Channel, note: object) -> object:
    is_steps = _is_in_step() if channel.owner == os.getpid() else _step_started_us
    return OfStep(note) if is_steps else note


def _is_in_step() -> bool:
    if not (listening() and getattr(_thread, "has_loop", False)):
        return False
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame and Role.CALLS_WORKLOAD not in role_of(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return frame is None


class Caller(NamedTuple):
    module: str
    file: str
    line: int


def callers(frame: FrameType | None, most: int = 40) -> tuple[Caller, ...]:
    """The innermost first."""
    found: list[Caller] = []
    while frame and len(found) < most:
        module = str(frame.f_globals.get("__name__"))
        found.append(Caller(module, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(found)


def _config() -> dict[str, object]:
    """Each new `Process` copies this."""
    found: dict[str, object] = vars(multiprocessing.current_process())["_config"]
    return found


def _hooks() -> tuple[Hook, ...]:
    return tuple(dict.fromkeys(hook for agent in list(_agents) for hook in agent.hooks))


@functools.cache
def _follow_forks() -> None:
    def run_hooks(_: object) -> None:
        global _step_started_us
        _step_started_us |= _is_in_step()  # this is still the stack that forked
        for hook in _hooks():
            hook()

    os.register_at_fork(after_in_child=lambda: _channel.after_fork() if _channel else None)
    util.register_after_fork(Agent, run_hooks)


class _Invitation:
    def __init__(self, agent: Agent | None = None) -> None:
        self._agent = agent  # keeps a worker's alive

    def __reduce__(self) -> tuple[object, ...]:
        if _channel and _agents and context.get_spawning_popen():
            is_steps = _step_started_us or _is_in_step()
            return _join, (reduction.DupFd(_channel.descriptor), _hooks(), is_steps)
        return tuple, ()


def _join(descriptor: Any, hooks: tuple[Hook, ...], is_steps: bool) -> _Invitation:
    global _channel, _step_started_us
    _channel, _step_started_us = Channel(descriptor.detach()), is_steps
    return _Invitation(Agent(hooks))
