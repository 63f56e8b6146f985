"""Streams for the CPU that do nothing until someone waits for them, so that a missing wait shows.

It stands in for `torch.cpu`. Only the default stream works at once.
"""

import threading
from collections import deque
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

eager_copies = False
"""Streams of the usual priority then run as early as their waits allow."""
fault = None
"""Called with the name of each operator that is queued, and may raise."""
_local = threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self._eager = eager_copies and priority == 0
        self._work = deque()
        self._running = threading.Lock()

    def queue(self, work):
        """`work` is a function, or an event to wait for."""
        self._work.append(work)
        while self._eager and self._work and getattr(self._work[0], "passed", True):
            self.step()

    def step(self, until=None):
        if not self._running.acquire(timeout=0.001):
            return
        try:
            if self._work and not (until and until.passed):  # Another thread may have got there.
                work = self._work.popleft()
                with _disable_current_modes(), torch.inference_mode():
                    work.synchronize() if isinstance(work, Event) else work()
        finally:
            self._running.release()


class Event:
    passed = True

    def record(self, stream):
        if stream is not None:
            self.passed, self._stream = False, stream
            stream.queue(partial(setattr, self, "passed", True))

    def wait(self, stream):
        self.synchronize() if stream is None else stream.queue(self)

    def synchronize(self):
        while not self.passed:
            self._stream.step(self)


class _Deferring(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _, arguments=(), named=None):
        run = partial(operator, *arguments, **(named or {}))
        name = operator.overloadpacket.__name__
        if fault is not None:
            fault(name)
        if operator.is_view or name == "empty":
            return run()
        if operator._schema.is_mutable:
            current_stream().queue(run)
            return (named or {}).get("out", arguments[0])
        result = run().fill_(-1)
        current_stream().queue(lambda: result.copy_(run()))
        return result


def current_stream(device=None):
    return getattr(_local, "stream", None)


@contextmanager
def stream(chosen):
    _local.stream = chosen
    try:
        with _Deferring():
            yield
    finally:
        _local.stream = None


def set_device(device):
    assert device.type == "cpu"
