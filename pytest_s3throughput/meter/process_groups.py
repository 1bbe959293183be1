"""torch.distributed's groups: a private one for the ranks' votes, and a default one on loan."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import socket
import sys
import time
from collections.abc import Hashable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ..model.errors import PipelineError
from .torch_internals import default_store

T = TypeVar("T")
_UNUSED_TAG = 0x53335450
_FOREVER = timedelta(hours=24)


def _meet(seconds: float) -> tuple[Any, int, int]:
    """The store, the rank and the size, once every rank has come to MASTER_ADDR."""
    deadline = time.monotonic() + seconds
    try:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        while int(os.environ["RANK"]) and not _is_listening(
            address
        ):  # torch would retry for longer
            if time.monotonic() > deadline:
                raise PipelineError(f"nothing listened on port {address[1]} in {seconds:g} s")
            time.sleep(0.1)
        return next(rendezvous("env://", timeout=timedelta(seconds=seconds)))  # type: ignore[no-any-return]
    except KeyError as error:
        raise PipelineError(f"{error.args[0]} is not set") from None
    except (RuntimeError, TimeoutError, ValueError, OverflowError) as error:
        raise PipelineError(str(error).splitlines()[0].rstrip(".")) from None


def _is_listening(address: tuple[str, int]) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=1):
        return True
    return False


def _gpu() -> Hashable | None:
    """Tells this rank's from the others', without starting CUDA."""
    if not torch.cuda.is_available():
        return None
    number = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), number


def backend_for(gpus: Sequence[Hashable | None]) -> str:
    """NCCL refuses two ranks on one GPU."""
    return "cpu:gloo,cuda:nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"


class ProcessGroups:
    def __init__(self, timeout: float, join_seconds: float) -> None:
        if dist.is_initialized():
            store, self.rank, self.size = default_store(), dist.get_rank(), dist.get_world_size()
        else:
            store, self.rank, self.size = _meet(join_seconds)
            store.set_timeout(timedelta(seconds=timeout))
        # torchrun's store outlives the ranks that it restarts.
        self._prefix = f"s3throughput/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store, self._timeout, self._numbers = store, timeout, itertools.count()
        # torch does not know of it, so it outlives the user's destroy_process_group().
        self._own: Any = dist.ProcessGroupGloo(self.new_store(), self.rank, self.size, _FOREVER)
        self._backend = backend_for(self.exchange(_gpu()))
        self._lent: object = None
        self._of_models: list[Any] = []
        self._initialise = dist.init_process_group
        self._yielding = functools.wraps(self._initialise)(lambda *a, **k: self._give_way(*a, **k))
        _rebind(self._initialise, self._yielding)

    def new_store(self) -> Any:
        return dist.PrefixStore(f"{self._prefix}/{next(self._numbers)}", self._store)  # type: ignore[attr-defined]

    def start_sum(self, tensor: torch.Tensor) -> Any:
        return self._own.allreduce([tensor])

    def exchange(self, value: T) -> list[T]:
        data, sizes = pickle.dumps(value), torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        self.start_sum(sizes).wait()
        own = torch.frombuffer(bytearray(data.ljust(int(sizes.max()))), dtype=torch.uint8)
        every = [torch.empty_like(own) for _ in range(self.size)]
        self._own.allgather([every], [own]).wait()
        return [pickle.loads(one.numpy().tobytes()) for one in every]

    def lend_default(self) -> None:
        """Unless there is one. A DistributedSampler, for one, needs it."""
        store = self.new_store()
        if not dist.is_initialized():
            place: dict[str, Any] = {"store": store, "rank": self.rank, "world_size": self.size}
            self._initialise(self._backend, timeout=timedelta(seconds=self._timeout), **place)
            self._lent = dist.group.WORLD

    def hang_up(self, on_models: bool) -> None:
        """End the others' gloo collectives on our groups with an error.

        Destroying a group would not while anything refers to it. gloo hangs up on every peer when a
        wait runs out.
        """
        groups = list(self._of_models) if on_models else []
        if self._lent is not None and self._lent is dist.group.WORLD:
            groups.append(self._lent)
        peer = (self.rank + 1) % self.size
        for group in groups:
            with contextlib.suppress(RuntimeError, ValueError):  # The user may have destroyed it.
                never: Any = dist.irecv(torch.zeros(1), peer, group, tag=_UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))

    def renew_default(self) -> None:
        self._take_back_default()
        self.lend_default()

    def _take_back_default(self) -> None:
        if self._lent is not None and self._lent is dist.group.WORLD:
            dist.destroy_process_group()
        self._lent = None

    def _give_way(self, *arguments: Any, **options: Any) -> None:
        self._take_back_default()
        self._initialise(*arguments, **options)

    def for_model(self, timeout: float) -> Any:
        self.lend_default()
        group = dist.new_group(timeout=timedelta(seconds=timeout), backend=self._backend)
        self._of_models.append(group)
        return group

    def destroy_those_of_models(self) -> None:
        """Each of NCCL's holds GPU memory."""
        while self._of_models:
            with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # the user did
                dist.destroy_process_group(self._of_models.pop())

    def close(self, is_whole: bool) -> None:
        _rebind(self._yielding, self._initialise)
        if is_whole:
            self._take_back_default()


def _rebind(old: object, new: object) -> None:
    """Also where a module has imported it by name."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", None)
        if isinstance(names, dict) and names.get("init_process_group") is old:
            names["init_process_group"] = new
