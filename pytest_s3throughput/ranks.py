"""The ranks of a distributed run, kept in step through torch.distributed.

Every exchange begins with the same kind of vote. A rank that fails or skips casts one last vote,
which meets whichever vote the others come to next, so nobody waits for a rank that has left.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from .hooks.devices import wait_for_devices
from .hooks.torch_internals import abort_nccl_communicators, default_store
from .results.errors import MissingPartError, PipelineError
from .runtime.roles import Role

FRAME_ROLE = Role.MEASURES

T = TypeVar("T")
_UNUSED_TAG = 0x53335450
"""No rank ever sends a message with this tag, so a wait for such a message times out."""
_FOREVER = timedelta(hours=24)
"""The timeout of our private group. Each vote has a shorter one, which depends on the test."""


def _meet(seconds: float) -> tuple[Any, int, int]:
    """Return the store, the rank and the size, once every rank has come to MASTER_ADDR."""
    try:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if int(os.environ["RANK"]) != 0:
            _wait_for_listener(address, seconds)
        return next(rendezvous("env://", timeout=timedelta(seconds=seconds)))  # type: ignore[no-any-return]
    except KeyError as error:
        raise PipelineError(f"{error.args[0]} is not set") from None
    except (RuntimeError, TimeoutError, ValueError, OverflowError) as error:
        raise PipelineError(str(error).splitlines()[0].rstrip(".")) from None


def _wait_for_listener(address: tuple[str, int], seconds: float) -> None:
    """Wait until rank 0 listens. torch would do that too, but retries beyond its timeout."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError), socket.create_connection(address, timeout=1):
            return
        if time.monotonic() > deadline:
            raise PipelineError(f"nothing listened on port {address[1]} in {seconds:g} s")
        time.sleep(0.1)


def _gpu() -> Hashable | None:
    """Return what tells this rank's GPU from the others', without starting CUDA."""
    if not torch.cuda.is_available():
        return None
    number = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), number


def backend_for(gpus: Sequence[Hashable | None]) -> str:
    """Choose NCCL only if each rank has a GPU to itself, since it refuses two ranks on one."""
    return "cpu:gloo,cuda:nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"


class ProcessGroups:
    """The process groups that the plugin makes.

    A private group carries the votes. A default group is lent to the user's code, and is taken back
    if that calls `init_process_group` itself. Each wrapped model gets a group of its own.
    """

    def __init__(self, timeout: float, join_seconds: float) -> None:
        if dist.is_initialized():
            self._store = default_store()
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
        else:
            self._store, self.rank, self.size = _meet(join_seconds)
            self._store.set_timeout(timedelta(seconds=timeout))
        self._timeout = timeout
        # torchrun's store outlives the ranks that it restarts.
        self._prefix = f"s3throughput/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store_numbers = itertools.count()
        # torch does not know of this group, so it outlives the user's destroy_process_group().
        self._private: Any = dist.ProcessGroupGloo(self.new_store(), self.rank, self.size, _FOREVER)
        self._backend = backend_for(self.exchange(_gpu()))
        self._lent: object = None
        self._model_groups: list[Any] = []
        self._torchs_init = dist.init_process_group

        @functools.wraps(self._torchs_init)
        def give_way(*arguments: Any, **options: Any) -> None:
            self._take_back_default()
            self._torchs_init(*arguments, **options)

        self._our_init = give_way
        _replace_init(self._torchs_init, self._our_init)

    def new_store(self) -> Any:
        """Return an empty part of the shared store. All ranks must call this in the same order."""
        return dist.PrefixStore(f"{self._prefix}/{next(self._store_numbers)}", self._store)  # type: ignore[attr-defined]

    def start_sum(self, tensor: torch.Tensor) -> Any:
        return self._private.allreduce([tensor])

    def exchange(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        data = pickle.dumps(value)
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        self.start_sum(sizes).wait()
        own = torch.frombuffer(bytearray(data.ljust(int(sizes.max()))), dtype=torch.uint8)
        buffers = [torch.empty_like(own) for _ in range(self.size)]
        self._private.allgather([buffers], [own]).wait()
        return [pickle.loads(buffer.numpy().tobytes()) for buffer in buffers]

    def lend_default(self) -> None:
        """Start a default group unless there is one. A DistributedSampler needs it."""
        store = self.new_store()  # Every rank takes a number, whether or not it has a group.
        if not dist.is_initialized():
            self._torchs_init(
                self._backend,
                timeout=timedelta(seconds=self._timeout),
                store=store,
                rank=self.rank,
                world_size=self.size,
            )
            self._lent = dist.group.WORLD

    @property
    def _default_is_ours(self) -> bool:
        return self._lent is not None and self._lent is dist.group.WORLD

    def hang_up(self, on_models: bool) -> None:
        """End the others' gloo collectives on our groups with an error.

        Destroying a group does not end them while anything refers to it. But gloo closes all of a
        group's connections when a wait times out, so this waits for a message that never comes.
        """
        groups = list(self._model_groups) if on_models else []
        if self._default_is_ours:
            groups.append(self._lent)
        peer = (self.rank + 1) % self.size
        for group in groups:
            with contextlib.suppress(RuntimeError, ValueError):  # The user may have destroyed it.
                never: Any = dist.irecv(torch.zeros(1), peer, group, tag=_UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))

    def renew_default(self) -> None:
        """Replace the default group if it is ours, since a failure may have broken it."""
        self._take_back_default()
        self.lend_default()

    def _take_back_default(self) -> None:
        if self._default_is_ours:
            dist.destroy_process_group()
        self._lent = None

    def for_model(self, timeout: float) -> Any:
        """Return a new group for the gradients of one model."""
        self.lend_default()
        group = dist.new_group(timeout=timedelta(seconds=timeout), backend=self._backend)
        self._model_groups.append(group)
        return group

    def destroy_model_groups(self) -> None:
        """Free the GPU memory that each of NCCL's groups holds."""
        while self._model_groups:
            # The user may have destroyed it.
            with contextlib.suppress(ValueError, RuntimeError, AssertionError):
                dist.destroy_process_group(self._model_groups.pop())

    def close(self, is_whole: bool) -> None:
        """Restore torch. The default group is destroyed only if every rank still answers."""
        _replace_init(self._our_init, self._torchs_init)
        if is_whole:
            self._take_back_default()


def _replace_init(old: object, new: object) -> None:
    """Replace `init_process_group`, even where a module has imported it by name."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", None)
        if isinstance(names, dict) and names.get("init_process_group") is old:
            names["init_process_group"] = new


_RELEASE_GRACE = 3
"""In this many seconds, the other ranks may still end a collective by themselves."""
_POLL = 0.5
"""This is short beside the grace, and light on a store that a thousand ranks share."""
_ABORT_SECONDS = 30
"""An abort waits for the other ranks of the host, and never ends if one of them hangs."""
_THREAD = "s3throughput-watchdog"


class _State(NamedTuple):
    """What a rank tells the others after a failure."""

    failed_first: bool
    has_hung_up: bool
    is_stuck: bool


class Release:
    """Frees the ranks that wait in a collective for one that has failed.

    gloo's collectives end with an error once the failed rank hangs up. NCCL's go on spinning on the
    device until every rank aborts its own communicators, and the host may be blocked behind them.
    So each rank has a thread that looks for failures in the store that the ranks share.

    A `Release` serves one failure. All ranks make theirs at the same point.
    """

    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._store = groups.new_store()
        self._hang_up_at = math.inf
        self._ends_the_test = False
        self._failed_first = False
        self._has_hung_up = False
        self._has_aborted = False
        self._is_over = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name=_THREAD, daemon=True)
        self._thread.start()

    def announce_failure(self, ends_the_test: bool) -> None:
        """Say that this rank has failed. It hangs up soon, unless the ranks settle before."""
        self._ends_the_test = ends_the_test
        self._hang_up_at = time.monotonic() + _RELEASE_GRACE
        with contextlib.suppress(RuntimeError):  # If the store is gone, the next vote says so.
            self._failed_first = self._store.add("failures", 1) == 1

    def settle(self) -> int | None:
        """Leave every rank with groups that work, once all have heard of the failure.

        If collectives had to be ended by force, return the rank that failed first.
        """
        self._stop()
        is_stuck = self._has_aborted or _device_is_stuck()
        states = self._groups.exchange(_State(self._failed_first, self._has_hung_up, is_stuck))
        if any(state.is_stuck for state in states) and not self._has_aborted:
            _abort()
        self._thread.join(_ABORT_SECONDS)
        if not any(state.is_stuck or state.has_hung_up for state in states):
            return None
        self._groups.renew_default()
        return next((rank for rank, state in enumerate(states) if state.failed_first), None)

    def give_up(self) -> None:
        """Free this rank alone, since another one no longer answers."""
        self._stop()
        if not self._has_aborted and _device_is_stuck():
            _abort()

    def close(self) -> None:
        self._stop()
        self._thread.join(_RELEASE_GRACE)

    def _stop(self) -> None:
        with self._lock:
            self._is_over.set()

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store ends with the process that serves it.
            while not self._is_over.wait(_POLL):
                if self._store.add("failures", 0):
                    self._hang_up_if_due()
                    self._abort_if_stuck()

    def _hang_up_if_due(self) -> None:
        with self._lock:
            if time.monotonic() > self._hang_up_at and not self._is_over.is_set():
                self._hang_up_at = math.inf
                self._has_hung_up = True
                self._groups.hang_up(on_models=self._ends_the_test)

    def _abort_if_stuck(self) -> None:
        if self._has_aborted or not (self._store.add("stuck", 0) or _device_is_stuck()):
            return
        self._store.add("stuck", 1)
        with self._lock:
            self._has_aborted = not self._is_over.is_set()
        if self._has_aborted:
            _abort()


def _device_is_stuck() -> bool:
    return not _returns_within(_RELEASE_GRACE, wait_for_devices)


def _abort() -> None:
    _returns_within(_ABORT_SECONDS, abort_nccl_communicators)


def _returns_within(seconds: float, function: Callable[[], None]) -> bool:
    """Call a function in a thread, and return whether it ended in time."""

    def call() -> None:
        with contextlib.suppress(RuntimeError):  # After an error on a device, every call raises it.
            function()

    thread = threading.Thread(target=call, name=_THREAD, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


_VOTE_GRACE = 10
"""Seconds beyond the timeout, in which a stalled rank can say so itself."""
_REPORTING = 300
"""Rank 0 may take this many seconds to write the reports of a large run."""


class Vote(IntEnum):
    """What a rank is about to do. `PASSED` and the worse votes after it end the test."""

    GO_ON = 0
    OUT_OF_DATA = 1
    GATHER = 2
    PASSED = 3
    SKIPPED = 4
    FAILED = 5


class PeerLeftError(PipelineError):
    """Another rank left the test, and this rank's collectives were ended by force."""


class RankGroup:
    """What the meter and the plugin call to keep this rank in step with the others."""

    def __init__(self, timeout: float, join_seconds: float | None = None) -> None:
        """Join the other ranks. `join_seconds` bounds the wait, since they may not exist."""
        self._groups = ProcessGroups(timeout, join_seconds or timeout)
        self.rank = self._groups.rank
        self.size = self._groups.size
        self._broken: str | None = None
        """Why no vote can be held any more."""
        self.waiting = False
        """Whether this rank is waiting for the others' votes, which is no stall of its own."""
        self._release = Release(self._groups)
        self.begin_test(timeout)

    def begin_test(self, timeout: float) -> None:
        self._timeout = timeout
        self._test_over = False
        if not self._broken:
            self._groups.destroy_model_groups()
            self._groups.lend_default()

    def _vote(self, vote: Vote, reason: str = "", patient: bool = False) -> list[int]:
        """Return every rank's vote. Raise if they show that the ranks are not in step."""
        cast = self._collect_votes(vote, patient)
        if max(cast) >= Vote.PASSED:
            self._end_test_on_all(vote, cast, reason)
        elif max(cast) == Vote.GATHER and min(cast) < Vote.GATHER:
            raise PipelineError(
                f"rank {cast.index(Vote.GATHER)} left its loop before rank {cast.index(min(cast))}"
                "; bound the loop with batches= or seconds="
            )
        return cast

    def _collect_votes(self, vote: Vote, patient: bool) -> list[int]:
        if self._broken:
            raise PipelineError(self._broken)
        votes = torch.zeros(self.size, dtype=torch.int32)
        votes[self.rank] = vote
        done = threading.Event()  # Unlike torch's own wait, this one lets Ctrl-C through.
        self.waiting = True
        try:
            work = self._groups.start_sum(votes)
            work.get_future().add_done_callback(lambda _: done.set())
            if not done.wait(None if patient else self._timeout + _VOTE_GRACE):
                raise RuntimeError(f"no answer in {self._timeout + _VOTE_GRACE:g} s")
            work.wait()
        except RuntimeError as error:
            self._broken = f"another rank has died or hangs; rank {self.rank} saw: {error}"
            self._release.give_up()
            raise PipelineError(self._broken) from None
        finally:
            self.waiting = False
        cast: list[int] = votes.tolist()
        return cast

    def _end_test_on_all(self, own: Vote, cast: list[int], reason: str) -> None:
        """Exchange the reasons, and raise if another rank ended the test worse or sooner."""
        self._test_over = True
        reasons = self._groups.exchange(reason)
        if set(cast) == {Vote.PASSED}:
            return
        culprit = self._recover()
        worst = max(cast)
        rank = cast.index(worst)
        if worst == Vote.FAILED and culprit is not None and culprit != self.rank:
            # Whatever failed on this rank may only have lost its peer.
            outcome = Vote(cast[culprit]).name.lower()
            raise PeerLeftError(f"rank {culprit} {outcome}: {reasons[culprit]}")
        if own == worst:
            if own == Vote.PASSED:
                raise PipelineError(f"rank {cast.index(min(cast))} measures more than this one")
        elif worst == Vote.FAILED:
            raise PipelineError(f"rank {rank} failed: {reasons[rank]}")
        elif worst == Vote.SKIPPED:
            raise MissingPartError(f"rank {rank} skipped: {reasons[rank]}")
        else:
            raise PipelineError(f"rank {rank} ended the test while this one still measures")

    def _recover(self) -> int | None:
        """Return the rank that failed first, if the others had to be freed from a collective."""
        culprit = self._release.settle()
        self._release = Release(self._groups)
        return culprit

    def all_have_a_batch(self, has_batch: bool) -> bool:
        """Wait for every rank's batch, as a data-parallel step does."""
        return not any(self._vote(Vote.GO_ON if has_batch else Vote.OUT_OF_DATA))

    def gather(self, value: T, patient: bool = False) -> list[T]:
        """Return every rank's value. A `patient` rank waits without a timeout."""
        self._vote(Vote.GATHER, patient=patient)
        return self._groups.exchange(value)

    def gather_failures(self, failure: T | None) -> list[T]:
        """Return every rank's failure, and free those that wait in a collective of the user's."""
        if failure is not None:
            self._release.announce_failure(ends_the_test=False)
        failures = [found for found in self.gather(failure) if found is not None]
        if failures:
            self._recover()
        return failures

    def end_test(self, vote: Vote, reason: str = "") -> None:
        """Tell the others how this rank ended the test. Raise if another one ended it worse."""
        if self._test_over:
            return
        if vote != Vote.PASSED:
            if self._broken:  # This rank's own failure says more.
                return
            self._release.announce_failure(ends_the_test=True)
        self._vote(vote, reason)

    def synchronised(self, module: torch.nn.Module) -> torch.nn.Module:
        """Return the module wrapped in DistributedDataParallel."""
        self.gather(None)
        group = self._groups.for_model(self._timeout)
        return torch.nn.parallel.DistributedDataParallel(module, process_group=group)

    def close(self) -> None:
        """Wait for rank 0's reports, since torchrun kills all as soon as one exits in failure."""
        with contextlib.suppress(PipelineError):
            self._timeout = _REPORTING
            self._vote(Vote.PASSED)
        self._release.close()
        self._groups.close(is_whole=not self._broken)
