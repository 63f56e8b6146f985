"""What the calls of a KVStore return."""

import weakref
from typing import Self

from tokenferry import _native
from tokenferry._arguments import integer
from tokenferry.errors import Error
from tokenferry.kv._pages import MOVED, PageBinding, Period
from tokenferry.kv._torch.backend import TorchBackend


class Hit:
    """A cached prefix, which cannot be evicted until it is released. Also a context manager."""

    def __init__(self, native: _native.Hit) -> None:
        self._native = native

    @property
    def tokens(self) -> int:
        """The length of the prefix, in whole chunks. 0 is a miss."""
        return self._native.tokens()

    @property
    def stops(self) -> tuple[int, ...]:
        """The lengths at which every layer group can serve a restore, ascending, up to `tokens`."""
        return tuple(self._native.stops())

    @property
    def shared_tokens(self) -> int:
        """How far the groups without a window or state match. Beyond `tokens`, this is a prefix
        that two prompts share, and so a good place to save the other groups."""
        return self._native.shared_tokens()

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
        self, native: _native.Transfer, pages: PageBinding, driver: TorchBackend | None, loads: bool
    ) -> None:
        self._native, self._driver = native, driver
        self._pages = weakref.ref(pages)  # A transfer does not keep its store open.
        # A load may have filled memory that a tensor had left. Once its end has been seen, later
        # moves no longer count.
        self._period = pages.period if loads else Period()
        self._seen_ended = False

    def wait_layer(self, layer: int) -> None:
        """The current stream waits for one layer; the host, only until that layer is queued."""
        index = integer("wait_layer", "layer", layer)
        if index == 0:  # Once is enough, and models have many layers.
            self._stop_if_moved()
        self._raise_if_moved()
        if self._driver is not None:
            self._driver.link.refuse_capture("wait_layer")
        event = self._native.wait_layer(index)
        if self._driver is not None:
            self._driver.link.hold(event)

    def wait(self) -> None:
        """Blocks until the transfer has ended, and raises what went wrong in it.

        Only this raises `IntegrityError`, so call it before using what was computed from a load.
        """
        self._stop_if_moved()
        self._native.wait()
        self._note_end()
        self._raise_if_moved()

    def done(self) -> bool:
        """Whether `wait()` would return or raise at once."""
        if not self._native.done():
            return False
        self._stop_if_moved()
        self._note_end()
        return True

    def cancel(self) -> None:
        """Stops early. A save keeps whole chunks or none; a load leaves pages partly written."""
        self._native.cancel()
        self._note_end()

    def _stop_if_moved(self) -> None:
        if not self._seen_ended and (pages := self._pages()) is not None:
            pages.stop_if_moved()

    def _note_end(self) -> None:
        self._seen_ended, self._period = True, Period(self._period.ended_by_move)

    def _raise_if_moved(self) -> None:
        if self._period.ended_by_move:
            raise Error(f"load: {MOVED}")
