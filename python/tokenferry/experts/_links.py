"""All-to-alls of bytes on a back end of torch.distributed that nothing else uses.

The back ends are made directly. `new_group` needs a call from ranks outside a subgroup, or else
names the group by a count that differs between ranks.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from tokenferry.errors import PeerLost

_SPIN_S = 200e-6  # Spinning keeps the GIL from the caller.

Parts = list[tuple[int, torch.Tensor]]
"""A peer's rank, and bytes for or from it."""


class GlooLink:
    """Host memory. Each part is a send or a receive of its own, so a failure names its rank."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        with _new_threads_wait_their_turn():
            backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        self._backend: Any = backend
        self._peers = [peer for peer in range(size) if peer != rank]
        self._timeout = timeout
        self._started: deque[list[tuple[int, dist.Work]]] = deque()

    def start(self, sends: Parts, receives: Parts, stream: int) -> None:
        self._started.append(works := [])
        # Receives go first, because Gloo sends nothing until it hears of them.
        for post, parts in ((self._backend.recv, receives), (self._backend.send, sends)):
            for peer, tensor in parts:
                try:
                    works.append((peer, post([tensor], peer, 0)))
                except RuntimeError:
                    self._report_closed(peer)

    def finish(self) -> None:
        deadline = time.monotonic() + self._timeout
        silent = set()
        for peer, work in self._started[0]:
            try:  # Gloo rounds down to milliseconds, and takes 0 for the group's timeout.
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
            except RuntimeError:
                if time.monotonic() < deadline:
                    self._report_closed(peer)
                silent.add(peer)  # From now on, what is not complete fails at once.
        if silent:
            raise lost(silent, f"did not answer within {self._timeout:g} s")
        self._started.popleft()

    def cancel(self) -> None:
        """For another thread. When any wait times out, Gloo fails all others."""
        backend = self._backend
        for peer in self._peers if backend is not None else ():
            with suppress(RuntimeError):  # On a tag that nobody sends.
                backend.recv([torch.zeros(1)], peer, 2).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """The sockets close with the last reference to the back end and its work."""
        for works in self._started:
            works.clear()
        self._backend = None

    def _report_closed(self, first: int) -> NoReturn:
        closed = {first}
        for peer in self._peers:
            try:  # On a tag that nobody receives. It fails at once if the connection is closed.
                self._backend.send([torch.zeros(1)], peer, 1)
            except RuntimeError:
                closed.add(peer)
        raise lost(closed, "exited or left the group")


class DeviceLink:
    """Drives NCCL, HCCL or another device's back end, whose own waits have no deadline."""

    def __init__(self, backend: Any, timeout: float) -> None:
        self._backend = backend
        self._timeout = timeout
        self._failed = False

    def cancel(self) -> None:
        """For another thread."""
        self._failed = True

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is None:
            return
        # An orderly end delivers what is still on its way, but would wait for a lost rank.
        if not self._failed:
            backend.shutdown()
            return
        with suppress(RuntimeError):
            self._abort(backend)

    def _abort(self, backend: Any) -> None:
        backend.abort()

    @contextmanager
    def _reaching(self, peers: set[int]) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._report(peers, f"could not be reached: {error}")

    def _poll(self, work: dist.Work, peers: set[int], spin: float = _SPIN_S) -> None:
        """`work.wait` alone does not block the host, and with a timeout it sleeps for milliseconds.
        Call it afterwards all the same: it raises what the back end has found."""
        if not poll(lambda: self._failed or work.is_completed(), self._timeout, spin):
            self._report(peers, f"did not answer within {self._timeout:g} s")
        if self._failed:
            self._report(set(), "closed the group")

    def _report(self, peers: set[int], what: str) -> NoReturn:
        """The back end does not say which rank failed."""
        self._failed = True
        raise lost(peers if len(peers) == 1 else (), what)


class NcclLink(DeviceLink):
    """Device memory. The parts of an all-to-all are one group of sends and receives."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, device: torch.device
    ) -> None:
        super().__init__(nccl_backend(store, rank, size, timeout), timeout)
        self._backend.eager_connect_single_device(device)
        self._device = device
        self._started: deque[tuple[set[int], dist.Work]] = deque()
        # NCCL connects two ranks in their first exchange, with no deadline. Now all are here.
        words = torch.zeros(2, size, 1, dtype=torch.uint8, device=device)
        sends, receives = ([(p, row[p]) for p in range(size) if p != rank] for row in words)
        self.start(sends, receives, torch.cuda.current_stream(device).cuda_stream)
        self.finish()

    def start(self, sends: Parts, receives: Parts, stream: int) -> None:
        peers = {peer for peer, _ in sends + receives}
        queue = (
            torch.cuda.get_stream_from_external(stream, self._device)
            if stream
            else torch.cuda.default_stream(self._device)
        )
        with self._reaching(peers), torch.cuda.device(self._device), torch.cuda.stream(queue):
            self._backend._start_coalescing()
            for post, parts in ((self._backend.recv, receives), (self._backend.send, sends)):
                for peer, tensor in parts:
                    post([tensor], peer, 0)
            self._started.append((peers, self._backend._end_coalescing()))

    def finish(self) -> None:
        peers, work = self._started.popleft()
        with self._reaching(peers):
            self._poll(work, peers, spin=0.005)
            work.wait(timedelta(seconds=self._timeout))

    def close(self) -> None:
        self._failed |= bool(self._started)
        super().close()


def poll(done: Callable[[], bool], timeout: float, spin: float = _SPIN_S) -> bool:
    """Whether `done` came true in time. PyTorch's own waits for a device have no deadline."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        time.sleep(0 if waited < spin else 50e-6)
    return True


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True
    options._timeout = timedelta(seconds=timeout)
    # By default PyTorch's watchdog ends the process when NCCL fails.
    with variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"):
        return dist.ProcessGroupNCCL(store, rank, size, options)


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """For an environment variable that a back end reads as it is made."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Gloo's thread polls for a connection's lock. Where cores are few, it would wake, displace the
    thread that holds the lock, and poll for a whole time slice. Threads inherit this policy."""
    with ExitStack() as stack:
        with suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def lost(ranks: Iterable[int], what: str) -> PeerLost:
    listed = sorted(ranks)
    names = ", ".join(map(str, listed))
    who = "a rank" if not listed else f"rank {names}" if len(listed) == 1 else f"ranks {names}"
    return PeerLost(f"{who} {what}", listed)
