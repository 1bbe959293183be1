"""The ranks of a distributed run, kept in step through torch.distributed.

Every exchange begins with the same kind of vote. A rank that fails or skips casts one last vote,
which meets whichever vote the others come to next, so nobody waits for a rank that has left.
"""

from __future__ import annotations

import contextlib
import threading
from enum import IntEnum
from typing import TypeVar

import torch

from ..model.errors import MissingPartError, PipelineError
from .process_groups import ProcessGroups
from .release import Release

T = TypeVar("T")
_GRACE = 10
"""Seconds beyond the timeout, in which a stalled rank can say so itself."""
_REPORTING = 300


class Vote(IntEnum):
    GO_ON = 0
    OUT_OF_DATA = 1
    GATHER = 2
    PASSED = 3
    SKIPPED = 4
    FAILED = 5


class PeerLeftError(PipelineError):
    """Another rank left the test, and this rank's collectives were ended by force."""


class RankGroup:
    def __init__(self, timeout: float, join_seconds: float | None = None) -> None:
        """`join_seconds` bounds the wait for ranks that may not exist."""
        self._groups = ProcessGroups(timeout, join_seconds or timeout)
        self.rank, self.size = self._groups.rank, self._groups.size
        self._broken: str | None = None
        self.waiting = False
        self._release = Release(self._groups)
        self.begin_test(timeout)

    def begin_test(self, timeout: float) -> None:
        self._timeout, self._test_over = timeout, False
        if not self._broken:
            self._groups.destroy_those_of_models()
            self._groups.lend_default()

    def _vote(self, vote: Vote, reason: str = "", patient: bool = False) -> list[int]:
        if self._broken:
            raise PipelineError(self._broken)
        votes = torch.zeros(self.size, dtype=torch.int32)
        votes[self.rank] = vote
        done = threading.Event()  # unlike torch's own wait, this one lets Ctrl-C through
        self.waiting = True
        try:
            work = self._groups.start_sum(votes)
            work.get_future().add_done_callback(lambda _: done.set())
            if not done.wait(None if patient else self._timeout + _GRACE):
                raise RuntimeError(f"no answer in {self._timeout + _GRACE:g} s")
            work.wait()
        except RuntimeError as error:
            self._broken = f"another rank has died or hangs; rank {self.rank} saw: {error}"
            self._release.give_up()
            raise PipelineError(self._broken) from None
        finally:
            self.waiting = False
        cast: list[int] = votes.tolist()
        if max(cast) >= Vote.PASSED:
            self._test_over = True
            reasons = self._groups.exchange(reason)
            culprit = None if set(cast) == {Vote.PASSED} else self._recover()
            if culprit is not None and culprit != self.rank and max(cast) == Vote.FAILED:
                # Whatever failed on this rank may only have lost its peer.
                outcome = Vote(cast[culprit]).name.lower()
                raise PeerLeftError(f"rank {culprit} {outcome}: {reasons[culprit]}")
            self._raise_for_others(vote, cast, reasons)
        elif min(cast) < max(cast) == Vote.GATHER:
            raise PipelineError(
                f"rank {cast.index(Vote.GATHER)} left its loop before rank {cast.index(min(cast))}"
                "; bound the loop with batches= or seconds="
            )
        return cast

    def _recover(self) -> int | None:
        """Return the rank that failed first, if the others had to be freed from a collective."""
        culprit = self._release.settle()
        self._release = Release(self._groups)
        return culprit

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

    def all_have_a_batch(self, has_batch: bool) -> bool:
        """The synchronisation of one data-parallel step."""
        return not any(self._vote(Vote.GO_ON if has_batch else Vote.OUT_OF_DATA))

    def gather(self, value: T, patient: bool = False) -> list[T]:
        self._vote(Vote.GATHER, patient=patient)
        return self._groups.exchange(value)

    def gather_failures(self, failure: T | None) -> list[T]:
        """After the user's code, in whose collectives the others may wait for one that failed."""
        if failure is not None:
            self._release.announce_failure(ends_the_test=False)
        failures = [found for found in self.gather(failure) if found is not None]
        if failures:
            self._recover()
        return failures

    def end_test(self, vote: Vote, reason: str = "") -> None:
        """Raises if another rank ended worse."""
        if not self._test_over and not (self._broken and vote != Vote.PASSED):
            if vote != Vote.PASSED:
                self._release.announce_failure(ends_the_test=True)
            self._vote(vote, reason)

    def synchronised(self, module: torch.nn.Module) -> torch.nn.Module:
        self.gather(None)
        group = self._groups.for_model(self._timeout)
        return torch.nn.parallel.DistributedDataParallel(module, process_group=group)

    def close(self) -> None:
        """Waits for rank 0's reports, since torchrun kills all as soon as one exits in failure."""
        with contextlib.suppress(PipelineError):
            self._timeout = _REPORTING
            self._vote(Vote.PASSED)
        self._release.close()
        self._groups.close(is_whole=not self._broken)
