"""The stand-in that `watch` returns."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..results.result import Result
from .loaders import attribute
from .options import Loader, ReadingOptions, is_one_shot
from .round import Loop


class Passes:
    """The loops over one loader. `on_overrun` is called if an ended one is asked for a batch."""

    def __init__(
        self,
        loader: Any,
        options: ReadingOptions,
        begin: Callable[[], Loop],
        result: Callable[[], Result],
        on_overrun: Callable[[], None],
    ) -> None:
        self.loader = loader
        self.result = result
        self._options = options
        self._begin = begin
        self._on_overrun = on_overrun
        self._handed_out: list[weakref.ref[Loop]] = []
        self._own: Iterator[object] | None = None
        """The loop of those who use the stand-in itself as an iterator."""

    def _open_loops(self) -> list[Loop]:
        return [loop for held in self._handed_out if (loop := held()) and loop.is_open]

    def iterate(self) -> Iterator[object] | None:
        """Return a new loop, or None where the stand-in is its own iterator.

        An iterator whose `__iter__` does any work may rewind there, as many prefetchers do,
        so it gets a new pass like any loader.
        """
        is_open = self._own in self._open_loops()
        if is_one_shot(self.loader):
            code = attribute(attribute(self.loader, "__iter__"), "__code__")
            if code is None:  # It is a generator or the like, which nothing rewinds.
                return None
            if not code.co_names:  # It only returns itself, but may have been reset at its end.
                if isinstance(self._own, Loop) and not is_open:
                    self._own = None
                return None
        elif is_open:
            return None
        self._own = None
        return self._new_loop()

    def _new_loop(self) -> Loop:
        loop = self._begin()
        self._handed_out = [*map(weakref.ref, self._open_loops()), weakref.ref(loop)]
        return loop

    def next(self) -> object:
        if self._own is None:
            if loops := self._open_loops():
                return next(loops[-1])
            self._own = self._new_loop()
        elif isinstance(self._own, Loop) and not self._own.is_open:
            self._on_overrun()
        return next(self._own)

    def length(self) -> int:
        batches = len(self.loader)
        return self._options.epochs * min(batches, self._options.batches or batches)

    def close(self) -> None:
        for loop in self._open_loops():
            loop.close()
        self._own = iter(())
        if not is_one_shot(self.loader) and hasattr(self.loader, "close"):
            self.loader.close()  # A generator stays open, for the user to go on with.


def _passes(watched: WatchedLoader) -> Passes:
    found: Passes = object.__getattribute__(watched, "passes")
    return found


class WatchedLoader:
    """Behaves as the loader in all but iteration. Attributes are read from it and set on it."""

    __slots__ = ("__weakref__", "passes")

    def __getattribute__(self, name: str) -> Any:
        passes = _passes(self)
        loader = passes.loader
        is_own = name in ("__iter__", "__next__", "__len__", "__reduce_ex__")
        # Frameworks shard and re-seed what `isinstance` calls a DataLoader, and nothing else.
        if is_own or (name == "__class__" and type(loader).__module__ == "builtins"):
            return object.__getattribute__(self, name)
        if name == "close":
            return passes.close
        if name == "result" and not hasattr(loader, name):
            return passes.result()
        return getattr(loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_passes(self).loader, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_passes(self).loader, name)

    def __dir__(self) -> list[str]:
        return dir(_passes(self).loader)

    def __repr__(self) -> str:
        return f"<watched {type(_passes(self).loader).__name__}>"

    def __iter__(self) -> Iterator[Any]:
        return _passes(self).iterate() or self

    def __next__(self) -> Any:
        return _passes(self).next()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Make each copy, in this process or another, a copy of the plain loader."""
        return copy.copy, (_passes(self).loader,)


def _enter(watched: WatchedLoader) -> object:
    loader = _passes(watched).loader
    entered = loader.__enter__()
    return watched if entered is loader else entered


def _is_true(watched: WatchedLoader) -> bool:
    loader = _passes(watched).loader
    return bool(loader) if type(loader).__module__ == "builtins" else True


_OPTIONAL: dict[str, Callable[..., object]] = {
    "__len__": lambda watched: _passes(watched).length(),
    "__getitem__": lambda watched, key: _passes(watched).loader[key],
    "__enter__": _enter,
    "__exit__": lambda watched, *error: _passes(watched).loader.__exit__(*error),
}


def stand_in(passes: Passes, watch_too: Callable[[Loader], Any]) -> WatchedLoader:
    """Return the stand-in for a loader. `watch_too` watches a copy that a framework makes of it."""
    # Python looks `len` and the like up on the class, so each stand-in has a class of its own.
    kind = type(passes.loader)
    members = {name: method for name, method in _OPTIONAL.items() if hasattr(kind, name)}
    # Lightning adds its sampler by calling type(loader)(...), and that loader is watched too.
    members["__new__"] = lambda _, *arguments, **named: watch_too(kind(*arguments, **named))
    members["__bool__"] = _is_true
    watched: WatchedLoader = object.__new__(type(kind.__name__, (WatchedLoader,), members))
    object.__setattr__(watched, "passes", passes)
    return watched
