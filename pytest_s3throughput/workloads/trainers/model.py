"""Really trains a model: forward, backward and an optimizer step."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from ...model.errors import MissingPartError, SettingError
from .base import Trainer

_CLASSES = 1000


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_name(device)) if device.type == "cuda" else "CPU"


def build_vit(pretrained: str | None = None, config: dict[str, Any] | None = None) -> Any:
    """ViT-B/16 unless `config` says otherwise. Downloads nothing unless `pretrained` is given."""
    if not importlib.util.find_spec("transformers"):
        raise MissingPartError(
            "the ViT trainer needs the 'vit' extra (pip install transformers); "
            "gpu_trainer(model='emulated') does not"
        )
    from transformers import ViTConfig, ViTForImageClassification

    options: dict[str, Any] = {"num_labels": _CLASSES, **(config or {})}
    if not pretrained:
        return ViTForImageClassification(ViTConfig(**options))
    try:
        return ViTForImageClassification.from_pretrained(
            pretrained, ignore_mismatched_sizes=True, **options
        )
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot load the pretrained model {pretrained!r}: {error}") from None


class ModelTrainer(Trainer):
    """Never waits for the device: the loss stays a tensor."""

    def __init__(
        self,
        module: torch.nn.Module,
        name: str,
        precision: str = "float32",
        wrap: Callable[[Any], Any] | None = None,
    ) -> None:
        self.device = choose_device()
        self.label = f"{name} {precision} on {device_name(self.device)}"
        self.module = module.to(self.device).train()
        self._forward = wrap(self.module) if wrap else self.module
        self._optimizer = torch.optim.AdamW(self.module.parameters(), lr=1e-4)
        self._autocast = precision == "bfloat16"

    def __call__(self, batch: Any) -> torch.Tensor:
        images, labels = (batch["image"], batch["label"]) if isinstance(batch, dict) else batch[:2]
        if not isinstance(images, torch.Tensor):
            raise SettingError("a real model needs decoded images; drop decode=False")
        images = images.to(self.device, non_blocking=True)
        labels = labels.to(self.device, non_blocking=True)
        if images.dtype == torch.uint8:
            images = images.float().div_(127.5).sub_(1)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast):
            output = self._forward(images)
            logits = getattr(output, "logits", output)
            # The modulo gives unlabelled samples (-1) a class: only the work matters here.
            loss = torch.nn.functional.cross_entropy(logits, labels % logits.shape[-1])
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def close(self) -> None:
        del self._forward, self._optimizer, self.module
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


class StepTrainer(Trainer):
    """The user's own step."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self.device = choose_device()
        self.label = f"{getattr(step, '__name__', 'step')} on {device_name(self.device)}"

    def __call__(self, batch: Any) -> Any:
        return self._step(batch)
