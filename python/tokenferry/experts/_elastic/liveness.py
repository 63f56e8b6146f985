"""Heartbeats, and waits for other ranks' keys that end when those ranks are gone."""

import time
from collections.abc import Collection, Iterator

from tokenferry.experts._elastic.store import Keys
from tokenferry.experts._elastic.view import Process

HEARTBEAT_S = 0.1
SUSPECT_SILENCE_S = 0.5
"""After this long without a heartbeat, a rank that an exchange has lost is gone."""
CLOSED = b"closed"
"""The last heartbeat of a rank that has closed its groups."""


def heartbeat_key(process: Process) -> str:
    return f"heartbeat.{process.token}"


def polls() -> Iterator[bool]:
    """Paces a loop that reads keys. True, every 20 ms, where it should also look who is gone."""
    start = looked = time.monotonic()
    yield False
    while True:
        time.sleep(min(0.0002 + (time.monotonic() - start) / 10, 0.02))
        if due := time.monotonic() - looked > 0.02:
            looked = time.monotonic()
        yield due


class Watch:
    """Judges other ranks during one wait. It compares no clocks, and only sees heartbeats change.

    Args:
        silence: Seconds without a heartbeat after which a rank is gone.
        patience: Seconds after which a rank is given up even though its heart beats.
        reopening: Whether a rank that has closed its groups is expected to make another.
    """

    def __init__(
        self, keys: Keys, own: Process, silence: float, patience: float, reopening: bool = False
    ) -> None:
        self._reopening = reopening
        self._keys, self._own, self._silence, self._patience = keys, own, silence, patience
        self._last = time.monotonic()
        self._waited = 0.0
        self._heard: dict[Process, tuple[bytes | None, float]] = {}

    def gone(self, processes: dict[int, Process], suspects: Collection[int] = ()) -> dict[int, str]:
        """Those of `processes` that are not worth waiting for, with the reason."""
        # Time in which this rank did not run says nothing about the others.
        now = time.monotonic()
        self._waited += min(now - self._last, 2 * HEARTBEAT_S)
        self._last = now
        reasons = {rank: self._judge(one, rank in suspects) for rank, one in processes.items()}
        return {rank: reason for rank, reason in reasons.items() if reason}

    def _judge(self, process: Process, suspect: bool) -> str | None:
        if (state := process.state(self._own)) == "exited":
            return "has exited"
        if (beat := self._keys.get(heartbeat_key(process))) == CLOSED and not self._reopening:
            return "left the group"
        if process not in self._heard or self._heard[process][0] != beat:
            self._heard[process] = (beat, self._waited)
        limit = self._silence
        if suspect and state != "running":
            limit = min(limit, SUSPECT_SILENCE_S)
        if self._waited - self._heard[process][1] > limit:
            return f"was silent for {limit:g} s"
        if self._waited > self._patience:
            return f"did not arrive within {self._patience:g} s"
        return None
