"""Tells a group when to relay and when to pack between hosts, and whether to ask for the CCU.

Relaying changes the rounding, so it follows only from files and from what the host says of itself.
Packing changes no bit, so it may follow from a measurement.
"""

import os
import statistics
import struct
import time

import torch

from tokenferry import _ascend, _native
from tokenferry.errors import InvalidArgument, PeerLost
from tokenferry.experts._engine import Engine
from tokenferry.experts._links import NcclLink
from tokenferry.experts._ranks import Ranks
from tokenferry.planning import topology as topologies
from tokenferry.planning import tuning
from tokenferry.planning.accelerators import device_name
from tokenferry.planning.choices import Choice, Setting, combined, pack_from, relay_from

ALGORITHMS = ("auto", "direct", "relay")

# GB/s of plain bytes, as the harmonic mean of packing and unpacking. One EPYC core with AVX2 packs
# 1.6 and unpacks 4.5 alone, and about half of that in an exchange on busy cores.
_CPU_CODEC_GB_S = 1.2
# An estimate, since these kernels have not been timed. On an H100, a simpler kernel reached 983
# GB/s with 18,000 warp instructions for 32 KiB. With the cipher, ours take 38,000 to pack that much
# and 24,000 to unpack it.
_GPU_CODEC_GB_S = 570

_PROBE_BYTES = {"cpu": (256 << 10, 1 << 20), "cuda": (1 << 20, 16 << 20)}
_LONG_ENOUGH_S = 0.003
_REPORT = struct.Struct("<?1023s")


def check_algorithm(algorithm: object) -> None:
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise InvalidArgument(
            f"ExpertGroup: algorithm must be 'auto', 'direct' or 'relay', got {algorithm!r}"
        )


def choose(
    native: Engine,
    ranks: Ranks,
    options: _native.ExpertGroupOptions,
    like: torch.Tensor,
    algorithm: str,
) -> None:
    """Collective where the group spans hosts. If it raises, it does on all ranks."""
    hosts = native.hosts()
    if len(hosts) == 1 or options.static_shapes:  # A static group sends directly, and unpacked.
        return
    setting = setting_for(ranks, hosts, options, like)
    try:
        native.choose(decide(ranks, hosts, setting, like.device, algorithm))
    except BaseException:
        native.close()
        raise


def may_offload(device: torch.device) -> bool:
    """A mode that the operator has set for HCCL stands."""
    return _ascend.has_ccu(device) and not os.environ.get("HCCL_OP_EXPANSION_MODE")


def offloads(ranks: Ranks, setting: Setting, device: torch.device) -> bool:
    """Whether to ask HCCL for the CCU. Collective, since ranks must make their group alike."""
    wanted, failure = may_offload(device), ""
    try:
        wanted = wanted and tuning.find_offload(setting) is not False
    except InvalidArgument as error:
        failure = str(error)
    return not _agree(ranks, not wanted, failure)


def setting_for(
    ranks: Ranks, hosts: list[list[int]], options: _native.ExpertGroupOptions, like: torch.Tensor
) -> Setting:
    shape = (options.num_experts, options.hidden, options.top_k)
    sealed = options.credentials is not None
    return setting_of(ranks, hosts, like, shape, sealed=sealed, invariant=options.invariant)


def setting_of(
    ranks: Ranks,
    hosts: list[list[int]],
    like: torch.Tensor,
    shape: tuple[int, int, int],
    *,
    sealed: bool,
    invariant: bool,
) -> Setting:
    """`shape` is the number of experts, the length of a row and top-k."""
    return Setting(
        [len(members) for members in hosts],
        device_name(like.device),
        ranks.link_name,
        sealed,
        *shape,
        str(like.dtype).removeprefix("torch."),
        invariant,
    )


def decide(
    ranks: Ranks,
    hosts: list[list[int]],
    setting: Setting,
    device: torch.device,
    algorithm: str,
    follow_tuning: bool = True,
) -> list[Choice]:
    platform = os.environ.get("TOKENFERRY_PLATFORM") or None
    tuned, failure = None, ""
    try:
        description = topologies.describe(platform, device=device)
    except InvalidArgument as error:
        failure = f"TOKENFERRY_PLATFORM: {error}"
    try:
        tuned = tuning.find(setting) if follow_tuning and algorithm == "auto" else None
    except InvalidArgument as error:
        failure = str(error)
    wants_probe = setting.can_pack and platform is None and tuned is None
    measured = probe(ranks, hosts, device) if _agree(ranks, wants_probe, failure) else None
    if tuned is not None:
        return tuned

    topology = topologies.bind(description)
    if platform is None and device.type == "cpu":
        # A host's ranks meet in every call anyway, and a CPU launches nothing for the second hop.
        topology.launch_us = 0
    relay = relay_from(topology, setting) if algorithm == "auto" else None
    if measured is not None and platform is None:
        topology.network, topology.launch_us = measured, 0
    own_host = next(members for members in hosts if ranks.rank in members)
    on_cpu = _CPU_CODEC_GB_S * _native.threads(len(own_host))
    codec = _GPU_CODEC_GB_S if device.type == "cuda" else on_cpu
    pack = [pack_from(topology, setting, relays, codec) for relays in (False, True)]
    return combined(0 if algorithm == "relay" else relay, pack)


def _agree(ranks: Ranks, vote: bool, failure: str) -> bool:
    """Whether any rank's vote is true. Hosts have files and variables of their own, and one that
    failed alone would leave the others waiting."""
    report = _REPORT.pack(vote, failure.encode(errors="replace"))
    reports = list(_REPORT.iter_unpack(ranks.gather(report)))
    for rank, (_, text) in enumerate(reports):
        if cause := text.rstrip(b"\0").decode(errors="replace"):
            raise InvalidArgument(f"ExpertGroup: on rank {rank}: {cause}")
    return any(cast for cast, _ in reports)


def probe(ranks: Ranks, hosts: list[list[int]], device: torch.device) -> _native.Link:
    """One rank's share of the network, while every rank sends to one of the next host."""
    following = zip(hosts, hosts[1:] + hosts[:1], strict=True)
    targets = {
        rank: there[place % len(there)]
        for here, there in following
        for place, rank in enumerate(here)
    }
    sources = [rank for rank, target in targets.items() if target == ranks.rank]
    place = device if isinstance(ranks.link, NcclLink) else torch.device("cpu")

    def seconds(size: int, rounds: int) -> float:
        out, *landings = torch.zeros(1 + len(sources), size, dtype=torch.uint8, device=place)
        if place.type == "cuda":
            torch.cuda.current_stream(place).synchronize()
        times = []
        for _ in range(1 + rounds):
            start = time.perf_counter()
            ranks.swap([(targets[ranks.rank], out)], list(zip(sources, landings, strict=True)))
            times.append(time.perf_counter() - start)
        # The first round lines the ranks up, opens TCP's window and uses up a shaper's burst.
        mine = struct.pack("<d", statistics.median(times[1:]))
        return float(statistics.median(struct.unpack(f"<{ranks.size}d", ranks.gather(mine))))

    try:
        latency = seconds(64, rounds=7)
        for size in _PROBE_BYTES[place.type]:
            spent = seconds(size, rounds=3) - latency
            if spent > _LONG_ENOUGH_S:
                break
    except PeerLost as lost:
        raise PeerLost(f"ExpertGroup: {lost}", lost.ranks) from None
    found = _native.Link()
    found.gb_s, found.latency_us = size / max(spent, 1e-6) / 1e9, latency * 1e6
    return found
