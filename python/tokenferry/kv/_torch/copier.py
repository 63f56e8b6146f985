"""Carries out the orders of one of a store's movers; src/kv/hosted/orders.hpp describes them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tokenferry import _native
from tokenferry._native import Order, OrderKind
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

    def __init__(self, link: Link, orders: _native.Orders) -> None:
        self._link, self._orders = link, orders
        self._copies, self._kernels = link.copy_stream(), link.kernel_stream()
        self._slots: list[_Slot] = []
        self._queued: deque[Event] = deque()

    def run(self) -> None:
        with torch.inference_mode():  # Only so may pages that were made in that mode be written.
            while (order := self._orders.next()) is not None:
                try:
                    self._orders.answer(*self._carry_out(order))
                except Exception as error:
                    cause = " ".join(str(error).split())[:400] or type(error).__name__
                    self._orders.fail(f"{self._link.device}: {cause}")

    def _carry_out(self, order: Order) -> tuple[object, int]:
        match order.kind:
            case OrderKind.load:
                return self._load(order), 0
            case OrderKind.save:
                return self._save(order), 0
            case OrderKind.reach:
                if (copied := self._slots[order.slot].copied) is not None:
                    copied.synchronize()
            case OrderKind.begin:
                self._begin(order)
            case OrderKind.finish:
                self._finish()
            case OrderKind.stage:
                host = self._stage(order.piece()[0])
                return host, host.data_ptr()
            case OrderKind.pin:
                self._link.enter()
                return None, self._link.pin(order.memory()[0])
            case OrderKind.unpin:
                self._link.unpin(order.memory()[0])
        return None, 0

    def _stage(self, size: int) -> torch.Tensor:
        link, count = self._link, self._orders.slots()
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

    def _begin(self, order: Order) -> None:
        ids = torch.from_numpy(np.frombuffer(order.ids(), np.int32).astype(np.int64))
        with self._link.on(self._kernels):
            self._ids = self._link.on_device(len(ids), torch.int64).copy_(ids)
        # Only kernels touch pages, so a load's first copies need not wait.
        self._link.hold(order.ready(), self._kernels)

    def _load(self, order: Order) -> Event:
        link, slot = self._link, self._slots[order.slot]
        size, chunks, chunk_pages, first, parts = order.piece()
        if len(self._queued) == _AHEAD:
            self._queued.popleft().synchronize()
        link.hold(slot.used, self._copies)
        with link.on(self._copies):
            for on_device, on_host in _runs(order, slot, size):
                on_device.copy_(on_host, non_blocking=True)
        slot.copied = link.mark(self._copies)
        link.hold(slot.copied, self._kernels)
        with link.on(self._kernels):
            ids = self._ids[max(first, 0) : first + chunks * chunk_pages]
            for rows, view in _parts(slot, parts, chunks, chunk_pages):
                rows.scatter(view, ids, max(-first, 0), self._spare)
        slot.used = link.mark(self._kernels)
        self._queued.append(slot.used)
        return slot.used

    def _save(self, order: Order) -> Event:
        """The engine has reached the slot's last copy."""
        link, slot = self._link, self._slots[order.slot]
        size, chunks, chunk_pages, first, parts = order.piece()
        with link.on(self._kernels):
            ids = self._ids[first : first + chunks * chunk_pages]
            for rows, view in _parts(slot, parts, chunks, chunk_pages):
                rows.gather(view, ids, self._spare)
        slot.used = link.mark(self._kernels)
        link.hold(slot.used, self._copies)
        with link.on(self._copies):
            for on_device, on_host in _runs(order, slot, size):
                on_host.copy_(on_device, non_blocking=True)
        slot.copied = link.mark(self._copies)
        return slot.used

    def _finish(self) -> None:
        self._queued.clear()
        for stream in (self._copies, self._kernels):
            self._link.mark(stream).synchronize()


def _runs(order: Order, slot: _Slot, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The two ends of each copy: on the device, and on the host."""
    at = 0
    for run in order.memory() or [slot.host[:size]]:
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
