"""Keeps a rank that is idle from timing out the ranks that wait for it in `serve()`."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch.distributed as dist

from tokenferry._workers import Workers


class Announcements(NamedTuple):
    """How a rank tells the others that it serves. Neither function raises."""

    announce: Callable[[str], None]
    announced: Callable[[], str | None]


def through_store(group: dist.ProcessGroup) -> Announcements:
    store = group.get_group_store()
    # The ranks spread their models in the same order.
    key = f"tokenferry/serving/{store.add(f'tokenferry/spreads/{group.rank()}', 1)}"

    def announce(state: str) -> None:
        with suppress(RuntimeError):  # The store's host is gone, which the exchange will report.
            store.set(key, state)

    def announced() -> str | None:
        with suppress(RuntimeError):
            if store.check([key]):
                return store.get(key).decode()
        return None

    return Announcements(announce, announced)


class Keepalive:
    """A thread that takes this rank's part in the exchange while the program does not.

    A serving rank always waits inside an exchange, so it notices a peer that has exited or frozen
    as any other call does. The thread acts only if some rank has announced that it serves: then all
    ranks end with `serve()`, and none counts on the number of exchanges. The announcement goes
    through the process group's store, and a forward pass pays only for a lock.

    Args:
        period: How long the program may stay out of the model before the thread acts.
        state: What a serving rank must have announced for this rank to be able to join it.
        step: Joins one exchange, and returns whether any rank had tokens in it.
    """

    def __init__(
        self,
        announcements: Announcements,
        period: float,
        state: Callable[[], str],
        step: Callable[[], bool],
    ) -> None:
        self._announce, self._announced = announcements
        self._period, self._state, self._step = period, state, step
        self._turn = threading.RLock()
        self._wanted = False
        self._idle_since = time.monotonic()
        self._failure: Exception | None = None
        self._stopped = threading.Event()
        # The thread holds no reference while it sleeps, so a model that is dropped is freed.
        loop = partial(_run, weakref.ref(self), self._stopped, period)
        worker = Workers("tokenferry-keepalive", loop)
        worker.start()
        self.stop = weakref.finalize(self, _stop, worker, self._stopped)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a model gets None: nobody holds its `SpreadExperts`, so nobody serves it."""
        return type(None), ()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around the program's own exchanges. Raises what the thread has met."""
        self._wanted = True
        try:
            with self._turn:
                if self._failure is not None:
                    raise self._failure
                yield
        finally:
            self._idle_since = time.monotonic()
            self._wanted = False

    def announce(self) -> None:
        """Tells the other ranks that this one serves."""
        self._announce(self._state())

    def _act(self) -> float:
        """Returns how long to sleep. Ranks that fell idle together thus wake together."""
        if (left := self._idle_since + self._period - time.monotonic()) > 0:
            return left
        announced = None if self._wanted else self._announced()
        if announced is not None and self._turn.acquire(blocking=False):
            try:
                # A third rank may have requests, which must not wait a period for every layer.
                busy = announced == self._state()
                while busy and not self._wanted and not self._stopped.is_set():
                    busy = self._step()
            except Exception as error:
                self._failure = error
                self._stopped.set()
            finally:
                self._turn.release()
        return self._period


def _run(reference: weakref.ref[Keepalive], stopped: threading.Event, sleep: float) -> None:
    while not stopped.wait(sleep) and (keepalive := reference()) is not None:
        sleep = keepalive._act()
        del keepalive


def _stop(worker: Workers, stopped: threading.Event) -> None:
    if worker.running():
        stopped.set()
        worker.join()
