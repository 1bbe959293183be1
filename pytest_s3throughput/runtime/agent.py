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
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import context, reduction, util
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .channel import Channel, Slot

Hook = Callable[[], None]
_KEY = "s3throughput-agent"

# Global, as the patches and the start of a process are.
_channel: Channel | None = None
_agents: weakref.WeakSet[Agent] = weakref.WeakSet()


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
    global _channel
    if not _channel or _channel.owner != os.getpid():
        _channel = None
        with contextlib.suppress(OSError):
            _channel = Channel()
    return _channel


def listening() -> Channel | None:
    """The channel, while an epoch is open in the process that owns it."""
    return _channel if _channel and _channel.slots[Slot.EPOCH] else None


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """A library that changes what we patch costs us the observation, and the user nothing."""

    def apply(module: ModuleType) -> None:
        with contextlib.suppress(AttributeError):
            patch(module)

    if module := sys.modules.get(name):
        apply(module)
    else:
        import wrapt

        wrapt.register_post_import_hook(apply, name)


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
        for hook in _hooks():
            hook()

    os.register_at_fork(after_in_child=lambda: _channel.after_fork() if _channel else None)
    util.register_after_fork(Agent, run_hooks)


class _Invitation:
    def __init__(self, agent: Agent | None = None) -> None:
        self._agent = agent  # keeps a worker's alive

    def __reduce__(self) -> tuple[object, ...]:
        if _channel and _agents and context.get_spawning_popen():
            return _join, (reduction.DupFd(_channel.descriptor), _hooks())
        return tuple, ()


def _join(descriptor: Any, hooks: tuple[Hook, ...]) -> _Invitation:
    global _channel
    _channel = Channel(descriptor.detach())
    return _Invitation(Agent(hooks))
