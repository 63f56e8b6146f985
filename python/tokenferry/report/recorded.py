"""Reads the traces of `tokenferry.observe`. docs/reference/formats.md specifies them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import add
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tokenferry.errors import InvalidArgument
from tokenferry.planning.files import shown
from tokenferry.report.model import (
    ALLTOALL,
    MOST_SERIES,
    TRANSFERS,
    Calls,
    Flow,
    Group,
    Process,
    TooVaried,
    count_in,
    quantity,
    text,
    whole,
)
from tokenferry.report.requests import add_load, add_request_event
from tokenferry.report.spans import SpanLog, Spans, union

Event: TypeAlias = dict[str, Any]

_EXPOSED = {
    f"{call} {part}": ALLTOALL for call in ("dispatch", "combine") for part in ("start", "finish")
} | dict.fromkeys(("save wait", "load wait", "lookup"), TRANSFERS)
_MOST_NAMES = 10_000


class _Exchanges:
    """The calls of one group."""

    def __init__(self) -> None:
        self.group = Group()
        self.log = SpanLog()
        self.numbers = array("d")
        self.waits = array("d")
        self.trades = array("d")
        self.lags = array("d")
        self.network_times = array("d")
        self.dispatches = array("b")
        self.received: list[Any] = []
        self.local = Flow()
        self.network = Flow()


class RecordedReader:
    def __init__(self, path: Path, first: Event) -> None:
        """`first` is the event that names the format."""
        about = first.get("args")
        if not isinstance(about, dict) or about.get("version") != 1:
            version = about.get("version") if isinstance(about, dict) else None
            raise InvalidArgument(
                f"report: {text(path)} must be a trace of version 1, got {shown(version)};"
                " a newer tokenferry may read it"
            )
        rank = count_in(about.get("rank"))
        self._process = Process(path, False, rank, host=text(about.get("host", "")))
        self._stopped = False
        self._marks = SpanLog()
        self._groups: defaultdict[str, _Exchanges] = defaultdict(_Exchanges)
        self._exposed = {name: SpanLog() for name in _EXPOSED}
        self._transfers = SpanLog()
        self._incidents: Counter[tuple[str, str]] = Counter()
        self._readers: dict[str, Callable[[Event], None]] = {
            "exposed": self._wait,
            "exchange": self._exchange,
            "transfer": self._transfer,
            "serving": lambda event: add_request_event(self._process.requests, event),
            "group": self._group,
            "observer": self._observer,
            "alert": self._alert,
        }

    def read(self, event: Event) -> None:
        if reader := self._readers.get(event.get("cat", "")):
            reader(event)
        elif event["ph"] != "M":
            raise ValueError("not an event of this version")

    def _calls(self, args: dict[str, Any]) -> _Exchanges:
        calls = self._groups[str(args["group"])[:1000]]
        if len(self._groups) > MOST_SERIES:
            raise TooVaried(f"{MOST_SERIES:,} groups")
        return calls

    def _wait(self, event: Event) -> None:
        name = event["name"]
        self._exposed[name].add(event)
        if name == "lookup":
            asked, found = quantity(event["args"]["tokens"]), quantity(event["args"]["hit_tokens"])
            self._process.cache["lookup_tokens"] += asked
            self._process.cache["hit_tokens"] += found

    def _exchange(self, event: Event) -> None:
        args = event["args"]
        calls = self._calls(args)
        number = quantity(args["call"])
        waited = quantity(args["waited_us"]) if "waited_us" in args else np.nan
        traded = quantity(args["traded_us"]) if "traded_us" in args else waited
        lag, network_us = quantity(args.get("lag_us", 0)), quantity(args.get("network_us", 0))
        dispatch = event["name"] == "dispatch"
        calls.log.add(event)
        calls.numbers.append(number)
        calls.waits.append(waited)
        calls.trades.append(traded)
        calls.lags.append(lag)
        calls.network_times.append(network_us)
        calls.dispatches.append(dispatch)
        if dispatch:
            calls.group.tokens += quantity(args["tokens"])
            calls.group.dispatches += 1
        if received := args.get("received"):
            calls.received = _summed(calls.received, received)
            calls.local.add(0, quantity(args.get("local_us", 0)))
        if args.get("network_bytes"):
            calls.network.add(quantity(args["network_bytes"]), quantity(args["network_us"]))

    def _transfer(self, event: Event) -> None:
        args, process = event["args"], self._process
        name = {"save": "save", "load": "load"}[event["name"]]
        length = self._transfers.add(event)
        process.device = process.device or text(args.get("device", ""))
        if args.get("error"):
            self._incident(f"{name} failed", args["error"])
            return
        raw, stored = quantity(args["bytes"]), quantity(args["stored_bytes"])
        tiers = [tier for tier in ("disk", "remote") if args.get(f"{tier}_bytes")]
        if name == "load":
            add_load(process.loads, args, length)
        if stored:
            # A load that reads a tier goes at the tier's pace, so it says nothing of the link.
            link = tiers[-1] if tiers else "to_device" if name == "load" else "to_host"
            process.flows[link].add(stored, length)
        process.cache[f"{name}s"] += 1
        process.cache["bytes"] += raw
        process.cache["stored_bytes"] += stored
        tenant = str(args.get("tenant", ""))[:1000]
        if tenant in process.tenants or len(process.tenants) < _MOST_NAMES:
            process.tenants[tenant] += stored

    def _group(self, event: Event) -> None:
        self._mark(event)
        args = event["args"]
        group = self._calls(args).group
        if event["name"] == "join":
            hosts = [[whole(rank) for rank in host] for host in args["hosts"]]
            ranks = sorted(rank for host in hosts for rank in host)
            if ranks != list(range(len(ranks))) or args["rank"] not in ranks:
                raise ValueError("not the ranks of a group")
            group.rank, group.hosts = whole(args["rank"]), hosts
            group.through_host = bool(args.get("through_host")) and args["device"] != "cpu"
            self._process.device = text(args["device"])
        elif event["name"] == "experts":
            group.slots = _summed(group.slots, [quantity(count) for count in args["slots"]])
            if "rank_slots" in args:
                by_rank = [quantity(count) for count in args["rank_slots"]]
                group.rank_slots = _summed(group.rank_slots, by_rank)
                group.placed = group.placed or args.get("placed") is True
        elif args.get("cause"):
            self._incident("group broke", args["cause"])

    def _observer(self, event: Event) -> None:
        self._mark(event)
        if event["name"] == "stop":
            self._stopped = True
            if dropped := whole(event.get("args", {}).get("dropped", 0)):
                self._process.notes.append(
                    f"lost {dropped:,} events to a backlog, so its shares are too low"
                )

    def _alert(self, event: Event) -> None:
        self._mark(event)
        self._incident(event["name"], f"{event['args']['subject']}: {event['args']['message']}")

    def _mark(self, event: Event) -> None:
        self._marks.add({"ts": event["ts"], "dur": 0})

    def _incident(self, kind: str, message: str) -> None:
        key = (str(kind)[:1000], str(message)[:1000])
        if key not in self._incidents and len(self._incidents) >= _MOST_NAMES:
            key = ("others", "too many to list")
        self._incidents[key] += 1

    def finish(self) -> list[Process]:
        process = self._process
        exchanges = [calls.log for calls in self._groups.values()]
        logs = (self._marks, self._transfers, *exchanges, *self._exposed.values())
        if not (bounds := [log.bounds() for log in logs if log]):
            return []
        origin = min(start for start, _ in bounds)
        process.length = max(end for _, end in bounds) - origin
        process.complete = self._stopped
        for (kind, message), count in self._incidents.items():
            process.incidents[text(kind), text(message)] += count

        for kind, running in ((ALLTOALL, exchanges), (TRANSFERS, [self._transfers])):
            waits = {
                name: log.spans(origin)
                for name, log in self._exposed.items()
                if log and _EXPOSED[name] == kind
            }
            process.exposed[kind] = union(*waits.values())
            process.busy[kind] = union(process.exposed[kind], *(r.spans(origin) for r in running))
            for name, spans in waits.items():
                process.causes[kind, name] = (len(self._exposed[name]), spans.total())
        finishes = [self._exposed[f"{c} finish"].spans(origin) for c in ("combine", "dispatch")]
        for name, calls in self._groups.items():
            process.groups[name] = calls.group
            if calls.log:
                process.calls[name, ""] = _in_order(calls, origin, finishes)
            self._add_flows(calls)
        return [process]

    def _add_flows(self, calls: _Exchanges) -> None:
        process, group = self._process, calls.group
        if calls.network.count:
            process.flows["network"].add(calls.network.bytes, calls.network.us, calls.network.count)
        if group.rank is None:
            return
        host = next(host for host in group.hosts if group.rank in host)
        process.neighbours = max(process.neighbours or 0, len(host))
        received = calls.received
        if len(received) == sum(map(len, group.hosts)) and all(0 <= n < 1e19 for n in received):
            group.received = [float(size) for size in received]
            if size := sum(group.received[rank] for rank in host if rank != group.rank):
                link = "staged" if group.through_host else "local"
                process.flows[link].add(size, calls.local.us, calls.local.count)


def _in_order(calls: _Exchanges, origin: float, finishes: list[Spans]) -> Calls:
    """`finishes` are those of all combines, and of all dispatches."""
    numbers, order = np.unique(calls.numbers, return_index=True)
    starts = np.asarray(calls.log.starts)[order] - origin
    combines = 1.0 - np.asarray(calls.dispatches)[order]
    if not np.isnan(calls.waits).any():
        fields = (calls.waits, calls.trades, calls.lags, calls.network_times)
        waits, trades, lags, network_times = (np.asarray(field)[order] for field in fields)
        # What a host waits before its device has reached the call costs nothing.
        waits = np.minimum(waits, trades)
        return Calls(numbers, starts + trades - waits, waits, True, lags, network_times, combines)
    # A static call waits for its peers as it finishes, and one of each kind is under way.
    lengths = np.asarray(calls.log.lengths)[order]
    for dispatch, spans in enumerate(finishes):
        nearest = np.searchsorted(spans.starts, starts)
        own = (combines != dispatch) & (nearest < len(spans))
        lengths[own] = spans.ends[nearest[own]] - starts[own]
    return Calls(numbers, starts, lengths, False, combines=combines)


def _summed(total: list[Any], more: list[Any]) -> list[Any]:
    if total and len(total) != len(more):
        raise ValueError("not as long as the others")
    return list(map(add, total or [0] * len(more), more))
