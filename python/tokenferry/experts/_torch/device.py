"""Memory, streams and events of any device that PyTorch knows. The CPU needs only the first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from tokenferry import _ascend, _native
from tokenferry.errors import Error, InvalidArgument
from tokenferry.experts._links import poll

Event = Any
"""The device module's, or None on the CPU."""


@cache
def blank(dtype: torch.dtype) -> torch.Tensor:
    """Tells the engine a type, whatever device the real tensor is on."""
    return torch.empty(0, dtype=dtype, device="cpu")


class Device:
    def __init__(self, place: torch.device, timeout: float) -> None:
        self.place = place
        self.queues = place.type != "cpu"
        self._timeout = timeout
        if self.queues:
            self._module: Any = torch.get_device_module(place)
            if not hasattr(self._module, "Stream"):
                raise InvalidArgument(f"ExpertGroup: device must have streams, got '{place}'")
            self._side = self._module.Stream(place)
        # Devices have caching allocators, but on the CPU each large tensor is faulted in afresh.
        self._recyclers = [_native.Recycler(blank(torch.uint8)) for _ in range(2)]

    def enter(self) -> None:
        """Makes the device that of this thread."""
        if self.queues:
            self._module.set_device(self.place)

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._empty(shape, dtype, self._recyclers[0])

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """For use within one call."""
        return self._empty(shape, dtype, self._recyclers[1])

    def on_host(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory that the device can copy to and from while the host goes on."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.queues)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """The result is valid once the current stream has got here."""
        if not self.queues:
            return tensor
        return self.on_host(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.queues:
            return tensor
        return self.buffer(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def mark(self) -> Event:
        """How far the current stream has been filled."""
        return self._module.current_stream(self.place).record_event() if self.queues else None

    def reach(self, event: Event) -> None:
        """Blocks the host."""
        if event is not None and not poll(event.query, self._timeout):
            raise Error(f"{self.place} did not finish its work within {self._timeout:g} s")

    @contextmanager
    def beside(self, event: Event = None) -> Iterator[None]:
        """Queues work on the group's own stream, behind `event`, from any thread."""
        if not self.queues:
            yield
            return
        with self._module.device(self.place), self._module.stream(self._side):
            if event is not None:
                self._side.wait_event(event)
            yield

    def lend(self, *tensors: torch.Tensor) -> None:
        """Keeps the memory of what `beside` made until the current stream has read it."""
        if self.queues:
            stream = self._module.current_stream(self.place)
            for tensor in tensors:
                tensor.record_stream(stream)

    def capturing(self) -> bool:
        asks = getattr(self._module, "is_current_stream_capturing", None) if self.queues else None
        return asks is not None and bool(asks())

    def has_fp8(self) -> bool:
        return self.place.type != "npu" or _ascend.has_fp8(self.place)

    def close(self) -> None:
        self._recyclers = [_native.Recycler(blank(torch.uint8)) for _ in self._recyclers]

    def _empty(
        self, shape: Sequence[int], dtype: torch.dtype, recycler: _native.Recycler
    ) -> torch.Tensor:
        if self.queues:
            return torch.empty(shape, dtype=dtype, device=self.place)
        return recycler.empty((blank(dtype), shape))
