"""Describes a script's loaders from outside, and tells which one trains before any step has run.

Both the observer of `run` and the driver of `check` use this.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import itertools
import os
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ..hooks.sources import Site, SourceFiles, own_site
from ..meter.context import ReadingContext
from ..meter.loaders import attribute, facts_of, is_a, length_of
from ..meter.monitor import Monitor
from ..meter.reads import ReadHistory
from ..runtime.roles import PACKAGE, Role
from .records import Description, Orders

FRAME_ROLE = Role.PASSES_THROUGH

_TRAINING_WORDS = {"train", "training", "trn", "pretrain", "fit"}
_OTHER_WORDS = set(
    "val valid validate validation eval evaluate evaluation test testing dev predict sanity "
    "stats statistics mean calibrate calibration".split()
)
_DEEPEST = 5
"""The search follows this many attributes, as in data["train"].loader.pipeline[0]."""
_LARGEST_CONTAINER = 200
"""A list or a dict with more items holds data, and is not searched for loaders."""
_MOST_OBJECTS = 20_000
"""The search ends after this many objects, which take some tens of milliseconds."""
_OPAQUE = (ModuleType, FunctionType, type, str, bytes, int, float)
_COUNTERS = {"step", "i", "it", "iter", "iteration", "iter_num", "idx", "index", "batch_idx"}


def leaning(name: str) -> int:
    """Return 1 for a name such as `train_loader`, -1 for `train_eval_loader`, and otherwise 0."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    if words & _OTHER_WORDS:
        return -1
    return 1 if words & _TRAINING_WORDS else 0


def words_in(call: functools.partial[Any]) -> list[str]:
    """Return the arguments of a call that may say which data it is for, such as "val"."""
    values = (*call.args, *call.keywords.values())
    words = [value for value in values if isinstance(value, str) and leaning(value)]
    for name, value in call.keywords.items():
        if isinstance(value, bool) and leaning(name) > 0:
            words.append("train" if value else "eval")
    return [word for word in words if word.isidentifier()]


def callers() -> list[FrameType]:
    """Return the frames of the script and its libraries, the innermost first."""
    frames = []
    frame = inspect.currentframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] != PACKAGE:
            frames.append(frame)
        frame = frame.f_back
    return frames


def leaning_of_callers() -> int:
    """Return the leaning of the innermost function whose name says what it does."""
    for frame in callers():
        name = frame.f_code.co_name
        does_both = {1, -1} <= set(map(leaning, name.split("_")))  # As `train_and_evaluate` does.
        if leaning(name) and not does_both:
            return leaning(name)
    return 0


def has_gradients() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch is None or torch.is_grad_enabled())


def is_shuffled(loader: object) -> bool:
    batch_sampler = attribute(loader, "batch_sampler")
    wrapped_by_accelerate = attribute(batch_sampler, "batch_sampler")
    for holder in (loader, batch_sampler, wrapped_by_accelerate):
        sampler = attribute(holder, "sampler")
        if "Random" in type(sampler).__name__ or attribute(sampler, "shuffle") is True:
            return True
    return False


@dataclass
class Candidate:
    """A loader that may be the one that trains."""

    loader: Any
    paths: list[str] = field(default_factory=list)
    """The paths from the script's variables to the loader, such as `loaders.train`."""
    wrapper: object = None
    """An iterable of the user's own class, or a pipeline, that holds it."""

    @property
    def name(self) -> str:
        """What to call it in a report, and in --loader."""
        public = [path for path in self.paths if "._" not in path]
        return next(filter(leaning, public), public[0] if public else self._dataset)

    @property
    def has_variable(self) -> bool:
        return self.name != self._dataset

    @property
    def _dataset(self) -> str:
        dataset = attribute(self.loader, "dataset")
        return type(self.loader if dataset is None else dataset).__name__

    def is_called(self, name: str) -> bool:
        return name == self._dataset or any(f".{path}".endswith(f".{name}") for path in self.paths)

    @property
    def leaning(self) -> int:
        """The leaning of its names. A training name wins, since that data may be evaluated too."""
        leanings = set(map(leaning, self.paths))
        return 1 if 1 in leanings else min(leanings, default=0)

    @property
    def score(self) -> int:
        """How likely it is to train. A name counts for more than shuffling."""
        return 2 * self.leaning + is_shuffled(self.loader)


def in_sight(current: object, files: SourceFiles) -> list[Candidate]:
    """Return `current`, and then each other DataLoader that the script's variables lead to."""
    found = {id(current): Candidate(current)}
    waiting: deque[tuple[str, object, object]] = deque()
    for frame in reversed(callers()):
        if _is_own(frame, files) and not _is_wrapping(frame):
            waiting += [(name, value, None) for name, value in frame.f_locals.items()]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, holder = waiting.popleft()
        if value is current or (is_a(value, "DataLoader") and not _holds_loader(value)):
            candidate = found.setdefault(id(value), Candidate(value))
            candidate.paths.append(path.removesuffix(".base_dataloader"))
            if _is_own_iterable(holder, files) or _may_wrap(holder):
                candidate.wrapper = holder
        elif id(value) not in seen and path.count(".") < _DEEPEST:
            seen.add(id(value))
            holder = holder if _may_wrap(holder) else value  # A pipeline has a list of stages.
            waiting += [(f"{path}.{name}", part, holder) for name, part in _parts(value)]
    return list(found.values())


def _holds_loader(value: object) -> bool:
    return any(is_a(part, "DataLoader") for _, part in _parts(value))


def _parts(value: Any) -> Iterable[tuple[object, object]]:
    """Return what an object holds, without running any code of its own."""
    kind = type(value)
    if issubclass(kind, _OPAQUE) or (is_a(value, "Module", "Dataset") and not _may_wrap(value)):
        return ()
    if issubclass(kind, dict):
        return list(dict.items(value)) if dict.__len__(value) < _LARGEST_CONTAINER else ()
    if kind in (list, tuple):
        return list(enumerate(value)) if len(value) < _LARGEST_CONTAINER else ()
    with contextlib.suppress(AttributeError):
        return list(object.__getattribute__(value, "__dict__").items())
    return ()


def _may_wrap(value: object) -> bool:
    """Return whether it is a dataset that may hold a loader, as a pipeline of WebDataset does."""
    return is_a(value, "IterableDataset")


def _is_own(frame: FrameType, files: SourceFiles) -> bool:
    return files.is_own(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


def _is_own_iterable(value: object, files: SourceFiles) -> bool:
    method = getattr(type(value), "__iter__", None)
    if not isinstance(method, FunctionType):
        return False
    return files.is_own(method.__module__, method.__code__.co_filename)


class Unclear(Exception):
    """Several loaders are equally likely to be the one that trains."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self.candidates = candidates


def expects_better_loader(files: SourceFiles) -> bool:
    """Return whether the running files make a loader that shuffles, or is named for training."""
    for file in {frame.f_code.co_filename for frame in callers() if _is_own(frame, files)}:
        for node in ast.walk(files.syntax(file)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("DataLoader"):
                if "shuffle=True" in map(ast.unparse, node.keywords):
                    return True
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                is_loader = "loader" in node.id.lower() or "dl" in node.id.split("_")
                if is_loader and leaning(node.id) > 0:
                    return True
    return False


def choose(
    candidates: list[Candidate], name: str | None, may_wait: Callable[[], bool]
) -> Candidate | None:
    """Return the loader to measure, or None if the script has yet to make it.

    The first candidate is the loader that the script is opening. `may_wait` says whether to pass
    over a loader that shows no sign of being for training.
    """
    if name:
        return next((candidate for candidate in candidates if candidate.is_called(name)), None)
    current = candidates[0]
    context = leaning_of_callers() if has_gradients() else -1
    if current.leaning < 0 or (context < 0 and current.leaning == 0):
        likely = [candidate for candidate in candidates[1:] if candidate.score > 0]
        best = max((candidate.score for candidate in likely), default=0)
        tied = [candidate for candidate in likely if candidate.score == best]
        return tied[0] if len(tied) == 1 else None
    best = max(candidate.score for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.score == best]
    if context > 0 and best <= 0:  # Only the name of the loop's function tells.
        return current
    if best <= 0 and may_wait():  # It is for a peek at one batch, or for statistics.
        return None
    if len(tied) > 1:
        raise Unclear(tied)
    return tied[0]


def _is_wrapping(frame: FrameType) -> bool:
    """Return whether the frame belongs to a generator or an iterator, which passes batches on."""
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in ("__iter__", "__next__")


def wrapper_on_stack(files: SourceFiles, may_cross_libraries: bool) -> tuple[str, Any] | None:
    """Return the name of the outermost wrapper that is opening a loader, and the wrapper.

    That is a library's pipeline, the user's iterable, or a function that calls the user's generator
    function again with its arguments.
    """
    found = None
    for frame in callers():
        is_own = _is_own(frame, files)
        if not is_own and _may_wrap(pipeline := frame.f_locals.get("self")):
            found = type(pipeline).__name__, pipeline
        elif not _is_wrapping(frame) or not (is_own or may_cross_libraries):
            break
        elif is_own:
            found = _started_again(frame) or found
    return found


def _started_again(frame: FrameType) -> tuple[str, Any] | None:
    """Return the name of the wrapper that runs in a frame, and a loader that starts it anew."""
    code = frame.f_code
    given = inspect.getargvalues(frame)
    if code.co_name == "__iter__" and given.args:
        wrapper = given.locals.get(given.args[0])
        return type(wrapper).__name__, wrapper
    function = next(_functions_with(code), None)
    if code.co_name == "__next__" or not function or not code.co_name.isidentifier():
        return None
    if not given.locals.keys() >= set(given.args):
        return None
    by_place = [given.locals[name] for name in given.args[: code.co_argcount]]
    by_name = {name: given.locals[name] for name in given.args[code.co_argcount :]}
    by_place += given.locals.get(given.varargs or "", ())
    by_name |= given.locals.get(given.keywords or "", {})
    return f"{code.co_name}()", functools.partial(function, *by_place, **by_name)


def _functions_with(code: object) -> Iterator[Callable[..., Any]]:
    """Return the functions that have this code. A frame does not know its own function."""
    return (referrer for referrer in gc.get_referrers(code) if type(referrer) is FunctionType)


class Calls:
    """A loader each of whose batches is the result of one call. An argument `step` counts up."""

    def __init__(self, call: functools.partial[Any]) -> None:
        self._function = call.func
        self._arguments = inspect.signature(call.func).bind(*call.args, **call.keywords)
        given = self._arguments.arguments
        self._counters = {name: given[name] for name in _COUNTERS if type(given.get(name)) is int}

    def __iter__(self) -> Iterator[Any]:
        arguments = self._arguments
        for number in itertools.count():
            for name, first in self._counters.items():
                arguments.arguments[name] = first + number
            try:
                yield self._function(*arguments.args, **arguments.kwargs)
            except StopIteration:
                return
            except IndexError:  # The counter has passed the end of the data.
                if number and self._counters:
                    return
                raise


def describe(loader: object) -> Description:
    dataset = attribute(loader, "dataset")
    facts = facts_of(loader)
    call = attribute(loader, "function_call")
    kind = type(loader).__name__
    words = []
    if call:
        words = words_in(call)
        kind = f"{call.func.__name__}({', '.join(map(repr, words))})"
    return Description(
        kind=kind,
        dataset=None if dataset is None else type(dataset).__name__,
        length=None if is_a(dataset, "IterableDataset") else length_of(dataset),
        batch_size=facts.size or facts.likely_size,
        workers=attribute(loader, "num_workers") or 0,
        is_shuffled=is_shuffled(loader),
        has_gradients=has_gradients(),
        is_for_evaluation=any(leaning(word) < 0 for word in words),
    )


class Sites:
    """Knows the line of the user's that made each living loader."""

    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        self._by_id: dict[int, Site] = {}

    def note(self, loader: object) -> None:
        if site := own_site(self._files, inspect.currentframe()):
            self._by_id[id(loader)] = site
            weakref.finalize(loader, self._by_id.pop, id(loader), None).atexit = False

    def place_of(self, loader: object) -> str | None:
        wrapped = attribute(loader, "base_dataloader")  # accelerate's adapters have one.
        site = self._by_id.get(id(loader)) or self._by_id.get(id(wrapped))
        return site.place(self._files) if site else None


def reading_context(
    orders: Orders, monitor: Monitor, files: SourceFiles, sees_store: bool
) -> ReadingContext:
    """Return the context in which the meter reads a script's loader.

    `sees_store` says that all of the simulator's requests, if there is one, are this process's.
    """
    context = ReadingContext(monitor, files=files)
    server = orders.server
    if server and sees_store:
        monitor.store = server
        context.reads_without_dataset = ReadHistory(
            functools.partial(server.take_reads, orders.pid)
        )
    else:
        context.reads.has_missed_the_start = True
    return context


def rank_and_ranks() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    ranks = os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdigit() and ranks.isdigit() else (0, 1)
