"""Makes what the `gpu_trainer` fixture gives."""

from __future__ import annotations

import importlib.util
import logging
import os
import sys
from typing import TYPE_CHECKING

from ..meter.context import Trainer
from . import DEFAULT_RATE, PRESETS, TrainerSpec
from .base import EmulatedTokenTrainer, EmulatedTrainer

if TYPE_CHECKING:
    from ..ranks import RankGroup

_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
"""The device files of the GPU drivers of NVIDIA, WSL and ROCm."""
_log = logging.getLogger(__name__)


def _may_have_cuda() -> bool:
    """Return False where no driver is loaded, which spares the import of torch."""
    return "torch" in sys.modules or any(map(os.path.exists, _DRIVERS))


def has_cuda() -> bool:
    if not _may_have_cuda():
        return False
    import torch

    return bool(torch.cuda.is_available())


def describe_auto() -> str:
    """Say what the default trainer will be, and leave CUDA uninitialised."""
    emulated = f"the emulated accelerator at {DEFAULT_RATE:g} samples/s"
    if not _may_have_cuda():
        return f"{emulated} (no CUDA device)"
    import torch

    # This asks NVML. After is_available(), no forked child could use CUDA.
    if not torch.cuda.device_count():
        return f"{emulated} (no CUDA device)"
    if not importlib.util.find_spec("transformers"):
        return f"{emulated} (ViT-B/16 needs the 'vit' extra)"
    return f"ViT-B/16 on CUDA for the batches that it can take, and else {emulated}"


def _can_train_vit() -> bool:
    if not (has_cuda() and importlib.util.find_spec("transformers")):
        return False
    import torch

    from .model import choose_device

    try:
        torch.ones(1, device=choose_device())
    except Exception as error:  # The device may be full, taken, or too old for this torch.
        _log.info("the GPU cannot be used, so the accelerator is emulated: %s", str(error))
        return False
    return True


def wants_pinned_memory(asked: TrainerSpec) -> bool:
    if asked.is_automatic:
        return _can_train_vit()
    return (asked.model == "vit" or callable(asked.model)) and has_cuda()


def _automatic_trainer(precision: str) -> Trainer:
    """Build the default ViT. Ranks share no gradients, since any of them may start emulating."""
    import torch

    from .model import AutomaticTrainer, ModelTrainer, build_vit

    try:
        with torch.random.fork_rng(devices=[]):  # The test draws what it would without a GPU.
            module = build_vit()
        return AutomaticTrainer(ModelTrainer(module, "ViT-B/16", precision))
    except Exception as error:  # The ViT may not fit, or transformers may not suit this torch.
        _log.info("the ViT cannot be built, so the accelerator is emulated: %s", str(error))
        return EmulatedTrainer(DEFAULT_RATE)


def make_trainer(asked: TrainerSpec, ranks: RankGroup | None = None) -> Trainer:
    """Return the trainer that the `gpu_trainer` marker asks for."""
    if asked.is_automatic and _can_train_vit():
        return _automatic_trainer(asked.precision)
    model = asked.model
    if model == "none":
        return Trainer()
    if asked.tokens_per_second:
        return EmulatedTokenTrainer(asked.tokens_per_second)
    if model in ("auto", "emulated"):
        return EmulatedTrainer(asked.samples_per_second or DEFAULT_RATE)
    if isinstance(model, str) and model in PRESETS:
        return EmulatedTrainer(PRESETS[model], model)

    import torch

    from .model import ModelTrainer, StepTrainer, build_vit

    precision = asked.precision
    wrap = ranks.synchronised if ranks else None
    if isinstance(model, str):
        name = asked.pretrained or ("ViT (custom)" if asked.config else "ViT-B/16")
        module = build_vit(asked.pretrained, asked.config)
        return ModelTrainer(module, name, precision, wrap)
    if isinstance(model, torch.nn.Module):
        return ModelTrainer(model, type(model).__name__, precision, wrap)
    return StepTrainer(model)
