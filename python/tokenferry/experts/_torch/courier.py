"""The thread that takes a group's calls to the other ranks, one after another."""

import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from tokenferry import _native
from tokenferry.errors import Error, InvalidArgument, PeerLost

# Ranks mostly close together, and a peer may still need this one's part of an open call.
_GRACE_S = 0.5


class Trip:
    """One call's time with the courier."""

    def __init__(self, name: str, work: Callable[[], Any]) -> None:
        self.name = name
        self.work: Callable[[], Any] | None = work
        self.done = threading.Event()
        self.result: Any = None
        self.failure: Exception | None = None


class Courier:
    """A trip that raises InvalidArgument does so on all ranks. Any other failure ends the group,
    and cuts its connections so that no rank waits for this one."""

    def __init__(
        self,
        rank: int,
        alone: bool,
        cancel: Callable[[], None],
        cut: Callable[[str], None],
        enter: Callable[[], None],
    ) -> None:
        """Any thread may call `cancel`. `cut` runs once, on the courier's, with the cause if the
        group broke; `enter` runs there first."""
        self._rank = rank
        self._cancel, self._cut = cancel, cut
        self._ended: tuple[str, list[int]] | None = None
        self._under_way: deque[Trip] = deque()
        self._queue: queue.SimpleQueue[Trip | None] = queue.SimpleQueue()
        self._thread = None
        if not alone:
            self._thread = threading.Thread(
                target=self._serve, args=(enter,), name="tokenferry", daemon=True
            )
            self._thread.start()

    def send(self, name: str, work: Callable[[], Any]) -> Trip:
        trip = Trip(name, work)
        if self._thread is None:
            trip.work, trip.result = None, work()
            trip.done.set()
            return trip
        if len(self._under_way) >= _native.MOST_OPEN:  # Some are trips that nobody waits for.
            self._await(self._under_way.copy()[0])
        self._under_way.append(trip)
        self.check(name)  # If the group ends after this, the thread will find the trip.
        self._queue.put(trip)
        return trip

    def receive(self, trip: Trip) -> Any:
        self._await(trip)
        if trip.failure is not None:
            raise trip.failure
        self.check(trip.name)
        return trip.result

    def check(self, operation: str) -> None:
        if self._ended is not None:
            cause, ranks = self._ended
            raise PeerLost(f"{operation}: the group has ended: {cause}", ranks)

    def end(self, cause: str) -> None:
        """This rank leaves, without waiting for its thread."""
        if self._thread is None or self._ended is not None:
            return
        self._ended = (cause, [self._rank])
        if self._under_way:
            self._cancel()
        self._queue.put(None)

    def close(self) -> None:
        if self._thread is None:
            self._cut("")
            return
        own = threading.current_thread() is self._thread  # The collector may run on any.
        if not own and not all(trip.done.wait(_GRACE_S) for trip in [*self._under_way][-1:]):
            self.end("close: this rank closed the group in mid-call")
        self._queue.put(None)
        if not own:
            self._thread.join()

    def _await(self, trip: Trip) -> None:
        try:
            trip.done.wait()  # Each step of a trip has its deadline.
        except BaseException:
            self.end(f"{trip.name}: this rank broke off in mid-call")
            raise

    def _serve(self, enter: Callable[[], None]) -> None:
        enter()
        while self._ended is None and (trip := self._queue.get()) is not None:
            self._make(trip)
            del trip
        try:
            self._cut(self._ended[0] if self._ended else "")
        finally:
            self._ended = self._ended or ("close: this rank closed the group", [self._rank])
            while self._under_way:
                self._under_way.popleft().done.set()

    def _make(self, trip: Trip) -> None:
        work, trip.work = trip.work, None
        assert work is not None
        try:
            trip.result = work()
        except InvalidArgument as error:
            trip.failure = error
        except Exception as error:
            # Its frames hold the back ends, whose connections close with the last reference.
            traceback.clear_frames(error.__traceback__)
            if self._ended is None:
                trip.failure = _named(trip.name, error)
                lost = error.ranks if isinstance(error, PeerLost) else [self._rank]
                self._ended = (str(trip.failure), list(lost))
            return  # It is done once the connections are cut.
        self._under_way.remove(trip)
        trip.done.set()


def _named(operation: str, error: Exception) -> Exception:
    if isinstance(error, PeerLost):
        return PeerLost(f"{operation}: {error}", error.ranks)
    if isinstance(error, Error):
        return error
    failure = Error(f"{operation}: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
