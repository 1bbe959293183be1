"""What a state holds. It is checked by fingerprints, which take no second copy of it."""

from __future__ import annotations

import contextlib
import copy
import io
import math
import pickle
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ..hooks.torch_internals import never_free_in_children
from ..results.errors import SettingError
from ..results.units import plural

_FEWEST_TENSORS = 8
"""A distributed checkpoint shares whole tensors out among the ranks."""
_LARGEST_TENSOR = 64 * 10**6
"""Bytes. This is about one layer of a large model."""
_DIFFERENCES_NAMED = 3
"""More would bury the rest of an error's message."""


def synthetic(size: int, device: str) -> dict[str, torch.Tensor]:
    """Return random tensors, which do not compress. They are the same on every rank."""
    count = max(_FEWEST_TENSORS, math.ceil(size / _LARGEST_TENSOR))
    length, remainder = divmod(size // 4, count)
    generator = torch.Generator().manual_seed(0)
    lengths = [length + 1 if number < remainder else length for number in range(count)]
    state = {
        f"layers.{number}.weight": torch.rand(length, generator=generator).to(device)
        for number, length in enumerate(lengths)
    }
    never_free_in_children(*state.values())
    return state


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def mapped(state: Any, change: Callable[[Any], object]) -> Any:
    """Return the state as plain dicts and lists, with `change` applied to what they hold."""
    state = state.state_dict() if is_stateful(state) else state
    if isinstance(state, Mapping):
        return {key: mapped(value, change) for key, value in state.items()}
    return [mapped(item, change) for item in state] if isinstance(state, list) else change(state)


def leaves(state: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted name. A tensor that ranks share gives this rank's part."""
    if id(state) in above:
        return
    above = (*above, id(state))
    if is_stateful(state):
        yield from leaves(state.state_dict(), name, above)
    elif (parts := _parts(state)) is None:
        yield name or "the state", _plain(state)
    else:
        for key, part in parts:
            yield from leaves(part, _dotted(name, key), above)


def _dotted(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return what a container holds, by key, or None for a leaf."""
    if isinstance(value, torch.Tensor | torch.Generator):
        if hasattr(value, "local_shards"):
            return enumerate(shard.tensor for shard in value.local_shards())
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return vars(value).items() if _is_record(value) else None


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.Generator):
        return leaf.get_state()
    is_spread = isinstance(leaf, torch.Tensor) and hasattr(leaf, "to_local")
    return leaf.detach().to_local() if is_spread else leaf


def _is_record(value: object) -> bool:
    is_enum = hasattr(value, "_name_")
    is_named = is_enum or callable(value) or isinstance(value, types.ModuleType)
    return bool(getattr(value, "__dict__", None)) and not is_named


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int
    digest: int


def _fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
        dense = leaf.int_repr() if leaf.is_quantized else leaf.detach().to_dense()
        flat = dense.cpu().resolve_conj().resolve_neg().contiguous()
        raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        dtype = str(leaf.dtype).removeprefix("torch.")
        return Array(dtype, tuple(leaf.shape), raw.size, xxhash.xxh3_64_intdigest(raw.data))
    if isinstance(leaf, torch.Tensor):
        return Array("meta", tuple(leaf.shape), 0, 0)
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        raw = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
        return Array(leaf.dtype.name, leaf.shape, raw.size, xxhash.xxh3_64_intdigest(raw.data))
    if isinstance(leaf, bytes | bytearray | io.BytesIO):
        data = leaf.getbuffer() if isinstance(leaf, io.BytesIO) else leaf
        return Array("bytes", (len(data),), len(data), xxhash.xxh3_64_intdigest(data))
    if isinstance(leaf, np.ndarray):
        return leaf.tolist()
    compare: object = type(leaf).__eq__
    if compare is object.__eq__ and leaf is not None and not callable(leaf):
        return pickle.dumps(leaf)  # It would only compare by identity.
    if isinstance(leaf, float | np.floating) and np.isnan(leaf):
        return "NaN"  # A NaN differs from itself.
    return copy.copy(leaf)


class Fingerprints:
    def __init__(self, state: object) -> None:
        self._by_name: dict[str, Any] = {}
        places: dict[object, int] = {}
        for name, leaf in leaves(state):
            try:
                found = _fingerprint(leaf)
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                raise SettingError(f"{name!r} in the state cannot be compared: {error}") from None
            self._by_name[name] = found
            if isinstance(found, Array):  # Tied weights are one tensor under two names.
                is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
                places[(leaf.data_ptr(), found) if is_dense else name] = found.size
        self.size = sum(places.values())
        """The bytes of its tensors."""

    def __len__(self) -> int:
        return len(self._by_name)

    def differences(self, loaded: Fingerprints) -> dict[str, str]:
        """Return what is wrong with each value, by name. Further values do no harm."""
        theirs = loaded._by_name
        found = {}
        for name, own in self._by_name.items():
            if name not in theirs:
                found[name] = "is missing"
            elif not _are_equal(own, theirs[name]):
                found[name] = _difference(own, theirs[name])
        return found


def _are_equal(own: Any, other: Any) -> bool:
    try:
        return isinstance(own, Array) == isinstance(other, Array) and bool(own == other)
    except (ValueError, RuntimeError):  # It compares item by item.
        return pickle.dumps(own) == pickle.dumps(other)


def _difference(own: object, other: object) -> str:
    def shown(value: object) -> str:
        return f"{value.dtype}{list(value.shape)}" if isinstance(value, Array) else repr(value)[:40]

    if shown(own) == shown(other):
        return "has other values"
    return f"was {shown(own)}, and came back as {shown(other)}"


def described(differences: Mapping[str, str]) -> str:
    named = [f"{name!r} {how}" for name, how in list(differences.items())[:_DIFFERENCES_NAMED]]
    if more := len(differences) - len(named):
        named.append(f"and {plural(more, 'other')}")
    return "; ".join(named)


# The step after a save.

_STRIDE = 1 << 20
"""The bytes between changed bits. Every part of a multipart upload is larger, and has one."""
_COUNTER = re.compile(r"(?!.*per_)(.*_)?(step|epoch|iter|iteration|step_count|seen|consumed)")
"""Other numbers may be settings, which the load needs."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Change(NamedTuple):
    bits: torch.Tensor
    places: tuple[torch.Tensor, ...]
    before: torch.Tensor
    after: torch.Tensor


def _bits(leaf: Any) -> torch.Tensor | None:
    """Return a view of the same memory as integers, which autograd does not follow."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
            leaf = torch.from_numpy(leaf)
        if isinstance(leaf, torch.Tensor) and leaf.numel() and 0 not in leaf.stride():
            data = torch.view_as_real(leaf.data) if leaf.is_complex() else leaf.data
            is_plain = not (data.is_meta or data.is_quantized) and data.layout is torch.strided
            return data.view(_INTEGERS[data.element_size()]).unsqueeze(0) if is_plain else None
    return None


class _Counter(NamedTuple):
    holder: dict[Any, Any]
    key: str
    before: int


def _counters(
    state: Any, name: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, _Counter]]:
    """Yield the integers that training would raise, by the names that `leaves` gives them."""
    if id(state) in above or isinstance(state, torch.Tensor):
        return
    holder = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    for key, part in _parts(state.state_dict() if is_stateful(state) else state) or ():
        if not isinstance(part, int) or isinstance(part, bool):
            yield from _counters(part, _dotted(name, key), (*above, id(state)))
        elif _COUNTER.fullmatch(str(key)) and holder.get(key) is part:
            yield _dotted(name, key), _Counter(holder, key, holder[key])


class LaterStep:
    """Stands in for the step after a save: a few bits of every tensor change, and counters go up.

    A save that goes on reading the state after it has returned stores these changes. A load that
    hands back what was in memory has them too.
    """

    def __init__(self, state: object) -> None:
        never_free_in_children(self)
        self._changes: dict[str, _Change] = {}
        self.counters = dict(_counters(state))
        for name, leaf in leaves(state):
            if (bits := _bits(leaf)) is not None:
                last = bits.numel() - 1
                flat = [*range(0, last, _STRIDE // bits.element_size()), last]
                indices = np.unravel_index(flat, bits.shape)
                places = tuple(torch.tensor(axis, device=bits.device) for axis in indices)
                self._changes[name] = _Change(bits, places, bits[places], bits[places] ^ 1)

    def take(self) -> None:
        """Make the changes. The last tensor is first, since a writer has yet to come to it."""
        for holder, key, before in self.counters.values():
            holder[key] = before + 1
        with torch.inference_mode():
            for change in reversed(self._changes.values()):
                change.bits[change.places] = change.after

    def undo(self) -> None:
        for holder, key, before in self.counters.values():
            holder[key] = before
        with torch.inference_mode():
            for change in self._changes.values():
                change.bits[change.places] = change.before

    def shows_in(self, loaded: object) -> dict[str, bool]:
        """Return the names that have the changes, and whether each is the state's own memory."""
        found = {}
        for name, theirs in _counters(loaded):
            ours = self.counters.get(name)
            if ours and theirs.before == ours.before + 1:
                found[name] = theirs.holder is ours.holder
        for name, leaf in leaves(loaded):
            change = self._changes.get(name)
            bits = _bits(leaf)
            if change and bits is not None and _are_alike(bits, change.bits):
                seen = bits[tuple(axis.to(bits.device) for axis in change.places)].cpu()
                is_changed = seen == change.after.cpu()
                if is_changed.any() and (is_changed | (seen == change.before.cpu())).all():
                    found[name] = bits.data_ptr() == change.bits.data_ptr()
        return found


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype
