"""Makes what the `gpu_trainer` fixture gives."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..trainers import DEFAULT_RATE, PRESETS
from ..trainers.base import EmulatedTrainer, Trainer

if TYPE_CHECKING:
    from ..measure.team import Team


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


def _model(asked: Mapping[str, Any]) -> Any:
    model = asked.get("model", "auto")
    if model == "auto":
        return "vit" if "samples_per_second" not in asked and has_cuda() else "emulated"
    return model


def wants_pinned_memory(asked: Mapping[str, Any]) -> bool:
    model = _model(asked)
    return (model == "vit" or callable(model)) and has_cuda()


def make_trainer(asked: Mapping[str, Any], team: Team | None = None) -> Trainer:
    model, rate = _model(asked), asked.get("samples_per_second")
    if model == "none":
        return Trainer()
    if model == "emulated":
        return EmulatedTrainer(rate or DEFAULT_RATE)
    if isinstance(model, str) and model in PRESETS:
        return EmulatedTrainer(PRESETS[model], model)

    import torch

    from ..trainers.model import ModelTrainer, StepTrainer, build_vit

    precision, wrap = asked.get("precision", "float32"), team.synchronised if team else None
    if model == "vit":
        name = asked.get("pretrained") or ("ViT (custom)" if asked.get("config") else "ViT-B/16")
        module = build_vit(asked.get("pretrained"), asked.get("config"))
        return ModelTrainer(module, name, precision, wrap)
    if isinstance(model, torch.nn.Module):
        return ModelTrainer(model, type(model).__name__, precision, wrap)
    return StepTrainer(model)
