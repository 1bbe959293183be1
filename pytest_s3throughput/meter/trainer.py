"""What the meter and a trainer know of each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsInt


class Trainer:
    """Takes a batch and does nothing, which measures the loader alone."""

    label = "none"
    busy_seconds: float | None = None
    """An emulated accelerator's compute time so far."""
    device: Any = None
    """The torch device of a real model."""
    tokens_per_second: float | None = None
    """Of an emulated accelerator that was given in tokens."""
    positions: SupportsInt | None = None
    """The coming batch's tokens, with their padding. The meter sets it."""
    has_stepped = False
    """Whether it has been called. A test's own loop may leave it unused."""

    @property
    def uses_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def announce(self, samples: int | None, waited: float | None) -> None:
        """Take note of the size of the coming batch, and of the loader's time before it."""

    def describe(self, labels: Sequence[str], gpu: str | None) -> str:
        """Name what took an epoch's batches, from the labels that it had and the GPU that ran."""
        return ", then ".join(labels)

    def __call__(self, batch: Any) -> Any:
        self.has_stepped = True
        return None

    def close(self) -> None:
        pass
