"""Images to 3×224×224 uint8, by libjpeg-turbo and torch or by Pillow, and tokens to int64."""

from __future__ import annotations

import io
import warnings
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image, UnidentifiedImageError
from torch.nn.functional import interpolate

from ...model.errors import DataError

SIDE = 224
MAX_PIXELS = 170_000_000
_CHANNELS = (1, 3, 4)
_FOR_OTHER_DATA = "for other data pass decode=False or a function"
_MARGIN = 1.5
"""Decoding to less than this multiple of the target blurs, to below 33 dB against Pillow."""


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(f"it has {width}×{height} pixels; the limit is {MAX_PIXELS:,}")


def decode_turbo(data: bytes) -> torch.Tensor:
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_pixels(width, height)
        if colours in ("CMYK", "YCCK"):
            return decode_pillow(data)
        # libjpeg-turbo can decode straight to a half, quarter or eighth, and does so with SIMD.
        shrink = next(n for n in (8, 4, 2, 1) if n == 1 or min(height, width) >= n * _MARGIN * SIDE)
        pixels = simplejpeg.decode_jpeg(
            data,
            "RGBX",  # torch's vectorised resize works on four channels, and would repack three
            fastdct=True,
            min_height=-(-height // shrink) if shrink > 1 else 0,
            min_width=-(-width // shrink) if shrink > 1 else 0,
        )
    except ValueError:  # another type of image, or a flaw that Pillow may forgive
        return decode_pillow(data)
    image = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    if shrink == 1:
        return interpolate(image, (SIDE, SIDE), mode="bilinear", antialias=True)[0, :3]
    # The decoder rounded the size up. Scaling by the true size keeps the picture in its place.
    scales = [SIDE * shrink / side * (1 + 1e-9) for side in (height, width)]
    resized = interpolate(image, scale_factor=scales, mode="bilinear", antialias=True)
    return resized[0, :3, :SIDE, :SIDE]


def decode_pillow(data: bytes) -> torch.Tensor:
    if not len(data):
        raise DataError("it is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about large images, which have a limit here
            image = Image.open(io.BytesIO(data))
            _check_pixels(*image.size)
            if image.mode[0] in "IF":  # convert() would clip these to white
                pixels = np.asarray(image)
                return _resized(Image.fromarray(_eight_bits(pixels, image.format == "PNG")))
            return _resized(image)
    except UnidentifiedImageError:
        raise DataError(
            f"it is not an image, or its header is corrupt; {_FOR_OTHER_DATA}"
        ) from None
    except Image.DecompressionBombError:
        raise DataError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"the image is corrupt: {error}") from None


def _resized(image: Image.Image) -> torch.Tensor:
    coloured = image if image.mode == "RGB" else image.convert("RGB")
    resized = coloured.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def _eight_bits(pixels: Any, has_sixteen: bool = False) -> Any:
    """Types without a usual range are stretched to their own."""
    if pixels.dtype == np.uint8:
        return pixels
    if has_sixteen or pixels.dtype.str[1:] == "u2":
        return (pixels >> 8).astype(np.uint8)
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return ((values - low) * (255 / (high - low))).astype(np.uint8)


def decode_pixels(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """From an array, with its channels first, last or absent."""
    pixels = np.frombuffer(data, dtype).reshape(shape)
    if pixels.ndim == 3 and shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS):
        raise DataError(f"it is an array of {shape}, and not an image; {_FOR_OTHER_DATA}")
    return _resized(Image.fromarray(np.ascontiguousarray(_eight_bits(pixels))))


def decode_tokens(data: bytes, dtype: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype).astype(np.int64))


DECODERS = {"turbo": decode_turbo, "pillow": decode_pillow}
