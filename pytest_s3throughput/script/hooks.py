"""Stands between a script and its DataLoaders. Whatever goes wrong here, the batches go through.

    the script -> _ScriptIterator -> the meter's Loop -> _LoaderIterator -> the loader's iterator

The two iterators keep a failure of the meter from the script. `watch` has neither, since a test
should fail when its meter does. Under `check`, the driver gets each loader instead. Every Python
that the command starts loads this module, so it imports little until a loader is made.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..hooks import collector
from ..hooks.imports import before_calls, when_imported
from ..runtime.roles import Role
from .functions import holds_batches, wrap_when_defined
from .records import Folder, Outline, Topic

if TYPE_CHECKING:
    from .driver import Driver
    from .observer import Observer, Pass

FRAME_ROLE = Role.PASSES_THROUGH

_NOTHING = object()
_ADAPTERS = ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
"""These classes of accelerate pose as DataLoaders without being subclasses."""


class _ThreadState(threading.local):
    is_in_loader = False
    """Whether the thread runs a loader's own code, whose inner loaders are part of that loader."""
    opening: _LoaderIterator | None = None
    """What the meter gets when it calls `iter` on the loader."""


# These are global, as the patches are.
_thread = _ThreadState()
_folder = Folder(Path())
_outline = Outline(is_driven=False, has_simulator=False, function=None)
_observers: dict[int, Observer | None] = {}
_drivers: dict[int, Driver | None] = {}
_calls: dict[object, _CallsAsLoop] = {}
"""The open loop for each kind of call of the function that --loader names."""


def install(folder: str) -> None:
    global _folder, _outline
    _folder = Folder(Path(folder))
    _outline = _folder.outline()
    when_imported("torch.utils.data.dataloader", _patch_torch)
    when_imported("torchdata.nodes.loader", lambda module: _follow(module.Loader))
    if _outline.function:
        wrap_when_defined(*_outline.function, _on_call)
    if _outline.is_driven:
        from . import isolation

        isolation.install(_outline.has_simulator)
        when_imported("torch", _prepare_to_drive)
    else:  # The driver takes the DataLoader within, since these wait for the other ranks.
        when_imported("accelerate.data_loader", _patch_accelerate)


def _prepare_to_drive(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from ..hooks import no_gpu
    from . import isolation

    def before_step(*_: object) -> None:
        if driver := _driver():
            driver.before_step()

    def before_optimizer(*_: object) -> None:
        if driver := _driver():
            driver.has_optimizer = True

    register_optimizer_step_pre_hook(before_step)
    before_calls(torch.optim.Optimizer, "__init__", before_optimizer)
    if torch.distributed.is_available():
        isolation.use_own_ports(torch, _folder)
    no_gpu.install(torch, functools.cache(functools.partial(_folder.note, Topic.STAND_IN)))


def _patch_torch(module: Any) -> None:
    kind = module.DataLoader

    def follow_subclass(subclass: type, /, **options: object) -> None:
        super(kind, subclass).__init_subclass__(**options)
        _follow(subclass)

    with _folder.harmless():
        _follow(kind)
        kind.__init_subclass__ = classmethod(follow_subclass)
        before_calls(kind, "__init__", _note_site)


def _patch_accelerate(module: Any) -> None:
    with _folder.harmless():
        for name in _ADAPTERS:
            if kind := getattr(module, name, None):
                _follow(kind)


def _note_site(arguments: list[Any], options: object) -> None:
    with _folder.harmless():
        if follower := _driver() if _outline.is_driven else _observer():
            follower.sites.note(arguments[0])


def _is_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def _driver() -> Driver | None:
    """Return this process's driver, or None in a loader's worker or the driving process's child."""
    pid = os.getpid()
    if pid not in _drivers:
        _drivers[pid] = None
        if not (_is_worker() or _folder.agreed("driver") == os.getppid()):
            from .driver import Driver

            _drivers[pid] = Driver(_folder)
    return _drivers[pid]


def _observer() -> Observer | None:
    """Return this process's observer, or None in a loader's worker or if it failed to start."""
    pid = os.getpid()
    if pid not in _observers:
        _observers[pid] = None
        with _folder.harmless():
            if not _is_worker():
                with collector.making_lasting_objects():
                    from .observer import Observer

                _observers[pid] = Observer(_folder)
    return _observers[pid]


def _follow(kind: Any) -> None:
    """Patch a class of loaders, so that `iter` goes through `_open`."""
    original = vars(kind).get("__iter__")
    if not callable(original) or hasattr(original, "is_followed"):
        return

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        # A subclass may open its parent's iterator early, even while it is being made.
        is_outermost = type(loader).__iter__ is iterate
        return _open(loader, functools.partial(original, loader), is_outermost)

    iterate.is_followed = True  # type: ignore[attr-defined]
    kind.__iter__ = iterate


def _open(loader: object, open_loader: Callable[[], Any], is_outermost: bool = True) -> Any:
    """Return the iterator that the script gets when it calls `iter` on a loader."""
    if _outline.is_driven:
        driver = _driver()
        return driver.iterate(loader, open_loader, is_outermost) if driver else open_loader()
    if inner := _thread.opening:
        _thread.opening = None
        return inner.open()
    is_named = isinstance(loader, _Named)
    is_wanted = is_named or (is_outermost and not _outline.function)
    observer = _observer() if is_wanted and not _thread.is_in_loader else None
    if observer is None:
        return open_loader()
    return _ScriptIterator(observer, loader, _LoaderIterator(open_loader))


def _on_call(call: functools.partial[Any]) -> Any:
    """Return what the script gets from a call of the function that --loader names."""
    if _outline.is_driven:
        driver = _driver()
        return driver.call(call) if driver else call()
    if _thread.is_in_loader or not _observer():
        return call()
    from .loaders import has_gradients, words_in

    # Calls for other data, such as get_batch("val"), belong to another loader.
    owner = call.args[0] if call.args and hasattr(call.args[0], call.func.__name__) else None
    kind = (id(owner), has_gradients(), *words_in(call))
    if kind in _calls:
        try:
            return _calls[kind].make(call)
        except StopIteration:  # The epoch has ended, and the next call begins another.
            _calls.pop(kind, None)
            raise
    result = call()
    if holds_batches(result):
        named = _Named(call, result)
        return iter(named) if hasattr(result, "__next__") else named
    _calls[kind] = _CallsAsLoop(call)
    return result


class _CallsAsLoop:
    """Shows the meter a loop, each of whose batches is one of the script's calls of a function."""

    def __init__(self, call: functools.partial[Any]) -> None:
        self._call = call
        self._lock = threading.Lock()
        self._measured = iter(_Named(call, self))

    def make(self, call: functools.partial[Any]) -> Any:
        """Make the call through the meter, and return its result."""
        if not self._lock.acquire(blocking=False):  # A loop has one batch under way at a time.
            _note_overlap()
            return call()
        try:
            self._call = call
            return next(self._measured)
        finally:
            self._lock.release()

    def __iter__(self) -> _CallsAsLoop:
        return self

    def __next__(self) -> Any:
        return self._call()


@functools.cache
def _note_overlap() -> None:
    _folder.note(
        Topic.UNMEASURED,
        "the calls that the function got while it ran in another thread; name the function that "
        "takes the batches from those threads instead",
    )


class _Named:
    """The batches of the function that --loader names, as a loader that the observer can follow."""

    def __init__(self, call: functools.partial[Any], batches: Any) -> None:
        self.function_call = call
        self._batches = batches

    def __iter__(self) -> Any:
        return _open(self, functools.partial(iter, self._batches))

    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class _LoaderIterator:
    """The iterator that the meter reads.

    It keeps each batch or error, in case the meter fails after taking it. That also tells the
    loader's errors, which the script must see, from the meter's.
    """

    iterator: Any = None

    def __init__(self, iterate: Callable[[], Iterator[object]]) -> None:
        self._iterate = iterate
        self._batch: object = _NOTHING
        self.error: BaseException | None = None
        self.seconds_to_open = 0.0

    def _call_loader(self, function: Callable[..., object], *arguments: object) -> Any:
        was_in_loader = _thread.is_in_loader
        _thread.is_in_loader = True
        try:
            return function(*arguments)
        except BaseException as error:
            self.error = error
            raise
        finally:
            _thread.is_in_loader = was_in_loader

    def open(self) -> _LoaderIterator:
        began = time.perf_counter()
        self.iterator = self._call_loader(self._iterate)
        self.seconds_to_open = time.perf_counter() - began
        return self

    def __next__(self) -> Any:
        self._batch = self._call_loader(next, self.iterator)
        return self._batch

    def take(self) -> Any:
        """Hand over the batch or the error that the meter got, or else read the next batch."""
        try:
            if self.error:
                raise self.error
            return next(self) if self._batch is _NOTHING else self._batch
        finally:
            self._batch = _NOTHING
            self.error = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)


class _ScriptIterator:
    """The iterator that the script holds. It has the class and the attributes of the real one."""

    __slots__ = ("__weakref__", "_s3_inner", "_s3_pass", "_s3_stop_if_due")

    def __init__(self, observer: Observer, loader: object, inner: _LoaderIterator) -> None:
        self._s3_inner = inner
        self._s3_pass: Pass | None = None
        self._s3_stop_if_due: Callable[[], None] | None = None
        try:
            self._s3_stop_if_due = observer.stop_check_for(loader)
            _thread.opening = inner
            self._s3_pass = observer.begin(loader, lambda: inner.seconds_to_open)
        except Exception as error:
            if not inner.error:
                _folder.note_fault(error)
        finally:
            _thread.opening = None
        if inner.error:
            inner.take()  # This raises it.
        if inner.iterator is None:
            inner.open()

    def __next__(self) -> Any:
        if self._s3_stop_if_due:
            self._s3_stop_if_due()
        inner = self._s3_inner
        try:
            if self._s3_pass:
                self._s3_pass.advance()
        except Exception as error:
            if not inner.error:
                self._s3_pass = None
                _folder.note_fault(error)
        except BaseException:  # A script may catch Ctrl-C and go on, and must not get it twice.
            inner.error = None
            raise
        return inner.take()

    def __iter__(self) -> _ScriptIterator:
        return self

    def __len__(self) -> int:
        return len(self._s3_inner.iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._s3_inner.iterator, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _ScriptIterator.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._s3_inner.iterator, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._s3_inner.iterator)

    def __del__(self) -> None:
        if self._s3_pass and not sys.is_finalizing():
            with _folder.harmless():
                self._s3_pass.leave()
