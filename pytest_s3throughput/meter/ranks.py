"""The ranks of a distributed run, kept in step through torch.distributed.

Every exchange begins with the same kind of vote. A rank that fails or skips casts one last vote,
which meets whichever vote the others come to next, so nobody waits for a rank that has left.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from datetime import timedelta
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ..model.errors import MissingPartError, PipelineError

T = TypeVar("T")
_GRACE = 10
"""Seconds beyond the timeout, in which a stalled rank can say so itself."""
_FOREVER = timedelta(hours=24)


class Vote(IntEnum):
    GO_ON = 0
    OUT_OF_DATA = 1
    GATHER = 2
    PASSED = 3
    SKIPPED = 4
    FAILED = 5


def _meet(seconds: float) -> dict[str, Any]:
    """The arguments of init_process_group, once every rank has come to MASTER_ADDR."""
    deadline = time.monotonic() + seconds
    try:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        while int(os.environ["RANK"]) and not _is_listening(
            address
        ):  # torch would retry for longer
            if time.monotonic() > deadline:
                raise PipelineError(f"nothing listened on port {address[1]} in {seconds:g} s")
            time.sleep(0.1)
        store, rank, size = next(rendezvous("env://", timeout=timedelta(seconds=seconds)))
    except KeyError as error:
        raise PipelineError(f"{error.args[0]} is not set") from None
    except (RuntimeError, ValueError, OverflowError) as error:
        raise PipelineError(str(error).splitlines()[0].rstrip(".")) from None
    return {"store": store, "rank": rank, "world_size": size}


def _is_listening(address: tuple[str, int]) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=1):
        return True
    return False


class RankGroup:
    def __init__(self, timeout: float, join_seconds: float | None = None) -> None:
        """`join_seconds` bounds the wait for ranks that may not exist."""
        self._owns_default_group = not dist.is_initialized()
        if self._owns_default_group:
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            met = _meet(join_seconds) if join_seconds else {}
            if met:
                met["store"].set_timeout(timedelta(seconds=timeout))
            dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **met)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._broken: str | None = None
        self.waiting = False
        self.begin_test(timeout)

    def begin_test(self, timeout: float) -> None:
        self._timeout, self._test_over = timeout, False

    def _vote(self, vote: Vote, reason: str = "", patient: bool = False) -> list[int]:
        if self._broken:
            raise PipelineError(self._broken)
        votes = torch.zeros(self.size, dtype=torch.int32)
        votes[self.rank] = vote
        done = threading.Event()  # unlike torch's own wait, this one lets Ctrl-C through
        self.waiting = True
        try:
            work = dist.all_reduce(votes, group=self._group, async_op=True)
            work.get_future().add_done_callback(lambda _: done.set())
            if not done.wait(None if patient else self._timeout + _GRACE):
                raise RuntimeError(f"no answer in {self._timeout + _GRACE:g} s")
            work.wait()
        except RuntimeError as error:
            self._broken = f"another rank has died or hangs; rank {self.rank} saw: {error}"
            raise PipelineError(self._broken) from None
        finally:
            self.waiting = False
        cast: list[int] = votes.tolist()
        if max(cast) >= Vote.PASSED:
            self._test_over = True
            self._raise_for_others(vote, cast, self._exchange(reason))
        elif min(cast) < max(cast) == Vote.GATHER:
            raise PipelineError(
                f"rank {cast.index(Vote.GATHER)} left its loop before rank {cast.index(min(cast))}"
                "; bound the loop with batches= or seconds="
            )
        return cast

    def _raise_for_others(self, own: Vote, cast: list[int], reasons: list[str]) -> None:
        worst = max(cast)
        rank = cast.index(worst)
        if own == worst:
            if own == Vote.PASSED and min(cast) < Vote.PASSED:
                raise PipelineError(f"rank {cast.index(min(cast))} measures more than this one")
        elif worst == Vote.FAILED:
            raise PipelineError(f"rank {rank} failed: {reasons[rank]}")
        elif worst == Vote.SKIPPED:
            raise MissingPartError(f"rank {rank} skipped: {reasons[rank]}")
        else:
            raise PipelineError(f"rank {rank} ended the test while this one still measures")

    def _exchange(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def all_have_a_batch(self, has_batch: bool) -> bool:
        """The synchronisation of one data-parallel step."""
        return not any(self._vote(Vote.GO_ON if has_batch else Vote.OUT_OF_DATA))

    def gather(self, value: T, patient: bool = False) -> list[T]:
        self._vote(Vote.GATHER, patient=patient)
        return self._exchange(value)

    def end_test(self, vote: Vote, reason: str = "") -> None:
        """Raises if another rank ended worse."""
        if not self._test_over and not (self._broken and vote != Vote.PASSED):
            self._vote(vote, reason)

    def synchronised(self, module: torch.nn.Module) -> torch.nn.Module:
        self.gather(None)
        group = dist.new_group(timeout=timedelta(seconds=self._timeout))
        return torch.nn.parallel.DistributedDataParallel(module, process_group=group)

    def close(self) -> None:
        if self._owns_default_group and not self._broken:
            dist.destroy_process_group()
