"""DeepEP's events, and the stream on which a call runs beside the caller's work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from tokenferry.errors import InvalidArgument


def _module() -> Any:
    """That of this process's accelerator, such as `torch.cuda`. None if it has none."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    return kind and torch.get_device_module(kind)


def accelerator() -> torch.device:
    """The current one, or else the CPU."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(kind.type, _module().current_device()) if kind else torch.device("cpu")


def lend(tensor: torch.Tensor) -> None:
    """Keeps memory that another stream has allocated until the current one has used it."""
    if tensor.device.type != "cpu":
        tensor.record_stream(torch.get_device_module(tensor.device).current_stream(tensor.device))


class EventHandle:
    """The point that the current stream has reached. On the CPU, work is done on return."""

    def __init__(self) -> None:
        self._event: Any = None
        self._held: list[object] = []
        self._module = _module()
        if self._module and self._module.is_initialized():
            self._event = self._module.current_stream().record_event()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._module.current_stream().wait_event(self._event)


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
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> Self:
        """For `with event(release_handle=True)`."""
        self._releases = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait(self._releases)


def capturing(device: torch.device) -> bool:
    asks = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return asks is not None and bool(asks())


def _handle_of(name: str, event: object) -> EventHandle | None:
    """`Buffer` takes an `EventOverlap`, and `ElasticBuffer` the handle in it."""
    found = event.event if isinstance(event, EventOverlap) else event
    if found is not None and not isinstance(found, EventHandle):
        raise InvalidArgument(f"Buffer: {name} must be an event, got {type(event).__name__}")
    return found


class Streams:
    """One side stream for each device."""

    def __init__(self) -> None:
        self._sides: dict[torch.device, torch.Stream] = {}

    def side(self, device: torch.device) -> torch.Stream:
        if device.type == "cpu":
            return torch.Stream(device)
        if device not in self._sides:
            # Its kernels are short, and other ranks wait for them.
            self._sides[device] = torch.get_device_module(device).Stream(device, priority=-1)
        return self._sides[device]

    @contextmanager
    def run(
        self, device: torch.device, after: object, beside: bool, also_after: object = None
    ) -> Iterator[tuple[Callable[..., None], EventOverlap]]:
        """Queues the block after `after`, or else after the current stream's work so far. Unless
        `beside`, the current stream then waits for it.

        Yields a function, to be given all that both the block and the caller use, and the event.
        """
        shared: list[object] = []
        done = EventOverlap()
        previous = _handle_of("previous_event", after)
        another = _handle_of("previous_event_before_epilogue", also_after)

        def share(*things: object) -> None:
            shared.extend(things)

        if device.type == "cpu" or not (beside or previous or another):
            with torch.no_grad():
                yield share, done
            done.event = EventHandle() if beside else None
            return

        module = torch.get_device_module(device)
        caller, side = module.current_stream(device), self.side(device)
        in_graph = capturing(device)
        if previous is None or previous._event is None or in_graph:
            side.wait_stream(caller)
        else:
            side.wait_event(previous._event)
        try:
            with module.stream(side), torch.no_grad():
                if another is not None:
                    another.current_stream_wait()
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
