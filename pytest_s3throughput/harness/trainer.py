"""Makes what the `gpu_trainer` fixture gives."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..workloads.trainers import DEFAULT_RATE, PRESETS, TrainerSpec
from ..workloads.trainers.base import EmulatedTokenTrainer, EmulatedTrainer, Trainer

if TYPE_CHECKING:
    from ..meter.ranks import RankGroup


def has_cuda() -> bool:
    # Where no driver is loaded, torch need not be imported to learn that.
    drivers = ("/dev/nvidiactl", "/dev/dxg")
    if "torch" not in sys.modules and not any(map(os.path.exists, drivers)):
        return False
    import torch

    return bool(torch.cuda.is_available())


def describe_auto() -> str:
    if has_cuda():
        return "ViT-B/16 on CUDA"
    return f"the emulated accelerator at {DEFAULT_RATE:g} samples/s (no CUDA device)"


def _model(asked: TrainerSpec) -> str | Callable[..., object]:
    if asked.model == "auto":
        return "vit" if asked.is_automatic and has_cuda() else "emulated"
    return asked.model


def wants_pinned_memory(asked: TrainerSpec) -> bool:
    model = _model(asked)
    return (model == "vit" or callable(model)) and has_cuda()


def make_trainer(asked: TrainerSpec, ranks: RankGroup | None = None) -> Trainer:
    model, rate = _model(asked), asked.samples_per_second
    if model == "none":
        return Trainer()
    if asked.tokens_per_second:
        return EmulatedTokenTrainer(asked.tokens_per_second)
    if model == "emulated":
        return EmulatedTrainer(rate or DEFAULT_RATE)
    if isinstance(model, str) and model in PRESETS:
        return EmulatedTrainer(PRESETS[model], model)

    import torch

    from ..workloads.trainers.model import ModelTrainer, StepTrainer, build_vit

    precision, wrap = asked.precision, ranks.synchronised if ranks else None
    if isinstance(model, str):
        name = asked.pretrained or ("ViT (custom)" if asked.config else "ViT-B/16")
        module = build_vit(asked.pretrained, asked.config)
        return ModelTrainer(module, name, precision, wrap)
    if isinstance(model, torch.nn.Module):
        return ModelTrainer(model, type(model).__name__, precision, wrap)
    return StepTrainer(model)
