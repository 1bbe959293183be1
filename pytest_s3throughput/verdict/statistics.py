"""Student's t, which is all that the gate needs of SciPy."""

from __future__ import annotations

import functools
import math


def _t_cdf(t: float, freedom: int) -> float:
    """The exact finite series for a whole number of degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for step in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (step + 1) / (step + 2)
    inside = math.sin(angle) * total
    return 0.5 + ((angle + inside) / math.pi if odd else inside / 2)


@functools.cache
def t_quantile(probability: float, freedom: int) -> float:
    low, high = 0.0, 1e6
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_cdf(middle, freedom) < probability else (low, middle)
    return high
