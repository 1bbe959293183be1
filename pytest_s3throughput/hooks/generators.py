"""Finds the random generators that a worker draws from, and marks their streams.

A mark is a few bytes that follow a rare pattern in a generator's output. So two workers on one
stream share some marks, even if one has drawn more than the other. We draw only from copies.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import random
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..runtime.roles import Role
from .agent import Caller

FRAME_ROLE = Role.MEASURES

_BATCHES_WATCHED = 6
"""A generator that is in use changes within this many batches. Later batches cost nothing."""
_STREAM_BYTES = 1 << 18
"""This much of a stream is searched for marks, which covers what a batch or two draw."""
_MARK = re.compile(rb"\x00[\x00-\x0f](.{8})", re.DOTALL)
"""It matches once in 4,096 bytes, which gives a stream about 64 marks."""
# These bound the search, since a dataset may hold millions of objects.
_MOST_OBJECTS = 1000
_MOST_ITEMS = 32
_OPAQUE = ("botocore", "aiobotocore", "boto3", "s3fs", "fsspec", "logging", "threading")
_CONTAINERS = (list, tuple, dict, OrderedDict, set)
_PLAIN = (str, bytes, int, float, bool, type(None), type, ModuleType)


class Drawn(NamedTuple):
    """A generator that this worker keeps drawing from."""

    pid: int
    loader: int
    name: str
    holder: Caller | None
    """The class or module that holds it; None for a global one."""
    marks: frozenset[object]


class _Found(NamedTuple):
    name: str
    holder: Caller | None
    generator: Any


class GeneratorWatch:
    """Tells which generators change from batch to batch.

    The first batch is no evidence: workers rightly shuffle their shards alike, and then split them.
    """

    def __init__(self, dataset: object, collate: object, is_iterable: bool) -> None:
        self._roots = [("self", dataset), ("collate_fn", collate)]
        self._changes_needed = 2 if is_iterable else 1
        self._states: dict[_Found, list[object]] = {}
        self._batches = 0

    @property
    def is_done(self) -> bool:
        return self._batches >= _BATCHES_WATCHED

    def after_batch(self, loader: int) -> list[Drawn]:
        self._batches += 1
        drawn = []
        with contextlib.suppress(Exception):  # A user's object may raise anything.
            if self._batches == 1:
                self._states = {found: [] for found in _generators(self._roots)}
        for found, states in list(self._states.items()):
            with contextlib.suppress(Exception):
                state = _state_of(found.generator)
                if state not in states:
                    states.append(state)
                if len(states) > self._changes_needed:
                    marks = _marks(states[0])
                    drawn.append(Drawn(os.getpid(), loader, found.name, found.holder, marks))
                    del self._states[found]
        return drawn


def _state_of(generator: Any) -> object:
    if hasattr(generator, "initial_seed"):  # This is torch's, whose seed names its stream.
        return generator.initial_seed(), generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def _marks(state: Any) -> frozenset[object]:
    if isinstance(state, tuple):
        return frozenset(state[:1])
    copy = pickle.loads(state)
    stream = (copy.randbytes if isinstance(copy, random.Random) else copy.bytes)(_STREAM_BYTES)
    return frozenset(_MARK.findall(stream))


def _generators(roots: list[tuple[str, object]]) -> Iterator[_Found]:
    torch = sys.modules["torch"]
    numpy = sys.modules.get("numpy.random")
    kinds: tuple[type, ...] = (random.Random, torch.Generator)
    shared = {"random": random.random.__self__, "torch": torch.default_generator}  # type: ignore[attr-defined]
    if numpy:
        kinds += (numpy.Generator, numpy.RandomState)
        shared["numpy.random"] = numpy.random.__self__
    yield from (_Found(name, None, generator) for name, generator in shared.items())
    seen = set(map(id, shared.values()))
    queue: deque[tuple[str, object, object]] = deque((name, None, root) for name, root in roots)
    while queue and len(seen) < _MOST_OBJECTS:
        name, owner, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not issubclass(type(value), kinds):
            queue.extend(_parts(name, owner, value, kinds, seen))
        elif type(value) is not random.SystemRandom:
            yield _Found(name, _place_of(owner), value)


def _parts(
    name: str, owner: object, value: Any, kinds: tuple[type, ...], seen: set[int]
) -> Iterator[tuple[str, object, object]]:
    """Yield the name, the owner and the value of each part of `value` that may hold a generator.

    This reads only dictionaries and slots, so that no property of the user's runs.
    """
    kind = type(value)
    parts = []
    if kind in (list, tuple):
        parts = [(f"{name}[{at}]", owner, item) for at, item in enumerate(value[:_MOST_ITEMS])]
    elif issubclass(kind, dict):
        items = islice(dict.values(value), _MOST_ITEMS)
        parts = [(f"{name}[...]", owner, item) for item in items]
    elif kind is functools.partial:
        parts = [(name, owner, item) for item in (value.func, value.args, value.keywords)]
    elif kind is MethodType:
        parts = [(name, owner, value.__self__)]
    elif kind is FunctionType:
        module = sys.modules.get(value.__module__)
        for label, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                parts.append((label, module, cell.cell_contents))
        parts += _in_module(module, kinds, seen)
    elif kind.__module__.partition(".")[0] not in _OPAQUE:
        parts = [(f"{name}.{key}", kind, item) for key, item in _attributes(value, kinds).items()]
        for base in kind.__mro__[:-1]:
            parts += _in_module(sys.modules.get(base.__module__), kinds, seen)
    return (part for part in parts if _may_hold_one(part[2]))


def _may_hold_one(value: object) -> bool:
    # Each torch module has a dozen empty dictionaries, which would use up the search.
    return not issubclass(type(value), _PLAIN) and (type(value) not in _CONTAINERS or bool(value))


def _attributes(value: object, kinds: tuple[type, ...]) -> dict[str, object]:
    found: dict[str, object] = {}
    for base in type(value).__mro__[-2::-1]:
        has_slots = "__slots__" in vars(base)
        for key, item in vars(base).items():
            if type(item) in kinds:
                found[key] = item
            elif has_slots and type(item) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[key] = item.__get__(value)
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return found


def _in_module(
    module: ModuleType | None, kinds: tuple[type, ...], seen: set[int]
) -> list[tuple[str, object, object]]:
    if not module or id(module) in seen:
        return []
    seen.add(id(module))
    return [(key, module, item) for key, item in list(vars(module).items()) if type(item) in kinds]


def _place_of(owner: object) -> Caller | None:
    """Return the file, and a line at or before the one that makes the generator."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    if not isinstance(module, ModuleType) or not vars(module).get("__file__"):
        return None
    methods = [value for value in vars(owner).values() if type(value) is FunctionType]
    first = min((method.__code__.co_firstlineno for method in methods), default=1)
    return Caller(
        module.__name__, vars(module)["__file__"], first if isinstance(owner, type) else 1
    )
