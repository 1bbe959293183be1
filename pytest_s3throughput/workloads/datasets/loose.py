"""The index of a source that has an object for each sample, and others beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...model.errors import DataError
from ...runtime.threads import parallel_map
from ...storage.backends.stores import Store, Stored
from . import labels, names
from .formats.base import Entry, Part, Traits, check_size
from .grouping import Group
from .index import Index, IndexBuilder
from .selection import Selection


@dataclass(frozen=True)
class LooseFiles:
    found: Selection
    store: Store
    read: Callable[[str], bytes | None]

    def sizes_of_labels(self, objects: list[Stored]) -> list[int]:
        """Of the files that `index` will read."""
        files = filter(None, map(self._label_file, objects))
        return [file.size for file in files if file.size <= labels.MAX_FILE_SIZE]

    def index(self, objects: list[Stored], builder: IndexBuilder) -> Index:
        values = (
            parallel_map(self._read_label, objects, self.store.threads)
            if self.sizes_of_labels(objects)
            else map(self._read_label, objects)
        )
        for item, value in zip(objects, values, strict=True):
            if not item.size:
                raise DataError(f"{self.store.uri}{item.name} is empty")
            check_size(self.store.uri + item.name, item.size)
            builder.add(item.name, item.size, [self._entry(item, value, builder)])
        return builder.finish()

    def _entry(self, item: Stored, value: bytes | None, builder: IndexBuilder) -> Entry:
        alone = Group(names.without_extension(item.name), [item.name])
        group, label_file = self.found.groups.get(item.name, alone), self._label_file(item)
        parts = []
        for other in map(self.found.beside.__getitem__, group.members[1:]):
            number = builder.add_companion(other.name, other.size)
            if other != label_file or not labels.is_plain(value):
                parts.append(Part(group.field(other.name), number, other.size))
            is_image = names.extension(other.name) in names.IMAGE_EXTENSIONS
            builder.remarks.rival("each image", is_image)
        label = labels.label_of(value, builder.remarks, label_file.name if label_file else "")
        extra, traits = sum(part.length for part in parts), Traits(group.field(item.name).lower())
        return Entry(group.key, 0, item.size, label, 0, extra, traits, tuple(parts))

    def _label_file(self, item: Stored) -> Stored | None:
        members = group.members[1:] if (group := self.found.groups.get(item.name)) else ()
        found = (name for name in members if names.extension(name) in names.LABEL_EXTENSIONS)
        return next(map(self.found.beside.get, found), None)

    def _read_label(self, item: Stored) -> bytes | None:
        if not (file := self._label_file(item)):
            return None
        return self.read(file.name) if file.size <= labels.MAX_FILE_SIZE else b""
