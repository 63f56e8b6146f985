"""Writes traces whose answers are known, and runs `tokenferry report` on them."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from tokenferry import cli

DATE = 1_800_000_000_000_000


def _run(*arguments):
    printed, complaint = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["tokenferry", "report", *map(str, arguments)]),
        redirect_stdout(printed),
        redirect_stderr(complaint),
        pytest.raises(SystemExit) as stop,
    ):
        cli.main()
    return stop.value.code or 0, printed.getvalue(), complaint.getvalue()


def printed(*arguments):
    status, text, complaint = _run(*arguments)
    assert (status, complaint) == (0, "")
    return text


def report(*arguments):
    return json.loads(printed(*arguments, "--json"), parse_constant=pytest.fail)


def refusal(*arguments):
    status, text, complaint = _run(*arguments)
    assert (bool(status), text, complaint.count("\n")) == (True, "", 1)
    return complaint


def advice(figures, topic):
    return " ".join(step["text"] for step in figures["next"] if step["topic"] == topic)


def links(figures):
    return {link["link"]: link for link in figures["links"]}


def span(cat, name, ts, dur, pid=0, tid=0, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "ts": ts,
        "dur": dur,
        "pid": pid,
        "tid": tid,
        "args": args,
    }


def mark(cat, name, ts, **args):
    return {"ph": "i", "cat": cat, "name": name, "ts": ts, "args": args}


def write_recorded(path, events, length, rank=0, clock=DATE, host="elsewhere", dropped=0):
    events = [
        mark("observer", "start", 0),
        *events,
        mark("observer", "stop", length, dropped=dropped),
    ]
    first = {"ph": "M", "name": "tokenferry", "args": {"version": 1, "rank": rank, "host": host}}
    lines = [json.dumps(first), *(json.dumps(e | {"ts": e["ts"] + clock}) for e in events)]
    path.write_text("[" + ",\n".join(lines) + "\n]\n")
    return path


def write_profiled(path, events, rank=0, world=1, device=None):
    header = {"distributedInfo": {"rank": rank, "world_size": world, "pg_count": 1}}
    header["deviceProperties"] = [{"id": 0, "name": device}] if device else []
    path.write_text(json.dumps(header | {"traceEvents": events}))
    return path


def write_ranks(folder, arrival, hosts=((0, 1), (2, 3)), static=False, slots=None, tokens=None):
    """Ten calls, 1,000 µs apart. A rank comes `arrival(call, rank)` µs into its turn, and rows take
    100 µs from the last one on. Rank s sends (s + 1) MB to each. Hosts' clocks are hours apart."""
    ranks = sorted(rank for host in hosts for rank in host)
    for rank in ranks:
        events = [mark("group", "join", 0, group="g", rank=rank, hosts=hosts, device="cuda:0")]
        for call in range(1, 11):
            start = 1000 * (call - 1) + arrival(call, rank)
            waited = max(arrival(call, other) for other in ranks) - arrival(call, rank)
            args = {"group": "g", "call": call, "tokens": tokens[rank] if tokens else 4096}
            if not static:
                args |= {
                    "received": [(sender + 1) * 10**6 for sender in ranks],
                    "waited_us": waited,
                }
                args |= {"network_bytes": 3 * 10**6, "network_us": 75, "local_us": 25}
            name = "dispatch" if call % 2 else "combine"
            events += [
                span("exchange", name, start, 10 if static else waited + 100, **args),
                span("exposed", f"{name} start", start, 10),
                span("exposed", f"{name} finish", start + 10, waited + 90),
            ]
            if slots:
                events.append(mark("group", "experts", start, group="g", slots=slots))
        home = next(index for index, host in enumerate(hosts) if rank in host)
        clock = DATE - home * 7 * 10**9
        write_recorded(folder / f"run.rank{rank}.json", events, 10_000, rank, clock, f"host{home}")
    return folder
