"""Keeps credentials out of what is printed and stored."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

_MASK = "REDACTED"
_HIDDEN = "hidden"
_concealed: dict[str, str] = {}
"""What users gave us that no pattern could pick out of a message, and what to show instead."""

_URL = re.compile(r"(?i)\b([a-z][a-z0-9+]{1,15}://)(\S+)")
_HOST_AND_PORT = re.compile(r"(?:localhost|\[[\da-fA-F:]+\]|[\w-]+(?:\.[\w-]+)+):\d{1,5}")
_QUERY_VALUE = re.compile(r"([?&#](?!versionId=)[\w.%-]+=)[^&\s\"'\])]*[^&\s\"'\]),.:]")
_BARE_QUERY = re.compile(r"(\?)[\w.%+/~-]+(?![\w.%+/~=-])")
_NAME = (
    r"(?:secret|password|passwd|token|signature|credential|AWSAccessKeyId"
    r"|(?:secret|access|customer|api)[_-]?key)"
)
_NAMED_VALUES = (
    re.compile(rf"(?i)({_NAME}(?:['\"]:\s*|=)b?(['\"]))(?:(?!\2).)+"),
    re.compile(
        rf"(?i)({_NAME}=)(?!b?['\"]|(?:\d{{1,3}}|true|false|none)\b(?![/+@]))[^&\s\"',\])]+"
    ),
    re.compile(r"(?i)(\b(?:Bearer |x-amz-security-token: ?|-customer-key: ?))[\w.+/=~-]{8,}"),
)
_KEY_ID = re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b")

_SECRET_OPTION = re.compile(
    r"secret|token|passw|passphrase|credential|key$|key_?id|key_?md5|auth|cookie|headers|proxies",
    re.I,
)
_PLAIN_OPTIONS = frozenset(
    "acl algorithm backend cache calculation checksum class client codec compression encoding "
    "encryption engine filesystem format implementation interval kind level library method mode "
    "payer policy profile protocol reader region retries size strategy style threads timeout "
    "transport ttl type validation variant version "
    "mounted_from profile_name region_name stand_in user_agent user_agent_extra".split()
)
"""The options whose text is recorded, by their whole name or its last word."""
_ADDRESS_OPTIONS = frozenset({"endpoint", "url"})
_ORIGIN = re.compile(r"(?i)(https?://[\w.:\[\]-]+)([/?#][^@]*)?")


def redact(text: str) -> str:
    """Remove what could be a credential: URLs' passwords and queries, keys and tokens."""
    known = dict(_concealed)
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        if len(value := os.environ.get(name, "")) >= 16:  # a dummy may be an ordinary word
            known[value] = _MASK
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, known[secret])
    text = _URL.sub(_public_url, text)
    for pattern in _NAMED_VALUES:
        text = pattern.sub(rf"\1{_MASK}", text)
    return _KEY_ID.sub(_MASK, text)


def _public_url(match: re.Match[str]) -> str:
    scheme, rest = match.groups()
    rest = rest[len(_user_info(rest)) :]
    if scheme.lower().startswith("http"):
        rest = _BARE_QUERY.sub(rf"\1{_MASK}", rest)
    return scheme + _QUERY_VALUE.sub(rf"\1{_MASK}", rest)


def _user_info(address: str) -> str:
    """Up to the last '@', since a password may hold '/' and '@'. A key may hold '@' as well."""
    authority = address.partition("/")[0]
    if "@" in authority or (":" in authority and not _HOST_AND_PORT.fullmatch(authority)):
        return address[: address.rfind("@") + 1]
    return ""


def conceal(given: str) -> None:
    """Have `redact` hide, from now on, the password of this address and an HTTP one's path.

    In a message, nothing shows where a password with a space ends, or that a path is a token.
    """
    scheme, separator, address = given.strip().partition("://")
    if not separator:
        scheme, address = "", scheme
    is_http = scheme.lower().endswith(("http", "https"))
    user = address[: address.rfind("@") + 1] if is_http else _user_info(address)
    if scheme or ":" in user:
        _hide(separator + user, separator)
    host, *tail = re.split(r"(?=[/?#])", address[len(user) :], maxsplit=1)
    if is_http and host and "".join(tail).strip("/"):
        _hide(host + tail[0].rstrip("/"), f"{host}/{_MASK}")
        for part in re.findall(r"[^/?#&=]{12,}", tail[0]):  # a store may echo the path alone
            if not part.islower() or len(part) >= 20:
                _hide(part, _MASK)


def _hide(secret: str, shown: str) -> None:
    if secret != shown:
        _concealed[secret] = _concealed[repr(secret)[1:-1]] = shown


def conceal_options(options: Mapping[str, object], secret: bool = False) -> None:
    """Have `redact` hide the secrets among these options, which a client's errors may echo."""
    for name, value in options.items():
        is_secret = secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            conceal_options(value, is_secret)
        elif isinstance(value, str) and "://" in value:
            conceal(value)
        elif isinstance(value, str) and is_secret and len(value) >= 8:
            _hide(value, _MASK)


def public_options(options: Mapping[str, object]) -> dict[str, object]:
    """A client's options as JSON: numbers, switches, and text that is known to be harmless."""
    return {redact(str(name)): _public_value(str(name), value) for name, value in options.items()}


def _public_value(name: str, value: object) -> object:
    if _SECRET_OPTION.search(name):
        return _HIDDEN
    if isinstance(value, dict):
        return public_options(value)
    if not isinstance(value, str):
        return value if isinstance(value, int | float | None) else type(value).__name__
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    names = {words, words.rpartition("_")[2]}
    if names & (_ADDRESS_OPTIONS | _PLAIN_OPTIONS) and (url := _ORIGIN.fullmatch(value)):
        return url[1]
    if names & _PLAIN_OPTIONS and "@" not in value:
        return redact(value)
    return value if value.lower() in ("", "true", "false") else _HIDDEN
