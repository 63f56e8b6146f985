"""How a rank sends to other hosts, for each number of tokens."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenferry import _native

_PACKED_RATIO = 1.4
_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MOST_TOKENS = 2**31


class Choice(NamedTuple):
    """It holds from `tokens` on, until the next one of its list."""

    tokens: int
    relay: bool
    pack: bool

    @property
    def name(self) -> str:
        return ("relay" if self.relay else "direct") + "_packed" * self.pack


@dataclass(frozen=True)
class Setting:
    """The cluster and the shape that a list of choices is for."""

    hosts: list[int]
    """The number of ranks on each."""
    device: str
    """"cpu", or the device's name."""
    link: str
    sealed: bool
    experts: int
    hidden: int
    top_k: int
    dtype: str
    invariant: bool

    @property
    def can_relay(self) -> bool:
        return len(self.hosts) > 1 and max(self.hosts) > 1

    @property
    def can_pack(self) -> bool:
        has_codec = not self.link.startswith("torch/")
        return has_codec and len(self.hosts) > 1 and self.dtype == "bfloat16"

    def workload(self, tokens: int) -> _native.Workload:
        # A group may have more slots than experts, since ids can repeat.
        routing = _native.Routing(self.experts, min(self.top_k, self.experts))
        size = _ELEMENT_BYTES[self.dtype]
        return _native.Workload(tokens, self.hidden, routing, size, size, False, self.invariant)


def relay_from(topology: _native.Topology, setting: Setting) -> int | None:
    """The fewest tokens for which the model prefers `relay`. Its second hop is a fixed cost, so it
    then wins for any more."""

    def wins(tokens: int) -> bool:
        chosen = _native.choose(topology, setting.hosts, setting.workload(tokens))
        return chosen == _native.Algorithm.relay

    return bisect_left(range(_MOST_TOKENS), True, key=wins) if wins(_MOST_TOKENS) else None


def pack_from(
    topology: _native.Topology, setting: Setting, relay: bool, codec_gb_s: float
) -> int | None:
    """The fewest tokens for which packing saves more than the trade of sizes that it needs."""
    if not setting.can_pack or not _native.packing_pays(topology, setting.hosts, codec_gb_s):
        return None
    network = topology.network
    algorithm = _native.Algorithm.relay if relay else _native.Algorithm.direct
    token = _native.estimate(topology, setting.hosts, setting.workload(1), algorithm)
    sharers = min(network.shared_by or max(setting.hosts), max(setting.hosts))
    link_ns = sharers / (network.gb_s * network.efficiency)
    saved_ns = token.dispatch.network_bytes * (link_ns * (1 - 1 / _PACKED_RATIO) - 2 / codec_gb_s)
    if saved_ns <= 0:
        return None
    round_trip_ns = 2e3 * (network.latency_us + topology.launch_us)
    return min(int(round_trip_ns / saved_ns) + 1, _MOST_TOKENS)


def combined(relay: int | None, pack: Sequence[int | None]) -> list[Choice]:
    """From the tokens at which relaying starts, and those at which `direct` and `relay` pack."""

    def at(tokens: int) -> Choice:
        relays = relay is not None and tokens >= relay
        start = pack[relays]
        return Choice(tokens, relays, start is not None and tokens >= start)

    return without_repeats(map(at, sorted({start or 0 for start in (0, relay, *pack)})))


def without_repeats(choices: Iterable[Choice]) -> list[Choice]:
    kept: list[Choice] = []
    for choice in choices:
        if not kept or choice.name != kept[-1].name:
            kept.append(choice)
    return kept


def choice_for(choices: Sequence[Choice], tokens: int) -> Choice:
    return next(choice for choice in reversed(choices) if choice.tokens <= tokens)
