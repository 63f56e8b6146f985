"""The way between one device and the host: its streams, events and pinned memory."""

import ctypes
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch

from tokenferry import _ascend
from tokenferry.errors import Error, InvalidArgument

Stream = Any
Event = Any

_CUDA_PORTABLE = 1
_ACL_PINNED = 0x10000000
_CAPTURE_MODE_RELAXED = 2  # In CUDA and in HIP.


class Link:
    """The CPU has streams and events too, which do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool_is_pinned = False
        try:
            self._module: Any = torch.get_device_module(device)
        except RuntimeError:
            self._module = None
        if not all(hasattr(self._module, name) for name in ("Stream", "Event", "stream")):
            raise InvalidArgument(
                f"KVStore: pages must be on a device that has streams in PyTorch, got '{device}'"
            )
        # Copies beside each other gain nothing on a link that other devices use as well.
        shared = device.type == "npu" and not _ascend.has_own_host_link(device)
        self._only_stream = self._stream() if shared else None

    def enter(self) -> None:
        """Makes the device that of this thread, which must be one of the store's own."""
        self._module.set_device(self.device)
        if self.device.type == "cuda":
            _allow_waits_beside_captures()

    def refuse_capture(self, operation: str) -> None:
        """As `refuse_capture` in src/kv/client/job.hpp, for the current stream."""
        if not hasattr(self._module, "is_current_stream_capturing"):
            return
        with self._module.device(self.device):
            if self._module.is_current_stream_capturing():
                raise InvalidArgument(
                    f"{operation}: the stream must not be capturing a graph, since a replay would"
                    " not repeat the transfer; call this before or after the capture"
                )

    def copy_stream(self) -> Stream:
        return self._stream() if self._only_stream is None else self._only_stream

    def kernel_stream(self) -> Stream:
        """Its short kernels go before the model's, or the link would wait for them."""
        return self._stream(priority=-1)

    def on(self, stream: Stream) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._module.stream(stream)
        return context

    def mark(self, stream: Stream = None) -> Event:
        """How far a stream has been filled; by default the current one."""
        event = self._module.Event()
        event.record(self._module.current_stream(self.device) if stream is None else stream)
        return event

    def hold(self, event: Event, stream: Stream = None) -> None:
        """What is queued on the stream from now on runs after `event`, if that is not None."""
        if event is None:
            return
        if stream is not None and stream is self._only_stream:
            event.synchronize()  # The stream's wait would hold up the other transfers too.
        else:
            event.wait(self._module.current_stream(self.device) if stream is None else stream)

    def on_device(self, count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def on_host(self, count: int) -> torch.Tensor:
        pinned = self.device.type != "cpu"
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def pin(self, memory: torch.Tensor) -> bool:
        """Whether the device can now copy to and from `memory` while the host goes on."""
        if self.device.type == "cuda":
            code = self._module.cudart().cudaHostRegister(
                memory.data_ptr(), len(memory), _CUDA_PORTABLE
            )
            if int(code):
                raise Error(f"cannot pin {len(memory)} bytes of the pool: CUDA error {int(code)}")
            self.pool_is_pinned = True
        elif self.device.type == "npu" and hasattr(self._module, "npurt"):
            code = self._module.npurt().npuHostRegister(memory.data_ptr(), len(memory), _ACL_PINNED)
            self.pool_is_pinned = int(code) == 0
        return self.pool_is_pinned or self.device.type == "cpu"

    def unpin(self, memory: torch.Tensor) -> None:
        if self.device.type == "cuda":
            self._module.cudart().cudaHostUnregister(memory.data_ptr())
        elif self.device.type == "npu":
            self._module.npurt().npuHostUnregister(memory.data_ptr())

    def numa_node(self) -> int:
        """The node next to the device. -1 is the caller's, where PyTorch names no PCI address."""
        with suppress(AttributeError, OSError, ValueError):
            at = self._module.get_device_properties(self.device)
            address = f"{at.pci_domain_id:04x}:{at.pci_bus_id:02x}:{at.pci_device_id:02x}.0"
            return int(Path(f"/sys/bus/pci/devices/{address}/numa_node").read_text())
        return -1

    def _stream(self, priority: int = 0) -> Stream:
        if self.device.type == "cpu":
            return self._module.Stream(priority=priority)
        return self._module.Stream(self.device, priority=priority)


def _allow_waits_beside_captures() -> None:
    """By default a graph capture on any thread forbids waits and allocations on all, and one of
    those spoils it. PyTorch has no call that exempts a thread, so this asks the driver."""
    if torch.version.hip:  # PyTorch's module links to the runtime, whose file name varies.
        exchange = ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    else:
        exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    if code := exchange(ctypes.pointer(ctypes.c_int(_CAPTURE_MODE_RELAXED))):
        raise Error(f"cannot set the thread's capture mode: driver error {code}")
