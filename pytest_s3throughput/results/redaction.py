"""Keeps credentials out of what is printed and stored."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from .labels import Label

_MASK = "REDACTED"
_HIDDEN = "hidden"
_concealed: dict[str, str] = {}
"""Secrets from the user's arguments that no pattern would find, each with its replacement."""

_variables: dict[str, str] = {}
"""Each form of each value that a secret-looking environment variable has had, with its name."""

SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd$|token(?!s|iz)|credential|signature|auth(?!or(?!iz))"
    r"|(api|access|account|customer|private|sse|encryption|session|license).?key",
    re.I,
)
_SECRET_VARIABLE = re.compile(
    rf"{SECRET_NAME.pattern}|cookie|webhook|connection_string|(^|_)(key|pass|pat|dsn)$", re.I
)
_NO_SECRET = re.compile(r"(?i).{0,4}|\d{5,7}|false|testing|pytest")
"""Switches, sizes and dummies, as in MAX_TOKEN=16384. Hiding those would only garble a report."""
_LONGEST_WORD = 11
"""A secret up to this length may be part of an ordinary word, so only whole words match it."""
_LONG_WORD = re.compile(r"[A-Za-z0-9+_-]{12,}")
_LOOKS_RANDOM = re.compile(r"[A-Za-z\d]{20}|\d[A-Za-z]|[A-Z][A-Z][a-z]|[a-z][A-Z][A-Z\d]")
_PASSWORD = re.compile(r"://[^:/@]*:(.+)@")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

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
        rf"(?i)({_NAME}=)(?!b?['\"]|(?:\d{{1,7}}|true|false|none)\b(?![/+@]))"
        r"(?!(?<=token=)\w{1,7}\b(?![/+@]))"  # A model's token, such as pad_token=eos.
        r"[^&\s\"',\])]+"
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
    """Return the text as a report may show it, without secrets or control characters.

    Secrets are the values of secret-looking environment variables, what `conceal` was given, and
    what stands in a URL's password or query, or after a name such as `password=`.
    """
    remember_secret_variables()
    for secret in sorted([*_variables, *_concealed], key=len, reverse=True):
        if secret in text:
            text = _without(secret, text)
    if _variables:
        text = _LONG_WORD.sub(_without_fragments, text)
    text = _URL.sub(_public_url, text)
    for pattern in _NAMED_VALUES:
        text = pattern.sub(rf"\1{_MASK}", text)
    text = _KEY_ID.sub(_MASK, text)
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def _without(secret: str, text: str) -> str:
    if secret in _concealed:
        return text.replace(secret, _concealed[secret])
    mask = f"{_MASK}_{_variables[secret]}"  # With the name, so that two texts stay different.
    if len(secret) > _LONGEST_WORD:
        return text.replace(secret, mask)
    return re.sub(rf"(?<![a-z]){re.escape(secret)}(?![a-z])", lambda _: mask, text)


def remember_secret_variables() -> None:
    """Note the secrets now in the environment, which may have changed when a report is written."""
    for name in list(os.environ):
        if _is_secret_variable(name):
            _variables.update(_forms_of(name, os.getenv(name, "").strip()))
        elif name.endswith(("URL", "URI")):
            password = _PASSWORD.search(os.getenv(name, ""))
            if password:
                _variables.update(_forms_of(name, password[1]))


@functools.cache
def _is_secret_variable(name: str) -> bool:
    return name not in ("PWD", "OLDPWD") and bool(_SECRET_VARIABLE.search(name))


@functools.cache
def _forms_of(name: str, value: str) -> dict[str, str]:
    """Return how the value may appear in a message, each form with the variable's name."""
    is_path = os.path.isabs(value) and os.path.exists(value)  # Such as SSH_AUTH_SOCK.
    # Stored results are read by their labels, so those must stay.
    is_label = any(value == label for kind in Label.__subclasses__() for label in kind)
    if is_path or is_label or _NO_SECRET.fullmatch(value):
        return {}
    data = os.fsencode(value)
    escaped = [text[1:-1] for text in (repr(value), ascii(value), json.dumps(value))]
    quoted = [quote(data), quote(data, safe=""), quote_plus(data)]
    return dict.fromkeys([value, repr(data)[2:-1], *escaped, *quoted], name)


def _fragments_in(text: str) -> Iterator[str]:
    for word in _LONG_WORD.findall(text):
        for start in range(len(word) - _LONGEST_WORD):
            yield word[start : start + _LONGEST_WORD + 1]


@functools.cache
def _random_fragments(secret: str) -> frozenset[str]:
    """Return the parts of the secret that no ordinary text has."""
    random_words = filter(_LOOKS_RANDOM.search, _LONG_WORD.findall(secret))
    return frozenset(_fragments_in(" ".join(random_words)))


def _without_fragments(found: re.Match[str]) -> str:
    """Hide a word that holds a part of a secret, as when pytest has shortened one."""
    fragments = set(_fragments_in(found[0]))
    for secret, name in _variables.items():
        if not fragments.isdisjoint(_random_fragments(secret)):
            return f"{_MASK}_{name}"
    return found[0]


def _public_url(match: re.Match[str]) -> str:
    scheme, rest = match.groups()
    rest = rest[len(_user_info(rest)) :]
    if scheme.lower().startswith("http"):
        rest = _BARE_QUERY.sub(rf"\1{_MASK}", rest)
    return scheme + _QUERY_VALUE.sub(rf"\1{_MASK}", rest)


def _user_info(address: str) -> str:
    """Return the user and the password, with their '@', or "" if the address has none.

    A password may hold '/' and '@', so it ends at the last '@'. A key may hold '@' as well.
    """
    authority = address.partition("/")[0]
    if "@" in authority or (":" in authority and not _HOST_AND_PORT.fullmatch(authority)):
        return address[: address.rfind("@") + 1]
    return ""


def conceal(given: str) -> None:
    """Have `redact` hide, from now on, the password of this address and an HTTP one's path.

    Patterns cannot tell where a password with a space ends, or that a path is a token.
    """
    scheme, separator, address = given.strip().partition("://")
    if not separator:
        address = scheme
        scheme = ""
    is_http = scheme.lower().endswith(("http", "https"))
    user = address[: address.rfind("@") + 1] if is_http else _user_info(address)
    if scheme or ":" in user:
        _hide(separator + user, separator)
    host, *tail = re.split(r"(?=[/?#])", address[len(user) :], maxsplit=1)
    if is_http and host and "".join(tail).strip("/"):
        _hide(host + tail[0].rstrip("/"), f"{host}/{_MASK}")
        # A store may echo the path alone. Short parts in lower case are ordinary words.
        for part in re.findall(r"[^/?#&=]{12,}", tail[0]):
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
    """Return a client's options for JSON: numbers, switches, and text known to be harmless."""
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
    url = _ORIGIN.fullmatch(value)
    if url and names & (_ADDRESS_OPTIONS | _PLAIN_OPTIONS):
        return url[1]
    if names & _PLAIN_OPTIONS and "@" not in value:
        return redact(value)
    return value if value.lower() in ("", "true", "false") else _HIDDEN
