"""What the calls of a KVStore return."""

from typing import Self

from tokenferry import _native
from tokenferry._arguments import integer
from tokenferry._torch_kv.crew import Crew


class Hit:
    """A cached prefix, which cannot be evicted until it is released. Also a context manager."""

    def __init__(self, native: _native.Hit) -> None:
        self._native = native

    @property
    def tokens(self) -> int:
        """The length of the prefix, in whole chunks. 0 is a miss."""
        return self._native.tokens()

    def release(self) -> None:
        """Loads that have been started keep their chunks until they end."""
        self._native.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Transfer:
    """A save or load in progress. Dropping it does not stop it.

    After `wait()`, `cancel()` or a true `done()`, the device has left the pages.
    """

    def __init__(self, native: _native.Transfer, crew: Crew | None) -> None:
        self._native, self._crew = native, crew

    def wait_layer(self, layer: int) -> None:
        """The current stream waits for one layer; the host, only until that layer is queued."""
        event = self._native.wait_layer(integer("wait_layer", "layer", layer))
        if self._crew is not None:
            self._crew.link.hold(event)

    def wait(self) -> None:
        """Blocks until the transfer has ended, and raises what went wrong in it.

        Only this raises `IntegrityError`, so call it before using what was computed from a load.
        """
        self._native.wait()

    def done(self) -> bool:
        """Whether `wait()` would return or raise at once."""
        return self._native.done()

    def cancel(self) -> None:
        """Stops early. A save that it stops stores nothing; a load leaves pages partly written."""
        self._native.cancel()
