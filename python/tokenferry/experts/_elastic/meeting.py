"""The collectives with which an epoch's ranks set up engines. No process group takes part, since
one that has lost a rank is of no further use."""

import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tokenferry.errors import PeerLost
from tokenferry.experts._elastic.liveness import Watch, polls
from tokenferry.experts._elastic.store import Keys
from tokenferry.experts._elastic.view import Process
from tokenferry.experts._links import variable
from tokenferry.experts._ranks import Ranks


class Meeting:
    """`processes` are numbered from 0, also in errors. It is over once the key `end` exists."""

    def __init__(
        self, keys: Keys, name: str, end: str, processes: list[Process], own: Process
    ) -> None:
        self.keys, self.name, self._end = keys, name, end
        self._processes, self._own = processes, own
        self.rank, self.size = processes.index(own), len(processes)
        self._round = 0
        self.reopening = False
        """This rank had closed all its groups, so until the next gather others may have too."""

    def gather(self, mine: bytes, patience: float) -> list[bytes]:
        self._round += 1
        keys = [f"{self.name}.{self._round}.{rank}" for rank in range(self.size)]
        self.keys.set(keys[self.rank], mine)
        values = self.wait(keys, patience, by_rank=True)
        self.reopening = False
        self.keys.delete(f"{self.name}.{self._round - 1}.{self.rank}")  # All have read it.
        return values

    def wait(self, keys: Sequence[str], patience: float, by_rank: bool = False) -> list[bytes]:
        watch = Watch(self.keys, self._own, self.keys.timeout, patience, self.reopening)
        for look in polls():
            gone, over = {}, False
            if look:  # First: a rank may write its key and go at once, which is no loss.
                others = {r: p for r, p in enumerate(self._processes) if r != self.rank}
                gone, over = watch.gone(others), self.keys.get(self._end) is not None
            if (values := self.keys.get_all(keys)) is not None:
                return values
            if by_rank:
                gone = {r: why for r, why in gone.items() if self.keys.get(keys[r]) is None}
            if gone:
                reasons = "; ".join(f"rank {rank} {why}" for rank, why in gone.items())
                raise PeerLost(f"ExpertGroup: {reasons}", gone)
            if over:
                raise PeerLost("ExpertGroup: another rank has begun to recover")
        raise AssertionError


class MeetingRanks(Ranks):
    """Rows between hosts take UCX or Gloo, since NCCL and HCCL set up without a deadline.

    `patience` is how long a gather waits for a rank that is alive.
    """

    def __init__(self, meeting: Meeting, timeout: float, patience: float) -> None:
        super().__init__(None, torch.device("cpu"), timeout)
        self.rank, self.size, self._group = meeting.rank, meeting.size, None
        self._meeting, self._patience = meeting, patience
        self._stores: list[dist.Store] = []  # PyTorch keeps only their C++ part alive.

    def gather(self, mine: bytes) -> bytes:
        return b"".join(self._meeting.gather(mine, self._patience)) if self.size > 1 else mine

    def own_store(self) -> tuple[str, dist.Store]:
        name = self.gather(secrets.token_bytes(16))[:16].hex()
        self._stores.append(_GlooStore(self._meeting, name, self._patience))
        return name, self._stores[-1]


def eager_gloo() -> AbstractContextManager[None]:
    """A restarted rank needs a lazy process group, but a lazy link would connect in mid-call."""
    return variable("TORCH_GLOO_LAZY_INIT", "0")


class _GlooStore(dist.Store):
    """What Gloo needs to connect, with waits that end when a rank is gone."""

    def __init__(self, meeting: Meeting, name: str, patience: float) -> None:
        super().__init__()
        self._meeting, self._name, self._patience = meeting, name, patience

    def set(self, key: str, value: Any) -> None:
        self._meeting.keys.set(self._key(key), bytes(value))

    def get(self, key: str) -> bytes:
        return self._meeting.wait([self._key(key)], self._patience)[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._meeting.wait([self._key(key) for key in keys], self._patience)

    def _key(self, key: str) -> str:
        return f"{self._name}.{key.replace('/', '.')}"
