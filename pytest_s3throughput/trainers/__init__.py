"""What consumes batches: an emulated accelerator, a real model, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

MODELS = ("auto", "vit", "emulated", "none")
DEFAULT_RATE = 138.0
"""ViT-B/16 on one A10G, in samples per second."""

# DLIO's workloads for MLPerf Storage: the batch size, divided by the seconds for a batch.
PRESETS = {
    "resnet50-a100": 400 / 0.435,
    "resnet50-h100": 400 / 0.224,
    "unet3d-a100": 7 / 0.636,
    "unet3d-h100": 7 / 0.323,
    "cosmoflow-a100": 1 / 0.00551,
    "cosmoflow-h100": 1 / 0.00350,
}


@dataclass(frozen=True)
class TrainerSpec:
    """The arguments of the `gpu_trainer` marker."""

    model: str | Callable[..., object] = "auto"
    samples_per_second: float | None = None
    pretrained: str | None = None
    config: dict[str, object] | None = None
    precision: str = "float32"
    tokens_per_second: float | None = None

    @property
    def is_automatic(self) -> bool:
        return self.model == "auto" and not (self.samples_per_second or self.tokens_per_second)
