"""The s3fs objects of this process, which keep the endpoints that they were made with."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from typing import Any

from .guard import address_of

# Global, as the patch is.
_alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_survivors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Those that have outlived a collection."""


def addresses_other_than(own: str) -> frozenset[str]:
    """With torch loaded, a search of the heap takes 0.1 s and a collection 0.5 s. Both are rare."""
    if not (s3fs := sys.modules.get("s3fs")):
        return frozenset()
    _follow(s3fs.S3FileSystem)
    if _foreign(own).keys() - _survivors.keys():
        gc.collect()  # an earlier test's may be garbage
        _survivors.update(_alive)
    return frozenset(_foreign(own).values())


def _foreign(own: str) -> dict[int, str]:
    found = {}
    for number, files in list(_alive.items()):
        state = vars(files)
        url = state.get("endpoint_url") or state.get("client_kwargs", {}).get("endpoint_url")
        if url and address_of(url) != own:
            found[number] = address_of(url)
    return found


@functools.cache
def _follow(kind: Any) -> None:
    initialise, kinds = kind.__init__, [kind, *kind.__subclasses__()]

    @functools.wraps(initialise)
    def noted(self: object, *arguments: object, **options: object) -> None:
        _alive[id(self)] = self
        initialise(self, *arguments, **options)

    kind.__init__ = noted
    _alive.update({id(one): one for one in gc.get_referrers(*kinds) if type(one) in kinds})
