"""DeepEP's events, and the stream on which a call runs beside the caller's work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch

from tokenferry._arguments import typed


class EventHandle:
    """The point that the current CUDA stream has reached. On the CPU, work is done on return."""

    def __init__(self) -> None:
        self._event: torch.cuda.Event | None = None
        self._held: list[object] = []
        if torch.cuda.is_initialized():
            self._event = torch.cuda.current_stream().record_event()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of a call. As a context manager it waits on exit, so the block runs beside the call.

    `event` is None if the call was not asynchronous; there is then nothing to wait for.
    """

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: tuple[torch.Tensor, ...] | None = None,
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Streams:
    """One side stream for each GPU."""

    def __init__(self) -> None:
        self._sides: dict[torch.device, torch.cuda.Stream] = {}

    def side(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._sides:
            # Its kernels are short, and other ranks wait for them.
            self._sides[device] = torch.cuda.Stream(device, priority=-1)
        return self._sides[device]

    @contextmanager
    def run(
        self, device: torch.device, after: EventOverlap | None, beside: bool
    ) -> Iterator[tuple[Callable[..., None], EventOverlap]]:
        """Queues the block after `after`, or else after the current stream's work so far. Unless
        `beside`, the current stream then waits for it.

        Yields a function, to be given all that both the block and the caller use, and the event.
        """
        shared: list[object] = []
        done = EventOverlap()
        previous = None
        if after is not None:
            previous = typed("Buffer", "previous_event", after, EventOverlap).event

        def share(*things: object) -> None:
            shared.extend(things)

        if device.type != "cuda" or not (beside or previous):
            with torch.no_grad():
                yield share, done
            done.event = EventHandle() if beside else None
            return

        caller, side = torch.cuda.current_stream(device), self.side(device)
        in_graph = capturing(device)
        if previous is None or previous._event is None or in_graph:
            side.wait_stream(caller)
        else:
            side.wait_event(previous._event)
        try:
            with torch.cuda.stream(side), torch.no_grad():
                yield share, done
                end = EventHandle()
        except BaseException:
            caller.wait_stream(side)  # The caller may free inputs that are still being read.
            raise
        if not beside:
            caller.wait_stream(side)
        done.event = end if beside else None
        if in_graph:
            # `record_stream` would keep every layer's memory until the capture ends. Aliases,
            # since SGLang frees a tensor by giving it another storage.
            end._held = [t.detach() if isinstance(t, torch.Tensor) else t for t in shared]
            return
        for thing in shared:
            if isinstance(thing, torch.Tensor):
                thing.record_stream(caller)
                thing.record_stream(side)
