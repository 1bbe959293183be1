"""Stands between a script and its DataLoaders. Whatever goes wrong here, the batches go through.

Every Python that the command starts loads this, so it imports little until a loader is made.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..hooks.imports import when_imported
from ..runtime.roles import Role

if TYPE_CHECKING:
    from .observer import Observer, Pass

FRAME_ROLE = Role.PASSES_THROUGH

_NOTHING = object()
_ADAPTERS = ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
"""accelerate's, which only pose as DataLoaders."""


class _Thread(threading.local):
    is_inside = False
    """Whether it runs a loader's own code, whose inner loaders are part of it."""
    opening: _Inner | None = None


# Global, as the patches are.
_thread = _Thread()
_folder = ""
_observers: dict[int, Observer | None] = {}


def install(folder: str) -> None:
    global _folder
    _folder = folder
    when_imported("torch.utils.data.dataloader", _carefully(_patch_torch))
    when_imported("accelerate.data_loader", _carefully(_patch_accelerate))


def _carefully(function: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            _give_up(error)

    return call


def _give_up(error: Exception) -> None:
    from ..results.redaction import redact  # Only this process knows the secrets of its .env file.

    with contextlib.suppress(OSError), open(os.path.join(_folder, "absent"), "a") as file:
        text = " ".join(redact(f"{type(error).__name__}: {error}").split())
        file.write(f"measuring failed, and the script went on without it: {text}\n")


def _patch_torch(module: Any) -> None:
    from ..hooks import sources as construction

    kind = module.DataLoader

    def follow_subclass(subclass: type, /, **options: object) -> None:
        super(kind, subclass).__init_subclass__(**options)
        _follow(subclass)

    _follow(kind)
    kind.__init_subclass__ = classmethod(follow_subclass)
    construction.intercept(kind, _carefully(_note_origin))


def _patch_accelerate(module: Any) -> None:
    for name in _ADAPTERS:
        if kind := getattr(module, name, None):
            _follow(kind)


def _note_origin(loader: object, _: object) -> None:
    if observer := _observer():
        observer.note_origin(loader)


def _observer() -> Observer | None:
    """None in a loader's worker."""
    if (pid := os.getpid()) not in _observers:
        _observers[pid] = None
        if not sys.modules["torch.utils.data"].get_worker_info():
            from .observer import Observer

            _observers[pid] = Observer(_folder, _give_up)
    return _observers[pid]


def _follow(kind: Any) -> None:
    original = vars(kind).get("__iter__")
    if not callable(original) or hasattr(original, "is_followed"):
        return

    @functools.wraps(original)
    def iterate(loader: object) -> Any:
        if inner := _thread.opening:  # the meter is asking
            _thread.opening = None
            return inner.open()
        if _thread.is_inside:
            return original(loader)
        return _Outer(loader, _Inner(functools.partial(original, loader)))

    iterate.is_followed = True  # type: ignore[attr-defined]
    kind.__iter__ = iterate


class _Inner:
    """Between the meter and the loader's iterator. It keeps what came, in case the meter fails."""

    iterator: Any = None

    def __init__(self, iterate: Callable[[], Iterator[object]]) -> None:
        self._iterate = iterate
        self.value: object = _NOTHING
        self.error: BaseException | None = None
        self.seconds = 0.0

    def _call(self, function: Callable[..., object], *arguments: object) -> Any:
        was_inside, _thread.is_inside, began = _thread.is_inside, True, time.perf_counter()
        try:
            self.value = function(*arguments)
            return self.value
        except BaseException as error:
            self.error = error
            raise
        finally:
            _thread.is_inside, self.seconds = was_inside, time.perf_counter() - began

    def open(self) -> _Inner:
        self.iterator, self.value = self._call(self._iterate), _NOTHING
        return self

    def __next__(self) -> Any:
        return self._call(next, self.iterator)

    def take(self) -> Any:
        """What the last call brought, or else the next batch."""
        try:
            if self.error:
                raise self.error
            return next(self) if self.value is _NOTHING else self.value
        finally:
            self.value, self.error = _NOTHING, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)


class _Outer:
    """What the script holds. It is the loader's iterator in all but identity."""

    __slots__ = ("__weakref__", "_s3_inner", "_s3_pass", "_s3_stop_if_due")
    _s3_inner: _Inner
    _s3_pass: Pass | None
    _s3_stop_if_due: Callable[[], None] | None

    def __init__(self, loader: object, inner: _Inner) -> None:
        self._s3_inner, self._s3_pass = inner, None
        self._s3_stop_if_due = None
        try:
            if observer := _observer():
                self._s3_stop_if_due = observer.stop_check_for(loader)
                _thread.opening = inner
                self._s3_pass = observer.begin(loader, lambda: inner.seconds)
        except Exception as error:
            if not inner.error:
                _give_up(error)
        finally:
            _thread.opening = None
        if inner.error:
            inner.take()
        if inner.iterator is None:
            inner.open()

    def __next__(self) -> Any:
        if self._s3_stop_if_due:
            self._s3_stop_if_due()
        inner = self._s3_inner
        try:
            if measured := self._s3_pass:
                measured.advance()
        except Exception as error:
            if not inner.error:
                self._s3_pass = None
                _give_up(error)
        except BaseException:  # a script may catch Ctrl-C, and go on
            inner.error = None
            raise
        return inner.take()

    def __iter__(self) -> _Outer:
        return self

    def __len__(self) -> int:
        return len(self._s3_inner.iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._s3_inner.iterator, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _Outer.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._s3_inner.iterator, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._s3_inner.iterator)

    def __del__(self) -> None:
        if self._s3_pass and not sys.is_finalizing():
            _carefully(self._s3_pass.leave)()
