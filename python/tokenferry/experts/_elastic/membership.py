"""This process's place among the ranks of a process group. Its elastic groups share one, since
ranks that are a call apart may meet a loss in different groups."""

import atexit
import os
import re
import threading
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from typing import Any, Protocol

import torch
import torch.distributed as dist

from tokenferry._workers import Workers
from tokenferry.errors import Error, InvalidArgument, PeerLost
from tokenferry.experts._elastic import liveness
from tokenferry.experts._elastic.agreement import Agreement, Report
from tokenferry.experts._elastic.meeting import Meeting, MeetingRanks
from tokenferry.experts._elastic.partition import Probe
from tokenferry.experts._elastic.store import open_keys
from tokenferry.experts._elastic.view import Process, View
from tokenferry.experts._ranks import Ranks

_MOST_FRUITLESS_EPOCHS = 4
_JOIN_RETRY_S = 5.0
"""Between recoveries for a rank that was not let in, so that calls get through meanwhile."""
_RANKS_IN_TEXT = re.compile(r"(?<=\brank )\d+|(?<=\branks )\d+(, \d+)*")

_memberships: "weakref.WeakKeyDictionary[dist.ProcessGroup, Membership]" = (
    weakref.WeakKeyDictionary()
)
_beating: "weakref.WeakSet[Membership]" = weakref.WeakSet()


class Connected(Protocol):
    """Has an engine in an epoch."""

    def connect(self) -> None: ...
    def disconnect(self) -> None: ...


class Membership:
    def __init__(self, store: dist.Store, ranks: Ranks, patience: float, probe: Probe) -> None:
        self.rank, self.size = ranks.rank, ranks.size
        self.keys = open_keys(store, ranks.timeout)
        self.view: View | None = None
        """None until a restarted rank has been let in."""
        self.usable: View | None = None
        """`view`, or None while a recovery is due."""
        self.admits = True
        self.dropped = False
        self._own = Process.this()
        self._agreement = Agreement(self.keys, self.rank, self.size, self._own, patience, probe)
        self._meeting: Meeting | None = None
        self._trouble = PeerLost("this rank has been restarted, and must join the others")
        self._suspects: set[int] = set()
        self._has_state = False
        self._admits_from = 0.0
        self._users: list[object] = []
        self._owner: object = None
        self._groups: list[weakref.ref[Connected]] = []
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._heart = Workers("")

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, timeout: object, probe: Probe) -> "Membership":
        """The caller must `enter` it. A rank that was dropped gets a new one."""
        ranks, own = (Ranks(group, torch.device("cpu"), t) for t in (timeout, None))
        if not 0 < ranks.timeout <= 1e9:
            raise InvalidArgument(f"ExpertGroup: timeout must be positive, got {timeout}")
        if (group := group or dist.group.WORLD) is None:
            return cls(dist.HashStore(), ranks, own.timeout, probe)
        found = _memberships.get(group)
        if found is None or found.dropped or found._own.pid != os.getpid():
            found = _memberships[group] = cls(group.get_group_store(), ranks, own.timeout, probe)
        if not found._users:
            found.keys.timeout, found._agreement.probe = ranks.timeout, probe
        return found

    def enter(self, user: object, owner: object) -> None:
        """The first call waits for all ranks, unless this one has been restarted. All users have
        one `owner`, since a recovery carries one kind of state, and mends one model."""
        if self._users and owner is not self._owner:
            raise InvalidArgument(
                "elastic=True: each model of load_spread, and DeepEP's enable_shrink, needs a"
                " process group of its own, but this one has other elastic groups. Close those, or"
                " pass dist.new_group()"
            )
        self._owner = owner
        self._users.append(user)
        if len(self._users) > 1:
            return
        if self._meeting is not None:
            self._meeting.reopening = True
        try:
            self.keys.set(liveness.heartbeat_key(self._own), b"0")
            self._stopped = stopped = threading.Event()
            self._heart = Workers("tokenferry-heartbeat", lambda: self._beat(stopped))
            self._heart.start()
            _beating.add(self)
            if self.view is None and (view := self._agreement.first_view()) is not None:
                self._adopt(view)
                self._has_state = True
        except BaseException:
            self.leave(user)
            raise

    def add(self, group: Connected) -> None:
        self._groups.append(weakref.ref(group))

    def remove(self, group: Connected) -> None:
        self._groups = [other for other in self._groups if other() not in (group, None)]

    def leave(self, user: object) -> None:
        """After the last user has left, a recovery does not wait for this rank."""
        if user in self._users and self._own.pid == os.getpid():
            self._users.remove(user)
            if not self._users:
                self._stop()

    def ranks(self, timeout: float) -> Ranks:
        """The members, numbered from 0. Pass what they raise through `noted`."""
        assert self._meeting is not None
        return MeetingRanks(self._meeting, timeout, 2 * timeout)

    def patient_ranks(self) -> Ranks:
        """The same, for gathers behind slow work, such as reading a model."""
        assert self._meeting is not None
        return MeetingRanks(self._meeting, self.keys.timeout, self._agreement.patience)

    def require(self, operation: str) -> View:
        if (view := self.usable) is None:
            advice = "" if self.dropped else "; call recover() to go on"
            raise _noted(f"{operation}: {self._trouble}{advice}", self._trouble.ranks)
        return view

    def noted(self, error: PeerLost, view: View) -> PeerLost:
        """Makes a recovery due, and returns an engine's error with the job's rank numbers."""
        if hasattr(error, "_noted"):
            return error
        lost = _noted(_renumbered(str(error), view), [view.members[r] for r in error.ranks])
        with self._lock:
            if view is self.view and not self.dropped:
                self._suspects.update(lost.ranks or view.members)
                self.usable, self._trouble = None, lost
        return lost

    def interrupt(self, why: str, view: View | None, ranks: Collection[int] = ()) -> None:
        """Makes a recovery due, if `view` is still in use."""
        with self._lock:
            if self.usable is view is not None:
                self.usable, self._trouble = None, PeerLost(why, ranks)

    def recover(self, state: Any, refused: Collection[int] = ()) -> View:
        """Agrees on the next view, and connects the oldest group in it, which proves the ranks'
        links and credentials. `state` is for the view, and JSON must be able to hold it."""
        fruitless = 0
        try:
            while True:
                old = self.view
                view = self._next_view(state if self._has_state else None, refused)
                try:
                    self._open_groups()[0].connect()
                except PeerLost as lost:
                    fruitless = fruitless + 1 if old and view.members == old.members else 0
                    if fruitless == _MOST_FRUITLESS_EPOCHS:
                        raise self.noted(lost, view) from None
                    self.noted(lost, view)
                    continue
                except Error as error:
                    error.args = (_renumbered(str(error), view),)
                    refused = [rank for rank in view.members if rank not in view.states]
                    if not self._has_state:
                        self.give_up(f"this rank could not join: {error}")
                    if not self._has_state or not refused:
                        raise
                    continue  # A rank that asks to join must not be able to end the group.
                if not view.states:
                    self.give_up("all ranks were lost before this one had joined")
                    self.require("recover")
                self._has_state = True
                return view
        except BaseException as error:
            self.interrupt(f"a recovery ended in {type(error).__name__}", self.view)
            raise

    def joining(self) -> list[int]:
        """The lost ranks that wait to join again."""
        view = self.view
        return [] if view is None else list(self._agreement.joining(view, view.gone))

    def _next_view(self, state: Any, refused: Collection[int]) -> View:
        if self.dropped:
            self.require("recover")
        self.interrupt("a recovery has begun", self.view)
        for group in self._open_groups():
            group.disconnect()  # Which ends the other ranks' calls.
        if self.view is None:
            view = self._agreement.join()
        else:
            suspects = sorted(self._suspects - {self.rank})
            report = Report(state, suspects, sorted(refused), self.admits)
            view = self._agreement.next_view(self.view, report)
        if not view.has(self.rank, self._own):
            self.give_up(f"this rank was dropped, and ranks {view.members} went on without it")
            self.require("recover")
        waiting = self._agreement.joining(view, view.gone) if self.admits else None
        self._admits_from = time.monotonic() + _JOIN_RETRY_S if waiting else 0.0
        self._adopt(view)
        return view

    def _adopt(self, view: View) -> None:
        processes = [view.processes[rank] for rank in view.members]
        name, end = f"{view.epoch}.gather", f"{view.epoch + 1}.begun"
        with self._lock:
            self._meeting = Meeting(self.keys, name, end, processes, self._own)
            self._suspects.clear()
            self.view = self.usable = view

    def give_up(self, why: str) -> None:
        """Leaves for good."""
        with self._lock:
            self.dropped, self.usable, self._trouble = True, None, PeerLost(why, [self.rank])
        self._stop()
        for group in self._open_groups():
            group.disconnect()

    def _open_groups(self) -> list[Connected]:
        return [group for reference in self._groups if (group := reference()) is not None]

    def _beat(self, stopped: threading.Event) -> None:
        """Also tells a rank that is between calls of a recovery, or of a rank that asks to join."""
        key = liveness.heartbeat_key(self._own)
        for number in count(1):
            if stopped.wait(liveness.HEARTBEAT_S):
                break
            with suppress(PeerLost):  # Only a recovery needs the store.
                self.keys.set(key, b"%d" % number)
                if (view := self.usable) is None:
                    continue
                if self.keys.get(f"{view.epoch + 1}.begun") is not None:
                    self.interrupt("another rank has begun to recover", view)
                admits = self.admits and time.monotonic() >= self._admits_from
                if admits and (joining := self.joining()):
                    self.interrupt(f"rank {joining[0]} asks to join", view)
        with suppress(PeerLost):
            self.keys.set(key, liveness.CLOSED)

    def _stop(self) -> None:
        self._stopped.set()
        self._heart.join(min(self.keys.timeout, 5))


@atexit.register
def _stop_at_exit() -> None:
    """A thread must not be inside PyTorch's store when the interpreter ends."""
    for membership in list(_beating):
        if membership._heart.running():
            membership._stop()


def _noted(message: str, ranks: Collection[int]) -> PeerLost:
    lost = PeerLost(message, ranks)
    vars(lost)["_noted"] = True
    return lost


def _renumbered(message: str, view: View) -> str:
    def in_job(found: re.Match[str]) -> str:
        numbers = map(int, found[0].split(", "))
        return ", ".join(str(view.members[n] if n < len(view.members) else n) for n in numbers)

    return _RANKS_IN_TEXT.sub(in_job, message)
