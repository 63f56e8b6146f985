"""All-to-alls of rows, on a back end of torch.distributed that nothing else uses."""

from collections.abc import Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry.errors import PeerLost
from tokenferry.experts import _links
from tokenferry.experts._ranks import Ranks
from tokenferry.experts._torch.device import Device

_CCU_SCHEDULED = 6
"""The `hccl_op_expansion_mode` that HCCL calls CCU_SCHED."""


class HostTransport:
    """Sends rows through host memory, on the link that carries the ranks' headers. With credentials
    the router seals both."""

    def __init__(self, router: _native.Router, device: Device) -> None:
        self._router = router
        self._device = device

    def all_to_all(
        self, out: torch.Tensor, sent: Sequence[int], receive: torch.Tensor, received: Sequence[int]
    ) -> None:
        device = self._device
        out = device.download(out)
        arriving = device.on_host(receive.shape, receive.dtype) if device.queues else receive
        device.reach(device.mark())
        self._router.move_rows(_parts(out, sent), _parts(arriving, received))
        if device.queues:
            receive.copy_(arriving, non_blocking=True)

    def cancel(self) -> None:
        """The link is the ranks' own, and ends with them."""

    def close(self) -> None:
        """Likewise."""


class DeviceTransport(_links.DeviceLink):
    """HCCL, NCCL, RCCL, XCCL, or whatever else the caller's group has for the device."""

    def __init__(self, ranks: Ranks, device: Device, name: str, offload: bool) -> None:
        self._name = name
        self._peers = set(range(ranks.size)) - {ranks.rank}
        with device.beside():
            super().__init__(_backend(name, ranks, offload), ranks.timeout)
            # Ranks connect in their first exchange, with no deadline. Now all are here.
            out, receive = device.buffer([2, ranks.size, 1], torch.float32).zero_()
            try:
                self.all_to_all(out, [1] * ranks.size, receive, [1] * ranks.size)
            except PeerLost as lost:
                self.close()
                raise PeerLost(f"ExpertGroup: {lost}", lost.ranks) from None

    def all_to_all(
        self, out: torch.Tensor, sent: Sequence[int], receive: torch.Tensor, received: Sequence[int]
    ) -> None:
        """Behind the current stream. It returns once the rows have arrived."""
        if out.dtype == torch.int16 and self._name != "hccl":  # 8-bit rows. NCCL lacks int16.
            out, receive = out.view(torch.uint8), receive.view(torch.uint8)
        with self._reaching(self._peers):
            work = self._backend.alltoall_base(receive, out, received, sent, dist.AllToAllOptions())
            self._poll(work, self._peers)
            work.wait()

    def _abort(self, backend: Any) -> None:
        """torch_npu does not override `abort`."""
        backend.abort_hccl_comm("tokenferry") if self._name == "hccl" else backend.abort()


class SplitTransport:
    """For credentials: the device's back end carries only the rows that stay on this host."""

    def __init__(
        self, near: DeviceTransport, far: HostTransport, own_host: Sequence[int], device: Device
    ) -> None:
        self._near, self._far = near, far
        self._own_host = set(own_host)
        self._device = device

    def all_to_all(
        self, out: torch.Tensor, sent: Sequence[int], receive: torch.Tensor, received: Sequence[int]
    ) -> None:
        for transport, near in ((self._near, True), (self._far, False)):
            leaving, counts_out, sources = self._share(out, sent, near)
            arriving, counts_in, targets = self._share(receive, received, near)
            for rows, part in sources:
                part.copy_(rows)
            transport.all_to_all(leaving, counts_out, arriving, counts_in)
            for rows, part in targets:
                rows.copy_(part)

    def cancel(self) -> None:
        self._near.cancel()

    def close(self) -> None:
        self._near.close()

    def _share(
        self, rows: torch.Tensor, counts: Sequence[int], near: bool
    ) -> tuple[torch.Tensor, list[int], list[tuple[torch.Tensor, torch.Tensor]]]:
        """A buffer for the rows of the near ranks or of the far ones, and its counts. Each pair is
        a rank's part of `rows` and its part of the buffer."""
        own = [count * ((peer in self._own_host) == near) for peer, count in enumerate(counts)]
        buffer = self._device.buffer([sum(own), rows.shape[1]], rows.dtype)
        whole = rows.split_with_sizes(counts)
        return buffer, own, [(whole[peer], part) for peer, part in _parts(buffer, own)]


def _parts(rows: torch.Tensor, counts: Sequence[int]) -> _links.Parts:
    return [(peer, part) for peer, part in enumerate(rows.split_with_sizes(counts)) if len(part)]


def _backend(name: str, ranks: Ranks, offload: bool) -> Any:
    unique, store = ranks.own_store()
    if name == "nccl":
        return _links.nccl_backend(store, ranks.rank, ranks.size, ranks.timeout)
    # A back end without these takes itself for the default group.
    members = ranks.global_ranks()
    identity = f"tokenferry_{unique}"
    timeout = timedelta(seconds=ranks.timeout)
    if name == "hccl":
        kind = import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL
        options = kind.Options()
        options._timeout, options.global_ranks_in_group = timeout, members
        options.group_id = identity
        if offload:
            options.hccl_config = {"hccl_op_expansion_mode": _CCU_SCHEDULED}
        # Otherwise a watchdog ends the process when HCCL fails. Of the two variables that turn
        # it off, only this one is read anew for each back end.
        with _links.variable("TORCH_HCCL_BLOCKING_WAIT", "1"):
            return kind(store, ranks.rank, ranks.size, options)
    c10d: Any = dist.distributed_c10d
    if name == "xccl":
        options = c10d.ProcessGroupXCCL.Options()
        options._timeout, options.global_ranks_in_group = timeout, members
        options.group_name = identity
        return c10d.ProcessGroupXCCL(store, ranks.rank, ranks.size, options)
    plugin = c10d.Backend._plugins[name.upper()]
    if not plugin.extended_api:
        return plugin.creator_fn(store, ranks.rank, ranks.size, timeout)
    terms = c10d._DistributedBackendOptions()
    terms.store, terms.group_rank, terms.group_size = store, ranks.rank, ranks.size
    terms.timeout, terms.group_id, terms.global_ranks_in_group = timeout, identity, members
    return plugin.creator_fn(terms, None)
