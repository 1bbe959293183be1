"""What requests cost, at prices that the user can set."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.errors import SettingError
from ..model.units import parse_choice, parse_number, split_list

# US dollars for 1,000 requests. S3 bills HEAD as GET, LIST as PUT, and DELETE not at all.
STANDARD_PRICES = {"GET": 0.0004, "PUT": 0.005}
EXPRESS_PRICES = {"GET": 0.00003, "PUT": 0.00113}
STORAGE_PRICE, EXPRESS_STORAGE_PRICE = 0.023, 0.11
"""US dollars for a GB for a month."""
_EXPRESS_READ, _EXPRESS_WRITE = 0.0006, 0.0032
"""US dollars for a GB. Standard charges for none."""
EGRESS_PRICE = 0.09
"""US dollars for a GB sent to the internet. Another region costs less, and its own nothing."""


def parse_prices(value: object) -> dict[str, float]:
    prices = {}
    for item in split_list(value):
        name, equals, price = str(item).partition("=")
        if not equals:
            raise SettingError(f"{item!r} is not a price; write GET=0.0004,PUT=0.005")
        prices[parse_choice(name, STANDARD_PRICES, "kind of request")] = parse_number(price)
    return prices


def _is_express(backend_detail: str) -> bool:
    return "express" in backend_detail.split(", ")


def request_cost(
    requests: Mapping[str, int],
    backend_detail: str,
    own: Mapping[str, float],
    read: int = 0,
    written: int = 0,
) -> float:
    """With the bytes that they move."""
    is_express = _is_express(backend_detail)
    prices = {**(EXPRESS_PRICES if is_express else STANDARD_PRICES), **own}
    return is_express * (read * _EXPRESS_READ + written * _EXPRESS_WRITE) / 1e9 + sum(
        count / 1000 * prices["GET" if name in ("GET", "HEAD") else "PUT"]
        for name, count in requests.items()
        if name != "DELETE"
    )


def monthly_cost(size: int, backend_detail: str) -> float:
    return size / 1e9 * (EXPRESS_STORAGE_PRICE if _is_express(backend_detail) else STORAGE_PRICE)
