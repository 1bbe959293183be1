"""What may be stored of a test's ID and parameters, which can hold secrets."""

from __future__ import annotations

import re
from collections.abc import Mapping

import pytest

from ..results.redaction import SECRET_NAME, redact

_RANDOM_TEXT = re.compile(r"[A-Za-z0-9+/]{24,}")
"""A run of base64 that is longer than ordinary names are."""
_MOST_CAPITALS_IN_A_NAME = 4
_MAX_DEPTH = 4
"""Mappings are followed this deep, which also ends a mapping that holds itself."""


def public_id(item: pytest.Item) -> str:
    """Return the node ID, with each secret parameter named as pytest names an object: `password0`.

    Other parameters stay, since baselines match on them.
    """
    callspec = getattr(item, "callspec", None)
    if callspec is None or not item.nodeid.endswith(f"[{callspec.id}]"):
        return item.nodeid
    shown = callspec.id
    texts = {name: _as_id(value) for name, value in callspec.params.items()}
    # The longest goes first, since one secret may be a part of another.
    for name, text in sorted(texts.items(), key=lambda pair: -len(pair[1])):
        if text and _is_secret(name, text):
            whole = rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z])"
            shown = re.sub(whole, f"{name}{callspec.indices[name]}", shown)
    if redact(shown) != shown:  # Two IDs may differ only in what is hidden.
        shown = "-".join([*map(str, callspec.indices.values()), redact(shown)])
    function = item.nodeid.removesuffix(f"[{callspec.id}]")
    return f"{function}[{shown}]"


def public_values(values: Mapping[str, object], test: str, depth: int = 0) -> dict[str, object]:
    """Return the values that may be stored, with each of the others replaced by its type.

    Numbers may be stored, and so may text that the public ID `test` shows anyway.
    """
    shown = f"-{test.partition('[')[2].removesuffix(']')}-"

    def public(name: str, value: object) -> object:
        if not SECRET_NAME.search(name):
            if value is None or _is_number(value):
                return value
            if isinstance(value, str) and f"-{_as_id(value)}-" in shown:
                return value
            if isinstance(value, Mapping) and depth < _MAX_DEPTH:
                return public_values(value, test, depth + 1)
            if isinstance(value, list | tuple) and all(map(_is_number, value)):
                return list(value)
        return f"<{type(value).__name__} withheld>"

    return {redact(str(name)): public(str(name), value) for name, value in values.items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _is_secret(name: str, text: str) -> bool:
    if SECRET_NAME.search(name) or redact(text) != text:
        return True
    return any(map(_looks_random, _RANDOM_TEXT.findall(text)))


def _looks_random(text: str) -> bool:
    has_many_capitals = sum(map(str.isupper, text)) > _MOST_CAPITALS_IN_A_NAME
    return has_many_capitals and any(map(str.islower, text)) and any(map(str.isdigit, text))


def _as_id(value: object) -> str:
    """Return text or bytes as pytest writes them in an ID, and "" for any other value."""
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return text.encode("unicode_escape").decode() if isinstance(text, str) else ""
