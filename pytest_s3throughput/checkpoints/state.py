"""What a state holds, as fingerprints by name, so that checking it takes no second copy."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ..hooks.torch_internals import never_free_in_children
from ..results.errors import SettingError
from ..results.units import plural

_FEWEST_TENSORS, _LARGEST_TENSOR = 8, 64 * 10**6
_NAMED = 3


def synthetic(size: int, device: str) -> dict[str, torch.Tensor]:
    """Random, so that it does not compress, and the same on every rank."""
    values, count = size // 4, max(_FEWEST_TENSORS, -(-size // _LARGEST_TENSOR))
    generator = torch.Generator().manual_seed(0)
    lengths = (values // count + (number < values % count) for number in range(count))
    state = {
        f"layers.{number}.weight": torch.rand(length, generator=generator).to(device)
        for number, length in enumerate(lengths)
    }
    never_free_in_children(*state.values())
    return state


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def mapped(state: Any, change: Callable[[Any], object]) -> Any:
    """As plain dicts and lists, with `change` applied to what they hold."""
    state = state.state_dict() if is_stateful(state) else state
    if isinstance(state, Mapping):
        return {key: mapped(value, change) for key, value in state.items()}
    return [mapped(item, change) for item in state] if isinstance(state, list) else change(state)


def leaves(state: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """By dotted name. Of a tensor that is spread over ranks, this rank's part."""
    parts: Any = None
    if id(state) in above:
        return
    if is_stateful(state):
        yield from leaves(state.state_dict(), name, (*above, id(state)))
        return
    if isinstance(state, torch.Tensor):
        if hasattr(state, "local_shards"):
            parts = enumerate(shard.tensor for shard in state.local_shards())
        elif hasattr(state, "to_local"):
            state = state.detach().to_local()  # type: ignore[attr-defined]
    elif isinstance(state, torch.Generator):
        state = state.get_state()
    elif isinstance(state, Mapping):
        parts = state.items()
    elif isinstance(state, list | tuple):
        parts = enumerate(state)
    elif is_record(state):
        parts = vars(state).items()
    if parts is None:
        yield name or "the state", state
    for key, part in parts or ():
        yield from leaves(part, f"{name}.{key}" if name else str(key), (*above, id(state)))


def is_record(value: object) -> bool:
    is_named = isinstance(value, type | types.ModuleType) or hasattr(value, "_name_")  # or an enum
    return bool(getattr(value, "__dict__", None)) and not (is_named or callable(value))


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
        return pickle.dumps(leaf)
    return "NaN" if isinstance(leaf, float | np.floating) and np.isnan(leaf) else copy.copy(leaf)


class Fingerprints:
    def __init__(self, state: object) -> None:
        self._by_name: dict[str, Any] = {}
        places: dict[object, int] = {}
        for name, leaf in leaves(state):
            try:
                found = self._by_name[name] = _fingerprint(leaf)
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                raise SettingError(f"{name!r} in the state cannot be compared: {error}") from None
            if isinstance(found, Array):  # tied weights are one tensor under two names
                is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
                places[(leaf.data_ptr(), found) if is_dense else name] = found.size
        self.size = sum(places.values())
        """The bytes of its tensors."""

    def __len__(self) -> int:
        return len(self._by_name)

    def differences(self, loaded: Fingerprints) -> dict[str, str]:
        """By name. What `loaded` holds besides does no harm."""
        theirs, found = loaded._by_name, {}
        for name, own in self._by_name.items():
            if name not in theirs:
                found[name] = "is missing"
            elif not _are_equal(own, theirs[name]):
                found[name] = _difference(own, theirs[name])
        return found


def _are_equal(own: Any, other: Any) -> bool:
    try:
        return isinstance(own, Array) == isinstance(other, Array) and bool(own == other)
    except (ValueError, RuntimeError):  # it compares item by item
        return pickle.dumps(own) == pickle.dumps(other)


def _difference(own: object, other: object) -> str:
    def shown(one: object) -> str:
        return f"{one.dtype}{list(one.shape)}" if isinstance(one, Array) else repr(one)[:40]

    if shown(own) == shown(other):
        return "has other values"
    return f"was {shown(own)}, and came back as {shown(other)}"


def described(differences: Mapping[str, str]) -> str:
    named = [f"{name!r} {how}" for name, how in list(differences.items())[:_NAMED]]
    more = len(differences) - len(named)
    return "; ".join(named) + f"; and {plural(more, 'other')}" * bool(more)


# Stands in for the step after a save: a few bits of every tensor change, and counters go up.
#
# A save that goes on reading the state after it has returned stores these, and a load that hands
# back what was in memory has them too.

_STRIDE = 1 << 20
"""In bytes, so that every part of an upload has a changed bit."""
_COUNTER = re.compile(r"(?!.*per_)(.*_)?(step|epoch|iter|iteration|step_count|seen|consumed)")
"""Other numbers may be settings, which the load needs."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Change(NamedTuple):
    bits: torch.Tensor
    places: tuple[torch.Tensor, ...]
    before: torch.Tensor
    after: torch.Tensor


def _bits(leaf: Any) -> torch.Tensor | None:
    """The same memory as integers, without a word to autograd."""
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
    """By the names that `leaves` gives."""
    if id(state) in above or isinstance(state, torch.Tensor):
        return
    holder = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    parts = state.state_dict() if is_stateful(state) else vars(state) if is_record(state) else state
    parts = dict(enumerate(parts)) if isinstance(parts, list | tuple) else parts
    for key, part in parts.items() if isinstance(parts, dict) else ():
        own = f"{name}.{key}" if name else str(key)
        if not isinstance(part, int) or isinstance(part, bool):
            yield from _counters(part, own, (*above, id(state)))
        elif _COUNTER.fullmatch(str(key)) and holder.get(key) is part:
            yield own, _Counter(holder, key, holder[key])


class LaterStep:
    def __init__(self, state: object) -> None:
        never_free_in_children(self)
        self._changes: dict[str, _Change] = {}
        self.counters = dict(_counters(state))
        for name, leaf in leaves(state):
            if (bits := _bits(leaf)) is not None:
                flat = [*range(0, bits.numel() - 1, _STRIDE // bits.element_size())]
                indices = np.unravel_index([*flat, bits.numel() - 1], bits.shape)
                places = tuple(torch.tensor(one, device=bits.device) for one in indices)
                self._changes[name] = _Change(bits, places, bits[places], bits[places] ^ 1)

    def take(self) -> None:
        """From the last tensor on, which a writer comes to last."""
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
        """What has its changes, by name, each with whether it is the state's own memory."""
        found = {
            name: theirs.holder is ours.holder
            for name, theirs in _counters(loaded)
            if (ours := self.counters.get(name)) and theirs.before == ours.before + 1
        }
        for name, leaf in leaves(loaded):
            change, bits = self._changes.get(name), _bits(leaf)
            if change and bits is not None and _are_alike(bits, change.bits):
                seen = bits[tuple(one.to(bits.device) for one in change.places)].cpu()
                is_changed = seen == change.after.cpu()
                if is_changed.any() and (is_changed | (seen == change.before.cpu())).all():
                    found[name] = bits.data_ptr() == change.bits.data_ptr()
        return found


def _are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype
