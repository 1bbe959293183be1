"""Users' own text, such as the names of functions, files and keys, made fit to show."""

from __future__ import annotations

from ..model.units import redact


def printable(text: str) -> str:
    """One line, with no credential and nothing that a terminal would obey."""
    words = " ".join(redact(str(text)).split())
    return "".join(letter if letter.isprintable() else "?" for letter in words)


def shortened(text: str, width: int) -> str:
    """Cut after redacting, since half a credential matches no pattern. Both ends are kept."""
    whole, head = printable(text), width // 3
    return whole if len(whole) <= width else f"{whole[:head]}…{whole[head + 1 - width :]}"
