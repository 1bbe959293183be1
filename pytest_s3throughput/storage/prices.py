"""What requests cost, at prices that the user can set."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.errors import SettingError
from ..model.units import parse_choice, parse_number, split_list

# US dollars for 1,000 requests. S3 bills HEAD as GET, and LIST as PUT.
STANDARD_PRICES = {"GET": 0.0004, "PUT": 0.005}
EXPRESS_PRICES = {"GET": 0.00003, "PUT": 0.00113}
STORAGE_PRICE = 0.023
"""US dollars for a GB for a month, in S3 Standard."""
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


def request_cost(
    requests: Mapping[str, int], backend_detail: str, own: Mapping[str, float]
) -> float:
    prices = {**(EXPRESS_PRICES if "express" in backend_detail else STANDARD_PRICES), **own}
    return sum(
        count / 1000 * prices["GET" if name in ("GET", "HEAD") else "PUT"]
        for name, count in requests.items()
    )
