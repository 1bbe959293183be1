"""Seeded samples: JPEGs of noise, the hardest kind to decode for their size, or tokens."""

from __future__ import annotations

import math

import numpy as np
import simplejpeg

from .formats.base import Sample, Traits

CLASSES = 100
VOCABULARY = 50_257
"""GPT-2's."""
MAX_JPEG_SIZE = 32 * 10**6
"""Larger samples are random bytes: volumes of that size are not stored as one JPEG."""
_OFFSETS = 1 << 22
_QUALITY = 75
_JPEG_HEADER = 623
_BYTES_PER_PIXEL = 0.597
_ASPECT = 4 / 3


class Synthesizer:
    def __init__(self, sample_size: int, seed: int) -> None:
        self._size, self._seed = sample_size, seed
        pixels = max(sample_size - _JPEG_HEADER, 1) / _BYTES_PER_PIXEL
        # Whole 16-pixel blocks in one direction keep the size close to what was asked.
        self._height = max(1, round(math.sqrt(pixels / _ASPECT) / 16)) * 16
        self._width = max(1, round(pixels / self._height))
        if sample_size <= MAX_JPEG_SIZE:
            # Each image is a different window on one pool, since drawing noise costs as much
            # as a third of encoding it.
            length = _OFFSETS + self._height * self._width * 3
            self._noise = np.frombuffer(np.random.default_rng(seed).bytes(length), np.uint8)

    def sample(self, number: int) -> Sample:
        label = (number + self._seed) % CLASSES
        key = f"{label:03d}/{number:08d}"
        if self._size > MAX_JPEG_SIZE:
            data = np.random.default_rng([self._seed, number]).bytes(self._size)
            return Sample(key, "bin", data, label)
        offset = number * 1_000_003 % _OFFSETS
        pixels = self._noise[offset : offset + self._height * self._width * 3]
        image = pixels.reshape(self._height, self._width, 3)
        data = simplejpeg.encode_jpeg(image, quality=_QUALITY, colorsubsampling="420")
        return Sample(key, "jpg", data, label)


def token_sample(length: int, seed: int, number: int) -> Sample:
    tokens = np.random.default_rng([seed, number]).integers(
        VOCABULARY, size=length, dtype=np.uint16
    )
    traits = Traits("bin", dtype="<u2", shape=(length,))
    return Sample(f"{number:08d}", "bin", tokens.astype("<u2").tobytes(), -1, None, traits)


def encoder_version(has_tokens: bool = False) -> str:
    """Of the library that decides the samples' bytes."""
    return str((np if has_tokens else simplejpeg).__version__)
