"""Encoded images to 3×224×224 uint8, by libjpeg-turbo and torch, or by Pillow."""

from __future__ import annotations

import io
import warnings

import numpy as np
import simplejpeg
import torch
from PIL import Image, UnidentifiedImageError
from torch.nn.functional import interpolate

from ...model.errors import DataError

SIDE = 224
MAX_PIXELS = 170_000_000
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
            coloured = image if image.mode == "RGB" else image.convert("RGB")
            resized = coloured.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    except UnidentifiedImageError:
        raise DataError(
            "it is not an image, or its header is corrupt; "
            "for other data pass decode=False or a function"
        ) from None
    except Image.DecompressionBombError:
        raise DataError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"the image is corrupt: {error}") from None
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


DECODERS = {"turbo": decode_turbo, "pillow": decode_pillow}
