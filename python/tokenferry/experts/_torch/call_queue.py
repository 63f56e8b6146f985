"""Runs a group's exchanges with the other ranks on one worker thread, in the order of the calls."""

import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from tokenferry import _native
from tokenferry._workers import Workers
from tokenferry.errors import Error, InvalidArgument, PeerLost

# Ranks mostly close together, and a peer may still need this one's part of an open call.
_GRACE_S = 0.5


class Job:
    """One call's exchange, from its submission to its result."""

    def __init__(self, name: str, work: Callable[[], Any]) -> None:
        self.name = name
        self.work: Callable[[], Any] | None = work
        self.done = threading.Event()
        self.result: Any = None
        self.failure: Exception | None = None


class CallQueue:
    """A job that raises InvalidArgument does so on all ranks. Any other failure ends the group,
    and cuts its connections so that no rank waits for this one."""

    def __init__(
        self,
        rank: int,
        alone: bool,
        cancel: Callable[[], None],
        cut: Callable[[str], None],
        enter: Callable[[], None],
    ) -> None:
        """Any thread may call `cancel`. `cut` runs once, on the worker, with the cause if the
        group broke; `enter` runs there first. A rank that is `alone` needs no worker."""
        self._rank = rank
        self._cancel, self._cut = cancel, cut
        self._ended: tuple[str, list[int]] | None = None
        self._under_way: deque[Job] = deque()
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._worker = None if alone else Workers("tokenferry", lambda: self._serve(enter))
        if self._worker is not None:
            self._worker.start()

    def submit(self, name: str, work: Callable[[], Any]) -> Job:
        job = Job(name, work)
        if self._worker is None:
            job.work, job.result = None, work()
            job.done.set()
            return job
        if len(self._under_way) >= _native.MOST_OPEN:  # Some are jobs that nobody waits for.
            self._await(self._under_way.copy()[0])
        self._under_way.append(job)
        self.check(name)  # If the group ends after this, the worker will find the job.
        self._queue.put(job)
        return job

    def result(self, job: Job) -> Any:
        self._await(job)
        if job.failure is not None:
            raise job.failure
        self.check(job.name)
        return job.result

    def check(self, operation: str) -> None:
        if self._ended is not None:
            cause, ranks = self._ended
            raise PeerLost(f"{operation}: the group has ended: {cause}", ranks)

    def end(self, cause: str) -> None:
        """This rank leaves, without waiting for its worker."""
        if self._worker is None or self._ended is not None:
            return
        self._ended = (cause, [self._rank])
        if self._under_way:
            self._cancel()
        self._queue.put(None)

    def close(self) -> None:
        if self._worker is None:
            self._cut("")
            return
        own = self._worker.is_calling()
        if not own and not all(job.done.wait(_GRACE_S) for job in [*self._under_way][-1:]):
            self.end("close: this rank closed the group in mid-call")
        self._queue.put(None)
        self._worker.join()

    def _await(self, job: Job) -> None:
        try:
            job.done.wait()  # Each step of a job has its deadline.
        except BaseException:
            self.end(f"{job.name}: this rank broke off in mid-call")
            raise

    def _serve(self, enter: Callable[[], None]) -> None:
        enter()
        while self._ended is None and (job := self._queue.get()) is not None:
            self._run(job)
            del job
        try:
            self._cut(self._ended[0] if self._ended else "")
        finally:
            self._ended = self._ended or ("close: this rank closed the group", [self._rank])
            while self._under_way:
                self._under_way.popleft().done.set()

    def _run(self, job: Job) -> None:
        work, job.work = job.work, None
        assert work is not None
        try:
            job.result = work()
        except InvalidArgument as error:
            job.failure = error
        except Exception as error:
            # Its frames hold the back ends, whose connections close with the last reference.
            traceback.clear_frames(error.__traceback__)
            if self._ended is None:
                job.failure = _named(job.name, error)
                lost = error.ranks if isinstance(error, PeerLost) else [self._rank]
                self._ended = (str(job.failure), list(lost))
            return  # It is done once the connections are cut.
        self._under_way.remove(job)
        job.done.set()


def _named(operation: str, error: Exception) -> Exception:
    if isinstance(error, PeerLost):
        cause = str(error).removeprefix(f"{operation}: ")  # Sealed channels name it themselves.
        return PeerLost(f"{operation}: {cause}", error.ranks)
    if isinstance(error, Error):
        return error
    failure = Error(f"{operation}: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
