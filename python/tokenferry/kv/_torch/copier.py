"""Serves the requests of one of a store's movers: see src/kv/client/torch/requests.hpp."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tokenferry import _native
from tokenferry._native import DeviceRequest, DeviceRequestKind
from tokenferry.kv._torch.link import Event, Link
from tokenferry.kv._torch.rows import Rows, Spare

# Pieces that may be queued ahead of the device: enough to ride out a wait for the GIL, few enough
# that a cancel takes milliseconds.
_AHEAD = 16


@dataclass
class _Slot:
    device: torch.Tensor
    host: torch.Tensor
    copied: Event = None
    """Behind the last copy between it and the host."""
    used: Event = None
    """Behind the last kernel that read or wrote it."""


class Copier:
    """Copies go on one stream, and the kernels between a slot and the pages on another."""

    def __init__(self, link: Link, queue: _native.DeviceQueue) -> None:
        self._link, self._queue = link, queue
        self._copies, self._kernels = link.copy_stream(), link.kernel_stream()
        self._slots: list[_Slot] = []
        self._queued: deque[Event] = deque()

    def run(self) -> None:
        with torch.inference_mode():  # Only so may pages that were made in that mode be written.
            while (request := self._queue.next()) is not None:
                try:
                    request.answer(*self._carry_out(request))
                except Exception as error:
                    cause = " ".join(str(error).split())[:400] or type(error).__name__
                    request.fail(f"{self._link.device}: {cause}")

    def _carry_out(self, request: DeviceRequest) -> tuple[object, int]:
        match request.kind:
            case DeviceRequestKind.load:
                return self._load(request), 0
            case DeviceRequestKind.save:
                return self._save(request), 0
            case DeviceRequestKind.reach:
                if (copied := self._slots[request.slot].copied) is not None:
                    copied.synchronize()
            case DeviceRequestKind.begin:
                self._begin(request)
            case DeviceRequestKind.finish:
                self._finish()
            case DeviceRequestKind.stage:
                host = self._stage(request.layout()[0])
                return host, host.data_ptr()
            case DeviceRequestKind.pin:
                self._link.enter()
                return None, self._link.pin(request.memory()[0])
            case DeviceRequestKind.unpin:
                self._link.unpin(request.memory()[0])
        return None, 0

    def _stage(self, size: int) -> torch.Tensor:
        link, count = self._link, self._queue.slots()
        link.enter()
        with link.on(self._kernels):
            device, host = link.on_device((count + 2) * size), link.on_host(count * size)
        self._finish()  # The memory's last user may still be at work on that stream.
        self._spare = Spare(device[count * size :])
        self._slots = [
            _Slot(device[at : at + size], host[at : at + size])
            for at in range(0, count * size, size)
        ]
        return host

    def _begin(self, request: DeviceRequest) -> None:
        ids = torch.from_numpy(np.frombuffer(request.ids(), np.int32).astype(np.int64))
        with self._link.on(self._kernels):
            self._ids = self._link.on_device(len(ids), torch.int64).copy_(ids)
        # Only kernels touch pages, so a load's first copies need not wait.
        self._link.hold(request.ready(), self._kernels)

    def _load(self, request: DeviceRequest) -> Event:
        link, slot = self._link, self._slots[request.slot]
        size, chunks, chunk_pages, own, skipped, parts = request.layout()
        if len(self._queued) == _AHEAD:
            self._queued.popleft().synchronize()
        link.hold(slot.used, self._copies)
        with link.on(self._copies):
            for on_device, on_host in _runs(request, slot, size):
                on_device.copy_(on_host, non_blocking=True)
        slot.copied = link.mark(self._copies)
        link.hold(slot.copied, self._kernels)
        with link.on(self._kernels):
            ids = self._ids[own]
            for rows, view in _parts(slot, parts, chunks, chunk_pages):
                rows.scatter(view, ids, skipped, self._spare)
        slot.used = link.mark(self._kernels)
        self._queued.append(slot.used)
        return slot.used

    def _save(self, request: DeviceRequest) -> Event:
        """The engine has reached the slot's last copy."""
        link, slot = self._link, self._slots[request.slot]
        size, chunks, chunk_pages, own, _, parts = request.layout()
        with link.on(self._kernels):
            ids = self._ids[own]
            for rows, view in _parts(slot, parts, chunks, chunk_pages):
                rows.gather(view, ids, self._spare)
        slot.used = link.mark(self._kernels)
        link.hold(slot.used, self._copies)
        with link.on(self._copies):
            for on_device, on_host in _runs(request, slot, size):
                on_host.copy_(on_device, non_blocking=True)
        slot.copied = link.mark(self._copies)
        return slot.used

    def _finish(self) -> None:
        self._queued.clear()
        for stream in (self._copies, self._kernels):
            self._link.mark(stream).synchronize()


def _runs(
    request: DeviceRequest, slot: _Slot, size: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The two ends of each copy: on the device, and on the host."""
    at = 0
    for run in request.memory() or [slot.host[:size]]:
        yield slot.device[at : at + len(run)], run
        at += len(run)


def _parts(
    slot: _Slot, parts: list[tuple[Rows, int, int]], chunks: int, chunk_pages: int
) -> Iterator[tuple[Rows, torch.Tensor]]:
    """Each tensor of the layer, with its bytes in the slot: a row a chunk."""
    start = slot.device.storage_offset()
    for rows, offset, stride in parts:
        shape = (chunks, chunk_pages * rows.page_bytes)
        yield rows, slot.device.as_strided(shape, (stride, 1), start + offset)
