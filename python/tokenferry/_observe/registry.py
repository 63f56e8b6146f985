"""The stores that the observer and the metrics look at."""

from typing import Protocol
from weakref import WeakKeyDictionary

from tokenferry import _native


class _Store(Protocol):
    """What an observer needs of a KVStore. The store imports this module, and not the reverse."""

    _native: "_native.KVStore"

    def flush(self) -> bool: ...
    def stats(self) -> dict[str, int]: ...


stores: WeakKeyDictionary[_Store, int] = WeakKeyDictionary()
"""Each store of the process, with its number in the metrics."""
