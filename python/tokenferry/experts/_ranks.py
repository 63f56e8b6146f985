"""The little that the engine needs of torch.distributed."""

import secrets
from datetime import timedelta

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry._arguments import typed
from tokenferry.errors import InvalidArgument, PeerLost
from tokenferry.experts._links import GlooLink, NcclLink, Parts


class Ranks:
    """A process group, or one rank where there is none. bindings/collective.cpp calls it."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: object
    ) -> None:
        self.rank, self.size = position(group)
        self._group = dist.group.WORLD if group is None and self.size > 1 else group
        self._device = torch.device("cpu")
        self._rows_device = device
        self._transport: str | None = None
        self.link: GlooLink | NcclLink | None = None
        self.ucx: _native.UcxLink | None = None
        """In place of `link`, where the engine has connected the ranks itself."""
        self.has_nccl = False
        """Whether the group has NCCL for this rank's rows."""
        own_timeout = timedelta(minutes=30)
        if isinstance(self._group, dist.ProcessGroup):
            config = dist.get_backend_config(self._group)
            self.has_nccl = device.type == "cuda" and "cuda:nccl" in config
            # NCCL and HCCL carry no host memory. PyTorch has no public getter for these two.
            if self._device not in self._group._device_types:
                carried = self._group._device_types
                own_kind = any(device.type == other.type for other in carried)
                self._device = device if own_kind else carried[0]
            options = getattr(self._group._get_backend(self._device), "options", None)
            own_timeout = getattr(options, "_timeout", own_timeout)
        self.timeout = _seconds(own_timeout if timeout is None else timeout)

    def gather(self, mine: bytes) -> bytes:
        """Every rank's bytes, joined in rank order."""
        if self.size == 1:
            return mine
        sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(self._device)
        parts = [torch.empty_like(sent) for _ in range(self.size)]
        try:
            work = dist.all_gather(parts, sent, group=self._group, async_op=True)
            work.wait(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            raise self._not_joined(error) from error
        return torch.cat(parts).cpu().numpy().tobytes()

    def connect(self) -> int | None:
        """Makes `link`, with all ranks. Returns the index of the GPU whose memory it carries, or
        None for host memory. It is NCCL where the group has that for all ranks' rows, else Gloo."""
        device = self._rows_device
        all_have_nccl = all(self.gather(bytes([self.has_nccl and self._transport is None])))
        _, store = self.own_store()
        try:
            if all_have_nccl:
                index = torch.cuda.current_device() if device.index is None else device.index
                gpu = torch.device("cuda", index)
                self.link = NcclLink(store, self.rank, self.size, self.timeout, gpu)
                return index
            self.link = GlooLink(store, self.rank, self.size, self.timeout)
        except RuntimeError as error:
            raise self._not_joined(error) from error
        return None

    def swap(self, sends: Parts, receives: Parts) -> None:
        """A whole all-to-all on the group's transport, while no call is under way."""
        if self.ucx is not None:
            self.ucx.swap(sends, receives)
            return
        assert self.link is not None
        self.link.start(sends, receives, 0)
        self.link.finish()

    def own_store(self) -> tuple[str, dist.Store]:
        """Collective. A name, and keys under it that nothing else has."""
        group = typed("ExpertGroup", "group", self._group, dist.ProcessGroup)
        name = self.gather(secrets.token_bytes(16))[:16].hex()
        return name, dist.PrefixStore(f"tokenferry/{name}/", group.get_group_store())

    def global_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self._group)

    def carry_rows_apart(self) -> str:
        """Keeps `link` in host memory. Returns the name of the back end that should carry the rows:
        the group's for their device, or else "gloo"."""
        self._transport = "gloo"
        if self.size > 1 and self._rows_device.type != "cpu":
            config = dist.get_backend_config(self._group).lower().split(",")
            name = dict(entry.split(":") for entry in config).get(self._rows_device.type, "gloo")
            # These two cannot be made without a call from ranks outside the group.
            self._transport = "gloo" if name in ("mpi", "ucc") else name
        return self._transport

    @property
    def link_name(self) -> str:
        """As in the tuning file."""
        if self._transport is not None:
            return f"torch/{self._transport}"
        if self.ucx is not None:
            return "ucx"
        return "nccl" if isinstance(self.link, NcclLink) else "gloo"

    def cancel(self) -> None:
        if (link := self.link) is not None:
            link.cancel()

    def disconnect(self) -> None:
        link, self.link = self.link, None
        if link is not None:
            link.close()

    def _not_joined(self, error: RuntimeError) -> PeerLost:
        return PeerLost(
            f"ExpertGroup: not every rank joined within {self.timeout:g} s: {error}",
            [1 - self.rank] if self.size == 2 else [],
        )


def position(group: object) -> tuple[int, int]:
    """This process's rank in `group`, and the group's size."""
    if group is None:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise InvalidArgument("ExpertGroup: this rank must be a member of group")
    checked = typed("ExpertGroup", "group", group, dist.ProcessGroup)
    return checked.rank(), checked.size()


def _seconds(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise InvalidArgument(f"ExpertGroup: timeout must be in seconds, got {timeout!r}")
    return float(timeout)
