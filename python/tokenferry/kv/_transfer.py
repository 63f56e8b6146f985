"""What the calls of a KVStore return."""

import weakref
from typing import Self

from tokenferry import _native
from tokenferry._arguments import integer
from tokenferry.kv._pages import PageBinding
from tokenferry.kv._torch.backend import TorchBackend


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

    def __init__(
        self, native: _native.Transfer, pages: PageBinding, driver: TorchBackend | None
    ) -> None:
        self._native, self._driver = native, driver
        self._pages = weakref.ref(pages)  # A transfer does not keep its store open.

    def wait_layer(self, layer: int) -> None:
        """The current stream waits for one layer; the host, only until that layer is queued."""
        index = integer("wait_layer", "layer", layer)
        if not self._native.done() and index == 0:  # Once is enough, and models have many layers.
            self._stop_if_moved()
        if self._driver is not None:
            self._driver.link.refuse_capture("wait_layer")
        event = self._native.wait_layer(index)
        if self._driver is not None:
            self._driver.link.hold(event)

    def wait(self) -> None:
        """Blocks until the transfer has ended, and raises what went wrong in it.

        Only this raises `IntegrityError`, so call it before using what was computed from a load.
        """
        if not self._native.done():
            self._stop_if_moved()
        self._native.wait()

    def done(self) -> bool:
        """Whether `wait()` would return or raise at once."""
        return self._native.done()

    def cancel(self) -> None:
        """Stops early. A save that it stops stores nothing; a load leaves pages partly written."""
        self._native.cancel()

    def _stop_if_moved(self) -> None:
        if (pages := self._pages()) is not None:
            pages.stop_if_moved()
