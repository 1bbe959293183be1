"""The trainers that run a real model, or the user's own step."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..hooks.torch_internals import never_free_in_children
from ..meter.context import Trainer
from ..results.errors import MissingPartError, SettingError
from . import DEFAULT_RATE
from .base import EmulatedTrainer

_CLASSES = 1000
"""ImageNet has this many classes."""
_IMAGE_SHAPE = (3, 224, 224)
"""ViT-B/16 takes only images of this shape."""
_log = logging.getLogger(__name__)


def choose_device(module: torch.nn.Module | None = None) -> torch.device:
    """Return the GPU of this rank, or else the one that the module is on, or the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    elif module is not None:
        for parameter in module.parameters():
            if parameter.is_cuda:
                return parameter.device
    return torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_name(device)) if device.type == "cuda" else "CPU"


def build_vit(pretrained: str | None = None, config: dict[str, Any] | None = None) -> Any:
    """Build ViT-B/16, or what `config` says. Download nothing unless `pretrained` is given."""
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


def images_and_labels(batch: Any) -> tuple[Any, Any]:
    images, labels = (batch["image"], batch["label"]) if isinstance(batch, dict) else batch[:2]
    return images, labels


class ModelTrainer(Trainer):
    """Trains a model. It never waits for the device, so the loss stays a tensor."""

    def __init__(
        self,
        module: torch.nn.Module,
        name: str,
        precision: str = "float32",
        wrap: Callable[[Any], Any] | None = None,
    ) -> None:
        never_free_in_children(self, module)
        self.device = choose_device(module)
        self.label = f"{name} {precision} on {device_name(self.device)}"
        self.module = module.to(self.device).train()
        self._forward = wrap(self.module) if wrap else self.module
        self._optimizer = torch.optim.AdamW(self.module.parameters(), lr=1e-4)
        self._autocast = precision == "bfloat16"
        self._undo = contextlib.ExitStack()
        if self.uses_cuda:  # A loader pins its batches on the current device, in a context there.
            self._undo.enter_context(torch.cuda.device(self.device))
            self._undo.callback(torch.cuda.empty_cache)

    def __call__(self, batch: Any) -> torch.Tensor:
        self.has_stepped = True
        try:
            return self._train(batch)
        except BaseException as error:
            # The traceback would keep the step's tensors, for a later loader's workers to free.
            traceback.clear_frames(error.__traceback__)
            del batch
            raise
        finally:
            self._optimizer.zero_grad()

    def _train(self, batch: Any) -> torch.Tensor:
        images, labels = images_and_labels(batch)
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
        return loss.detach()

    def close(self) -> None:
        # The model and the optimizer have reference cycles, so they may outlive this object.
        never_free_in_children(self._forward, self._optimizer, *self.module.modules())
        del self._forward, self._optimizer, self.module
        self._undo.close()


class StepTrainer(Trainer):
    """The user's own step."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        never_free_in_children(self, step)
        self._step = step
        self._name = getattr(step, "__name__", "step")
        self.device = choose_device()
        self.label = f"{self._name} on {device_name(self.device)}"

    def describe(self, labels: Sequence[str], gpu: str | None) -> str:
        # The step may have run on another device than the one that was chosen for it.
        return f"{self._name} on {gpu or 'CPU'}"

    def __call__(self, batch: Any) -> Any:
        self.has_stepped = True
        return self._step(batch)


class AutomaticTrainer(EmulatedTrainer):
    """Trains the ViT until a batch comes that it cannot take, and emulates the rest of that epoch.

    A test that passes without a GPU therefore runs with one too. `label` names whichever took the
    latest batch.
    """

    def __init__(self, vit: ModelTrainer) -> None:
        super().__init__(DEFAULT_RATE)
        self._vit = vit
        self._emulated_label = self.label
        self._is_emulating = False
        self.label = vit.label
        self.device = vit.device

    @property
    def module(self) -> torch.nn.Module:
        return self._vit.module

    def announce(self, samples: int | None, waited: float | None) -> None:
        super().announce(samples, waited)
        if samples is None:  # The epoch has ended, and the next may have other batches.
            self._is_emulating = False

    def __call__(self, batch: Any) -> Any:
        self.has_stepped = True
        if not self._is_emulating and _fits_the_vit(batch):
            try:
                loss = self._vit(batch)
            except Exception as error:  # The batch may be too large for the device's memory.
                _log.info("the ViT failed, so the accelerator is emulated: %s", str(error))
            else:
                self.label = self._vit.label
                return loss
        self._is_emulating = True
        self.label = self._emulated_label
        return super().__call__(batch)

    def close(self) -> None:
        self._vit.close()


def _fits_the_vit(batch: Any) -> bool:
    try:
        images, labels = images_and_labels(batch)
    except Exception:  # A batch may be of any type, and each fails in its own way.
        return False
    if not (isinstance(images, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    if images.is_nested or labels.is_nested:
        return False
    return images.shape[1:] == _IMAGE_SHAPE and labels.shape == images.shape[:1]
