"""Who is in a job, in one epoch."""

import json
import os
import secrets
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenferry import _native


class Process(NamedTuple):
    """One life of a rank. A rank that joins again is another `Process`."""

    token: str
    host: str
    """Equal where processes can see each other in /proc."""
    pid: int
    started: str

    @classmethod
    def this(cls) -> Self:
        return cls(secrets.token_hex(8), _native.process_space(), os.getpid(), _stat("self")[19])

    def state(self, seen_from: "Process") -> str:
        """One of "running", "stopped" and "exited"; from another host, "unknown"."""
        if self.host != seen_from.host:
            return "unknown"
        try:
            fields = _stat(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return "exited"
        if fields[0] in "ZX" or fields[19] != self.started:
            return "exited"
        return "stopped" if fields[0] in "Tt" else "running"

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*json.loads(data))


@dataclass(frozen=True)
class View:
    epoch: int
    processes: list[Process]
    """Each rank's latest."""
    gone: list[int]
    """In the order of their loss."""
    states: dict[int, Any]
    """What each survivor said of itself. A rank that joins has none."""

    @cached_property
    def members(self) -> list[int]:
        return sorted(set(range(len(self.processes))) - set(self.gone))

    def has(self, rank: int, process: Process) -> bool:
        return rank not in self.gone and self.processes[rank] == process

    def encode(self) -> bytes:
        return json.dumps([self.epoch, self.processes, self.gone, [*self.states.items()]]).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        epoch, processes, gone, states = json.loads(data)
        return cls(epoch, [Process(*one) for one in processes], gone, dict(states))


def _stat(process: int | str) -> list[str]:
    """From the state on."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].decode().split()
