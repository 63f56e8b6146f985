"""Chooses the side that goes on, where ranks reach the store but not each other."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokenferry.errors import Error
from tokenferry.experts._elastic.liveness import Watch, polls
from tokenferry.experts._elastic.meeting import Meeting, MeetingRanks, eager_gloo
from tokenferry.experts._elastic.store import Keys
from tokenferry.experts._elastic.view import Process
from tokenferry.experts._ranks import Ranks

Probe = Callable[[Ranks], None]
"""Makes a small exchange between two ranks, on the transport that groups use."""


def connected(
    keys: Keys,
    epoch: int,
    processes: dict[int, Process],
    joined: list[int],
    own: Process,
    probe: Probe,
) -> list[int]:
    """Collective. Ranks whose hosts all reach each other, as each host's first rank finds."""
    hosts: dict[str, list[int]] = {}
    for rank in sorted(processes):
        hosts.setdefault(processes[rank].host, []).append(rank)
    if len(hosts) == 1:
        return sorted(processes)
    # Ranks that have yet to join cannot go on by themselves, so they only break ties.
    sizes = {
        ranks[0]: sum(len(processes) if rank in joined else 1 for rank in ranks)
        for ranks in hosts.values()
    }
    decided = f"{epoch}.view"

    def reaches(first: int, other: int) -> bool:
        pair = sorted((first, other))
        name = f"{epoch}.probe.{pair[0]}.{pair[1]}"
        meeting = Meeting(keys, name, decided, [processes[rank] for rank in pair], own)
        try:
            probe(MeetingRanks(meeting, keys.timeout, keys.timeout))
        except Error:
            return False
        return True

    if processes[first := hosts[own.host][0]] == own:
        others = [other for other in sizes if other != first]
        with eager_gloo(), ThreadPoolExecutor(len(others), "tokenferry-probe") as threads:
            results = threads.map(reaches, [first] * len(others), others)
            reached = [other for other, fine in zip(others, results, strict=True) if fine]
        keys.set(f"{epoch}.reaches.{first}", json.dumps(reached).encode())

    watch, waiting = Watch(keys, own, keys.timeout, 4 * keys.timeout), set(sizes)
    links: set[frozenset[int]] = set()
    for look in polls():
        if look:
            waiting -= watch.gone({rank: processes[rank] for rank in waiting}).keys()
        for rank in list(waiting):
            if (found := keys.get(f"{epoch}.reaches.{rank}")) is not None:
                links |= {frozenset((rank, other)) for other in json.loads(found)}
                waiting.remove(rank)
        if not waiting or keys.get(decided) is not None:
            break
    kept = largest_side(sizes, links)
    return sorted(rank for ranks in hosts.values() if ranks[0] in kept for rank in ranks)


def largest_side(sizes: dict[int, int], links: set[frozenset[int]]) -> set[int]:
    """Hosts that all have `links` to each other. Gives up first the host that reaches the fewest
    ranks, its own included, and of equals the last."""
    kept = set(sizes)
    while True:
        reached = {
            host: sum(sizes[other] for other in kept if other == host or {host, other} in links)
            for host in kept
        }
        worst = min(kept, key=lambda host: (reached[host], sizes[host], -host))
        if reached[worst] == sum(sizes[host] for host in kept):
            return kept
        kept.remove(worst)
