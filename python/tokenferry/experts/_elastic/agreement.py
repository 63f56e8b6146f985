"""How ranks come to the next view. Any of them may propose it, and the store takes the first."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenferry.errors import PeerLost
from tokenferry.experts._elastic.liveness import CLOSED, Watch, heartbeat_key, polls
from tokenferry.experts._elastic.partition import Probe, connected
from tokenferry.experts._elastic.store import Keys
from tokenferry.experts._elastic.view import Process, View


class Report(NamedTuple):
    """What a survivor brings to a recovery."""

    state: Any
    suspects: list[int]
    """Ranks that its exchange has lost. They may only have left because of the loss."""
    refused: list[int]
    admits: bool
    """Whether ranks may join now."""


@dataclass
class Agreement:
    keys: Keys
    rank: int
    size: int
    own: Process
    patience: float
    """For ranks that start, or wait to join."""
    probe: Probe

    def first_view(self) -> View | None:
        """Waits for all ranks. None, at once, if another process has been this rank."""
        if self.keys.claim(f"0.rank.{self.rank}", self.own.encode()) != self.own.encode():
            return None
        keys = [f"0.rank.{rank}" for rank in range(self.size)]
        watch = Watch(self.keys, self.own, self.patience, self.patience)
        for look in polls():
            late = look and watch.gone({self.rank: self.own})
            if (found := self.keys.get_all(keys)) is not None:
                return self._propose(View(0, list(map(Process.decode, found)), [], {}))
            if late:
                break
        missing = [rank for rank, key in enumerate(keys) if self.keys.get(key) is None]
        raise PeerLost(
            f"ExpertGroup: not every rank joined within {self.patience:g} s: {missing} did not",
            missing,
        )

    def next_view(self, old: View, report: Report) -> View:
        """Waits until each member of `old` has reported or is gone. The view may lack this rank."""
        epoch = old.epoch + 1
        self.keys.set(f"{epoch}.report.{self.rank}", json.dumps(report).encode())
        self.keys.set(f"{epoch}.begun", b"1")
        # A healthy rank may have a whole timeout to wait in a call, before it comes here.
        watch = Watch(self.keys, self.own, self.keys.timeout, 2 * self.keys.timeout)
        reports = {self.rank: report}
        for look in polls():
            missing = {rank: old.processes[rank] for rank in old.members if rank not in reports}
            suspects = {rank for one in reports.values() for rank in one.suspects}
            refused = {rank for one in reports.values() for rank in one.refused}
            gone = refused | (watch.gone(missing, suspects).keys() if look else set())
            for rank in missing:
                if (found := self.keys.get(f"{epoch}.report.{rank}")) is not None:
                    reports[rank] = Report(*json.loads(found))
            if (decided := self.view(epoch)) is not None:
                return decided
            if set(old.members) <= gone | reports.keys():
                break
        return self._propose(self._draft(old, reports))

    def join(self) -> View:
        """Asks to be let in, and waits for the first view that has this process."""
        self.keys.set(f"join.{self.rank}", self.own.encode())
        watch = Watch(self.keys, self.own, self.keys.timeout, self.patience)
        latest: View | None = None
        for look in polls():
            members = {r: latest.processes[r] for r in latest.members} if latest else {}
            members = members or {self.rank: self.own}
            gone = watch.gone(members) if look else {}
            while view := self.view(latest.epoch + 1 if latest else 0):
                if view.has(self.rank, self.own):
                    return view
                latest, gone = view, {}
            if len(gone) == len(members):
                rank, reason = min(gone.items())
                raise PeerLost(
                    f"recover: no rank has let this one join; rank {rank} {reason}", gone
                )
        raise AssertionError

    def joining(self, view: View, ranks: list[int]) -> dict[int, Process]:
        """Those of `ranks` for which a new process waits to join."""
        found = {}
        for rank in ranks:
            request = self.keys.get(f"join.{rank}")
            if request and (process := Process.decode(request)) != view.processes[rank]:
                closed = self.keys.get(heartbeat_key(process)) == CLOSED
                if not closed and process.state(self.own) in ("running", "unknown"):
                    found[rank] = process
        return found

    def view(self, epoch: int) -> View | None:
        found = self.keys.get(f"{epoch}.view")
        return None if found is None else View.decode(found)

    def _draft(self, old: View, reports: dict[int, Report]) -> View:
        refused = {rank for one in reports.values() for rank in one.refused}
        staying = [rank for rank in sorted(reports) if rank not in refused] or [self.rank]
        if staying == old.members and any(one.suspects for one in reports.values()):
            # An exchange has failed, yet all are here. So it may be a link that is lost.
            processes = {rank: old.processes[rank] for rank in staying}
            joined = [rank for rank in staying if reports[rank].state is not None]
            staying = connected(self.keys, old.epoch + 1, processes, joined, self.own, self.probe)
        gone = old.gone + [rank for rank in old.members if rank not in staying]
        admits = all(one.admits for one in reports.values())
        joining = self.joining(old, [rank for rank in gone if admits and rank not in refused])
        return View(
            old.epoch + 1,
            [joining.get(rank, process) for rank, process in enumerate(old.processes)],
            [rank for rank in gone if rank not in joining],
            {rank: reports[rank].state for rank in staying if reports[rank].state is not None},
        )

    def _propose(self, view: View) -> View:
        return View.decode(self.keys.claim(f"{view.epoch}.view", view.encode()))
