"""A pipeline's worker processes: why one was lost, and ending the rest."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

from ..model.units import format_size
from .resources import shared_memory

STACK_SIGNAL = signal.SIGURG
"""Asks a worker for its stacks. Harmless to one that has no handler."""
STACKS_VARIABLE = "S3THROUGHPUT_STACKS_FILE"
_TORCH_LOST_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")
_TORCH_NO_ROOM = re.compile(r"/torch_\d+_\d+\w*>.*No space left")


def shared_memory_hint(allocation_failed: bool = False) -> str | None:
    usage = shared_memory()
    if not usage or not (allocation_failed or usage[1] - usage[0] < 64 * 2**20):
        return None
    return (
        f"/dev/shm is too small for the batches in flight ({format_size(usage[1] - usage[0])} free "
        f"of {format_size(usage[1])}). Enlarge it (docker run --shm-size), or lower the workers, "
        "prefetch_factor or batch_size."
    )


def cause_of(error: BaseException, workers: Sequence[BaseProcess], in_loader: bool) -> str | None:
    """Words for an error of torch's own about a lost worker or full shared memory."""
    if in_loader and _TORCH_NO_ROOM.search(str(error)):
        return shared_memory_hint(allocation_failed=True)
    # torch reports a worker's death from a signal handler, and so inside the step too.
    is_lost = isinstance(error, RuntimeError) and _TORCH_LOST_WORKER.match(str(error))
    if not is_lost and not (in_loader and isinstance(error, OSError | EOFError)):
        return None
    hints = {
        -signal.SIGKILL: "The usual cause is the kernel's out-of-memory killer; try fewer workers.",
        -signal.SIGBUS: shared_memory_hint(allocation_failed=True),
    }
    for worker in workers:
        # SIGTERM is how the survivors of any failure are ended.
        if (code := worker.exitcode or 0) < 0 and code != -signal.SIGTERM:
            name = signal.Signals(-code).name
            hint = hints.get(code) or ""
            return f"DataLoader worker (pid {worker.pid}) was killed by {name}. {hint}".strip()
    return "A DataLoader worker was lost." if is_lost else None


def kill(workers: Sequence[BaseProcess]) -> None:
    # torch reports a worker's death from a signal handler, at any line of ours.
    for end in (BaseProcess.terminate, BaseProcess.kill):
        for worker in workers:
            with contextlib.suppress(RuntimeError):
                end(worker)
        for worker in workers:
            with contextlib.suppress(RuntimeError):
                worker.join(1)
