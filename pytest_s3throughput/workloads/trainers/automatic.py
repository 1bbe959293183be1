"""The default trainer of a machine with a GPU."""

from __future__ import annotations

import logging
from typing import Any

import torch

from . import DEFAULT_RATE
from .base import EmulatedTrainer
from .model import ModelTrainer, images_and_labels

_IMAGE_SHAPE = (3, 224, 224)
"""ViT-B/16 takes no other."""
_log = logging.getLogger(__name__)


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
