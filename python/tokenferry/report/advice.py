"""What to try next. Each step rests on the report's own figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from tokenferry.report.links import NAMES, Link
from tokenferry.report.model import ALLTOALL, COLLECTIVES, TRANSFERS
from tokenferry.report.summary import Summary
from tokenferry.report.waiting import Lateness

_WORTH_IT = 0.02
_SMALL_BYTES = 256 * 1024
_FEW_TOKENS = 256
_HOT = 1.15
_MOSTLY = 0.75
_SLOW, _FULL = 0.5, 0.75


@dataclass(frozen=True)
class Step:
    topic: str
    at_stake: float
    """The exposed share of the time that it concerns. Steps overlap, so these do not add up."""
    text: str


def advise(summary: Summary) -> list[Step]:
    """The most at stake first."""
    rules = (_waiting, _experts, _overlap, _links, _cache, _copies, _collectives)
    steps = [step for rule in rules for step in rule(summary) if step.at_stake >= _floor(summary)]
    return sorted(steps, key=lambda step: -step.at_stake)


def _floor(summary: Summary) -> float:
    """A recording that includes a model's loading must not drown what follows."""
    return _WORTH_IT * (summary.active_share or 1 if summary.source == "tokenferry" else 1)


def _exposed(summary: Summary, kind: str) -> float:
    return summary.time[kind].exposed_share if kind in summary.time else 0


def _waited(summary: Summary) -> float:
    """Waiting that other work hides costs nothing."""
    return summary.time[ALLTOALL].waiting_share


def _waiting(summary: Summary) -> Iterator[Step]:
    waiting, waited = summary.waiting, _waited(summary)
    if waiting is None:
        return
    late = waiting.straggler
    if waiting.untraced_share > waiting.waited_share / 2:
        advice = (
            "Add the other ranks' traces: most of the waiting is for a rank that has none here, or"
            " one that ends early."
        )
    elif late is None:
        advice = (
            f"Ranks wait for each other {waited:.1%} of the time, and take turns at"
            " being last. Even out the tokens and the experts' load of each step, and give each"
            " rank cores of its own."
        )
    elif late.longest_seconds > late.caused_seconds / 2:
        advice = (
            f"Rank {late.rank} stalled once, for {late.longest_seconds * 1e3:,.1f} ms. If that was"
            " its warm-up, record after it."
        )
    else:
        advice = f"Look at rank {late.rank}, which the others wait for. {_why(summary, late)}"
    yield Step("waiting", waited, advice)


def _why(summary: Summary, straggler: Lateness) -> str:
    late = straggler.rank
    tokens = {r.rank: r.tokens_a_dispatch for r in summary.ranks if r.tokens_a_dispatch is not None}
    others = [count for rank, count in tokens.items() if rank != late]
    if others and tokens.get(late, 0) > _HOT * median(others):
        return (
            f"It has {tokens[late]:,.0f} tokens a dispatch, and they have {median(others):,.0f}:"
            " even out the batches."
        )
    for group in summary.experts:
        if group.hottest_rank == late and group.hottest_over_mean > _HOT:
            if group.placed is None:
                return "It holds the hottest experts, if they are contiguous: balance them first."
            return f"Its experts get {group.hottest_over_mean:.2f} times the mean: balance them."
    work = {rank.rank: rank.compute_seconds or 0 for rank in summary.ranks}
    usual = median(seconds for rank, seconds in work.items() if rank != late)
    if work[late] > _HOT * usual > 0:
        return f"It computes for {work[late] / usual:.2f} times as long: even out the work."
    cleared = ""
    if others and summary.experts:
        cleared = "Neither its tokens nor its experts' load explains it. "
    if straggler.caused_in_combines_seconds > _MOSTLY * straggler.caused_seconds:
        cleared += "It comes late to combines, so its experts take longer than the others'. "
    return f"{cleared}Check its device's clock rate, its cores, and the work that only it does."


def _experts(summary: Summary) -> Iterator[Step]:
    if not summary.experts:
        return
    group = max(summary.experts, key=lambda group: group.hottest_over_mean)
    before, after = group.hottest_over_mean, group.balanced_hottest_over_mean
    if after is not None and before > _HOT * after:
        waiting = summary.waiting
        stake = _waited(summary) if waiting else _exposed(summary, ALLTOALL) * (1 - 1 / before)
        if waiting and (late := waiting.straggler) and late.rank != group.hottest_rank:
            stake *= 1 - late.caused_seconds / sum(rank.caused_seconds for rank in waiting.ranks)
        lead = {
            True: "Under the run's placement",
            False: "With contiguous experts",
            None: "The trace does not say if the run had a placement. Without one",
        }[group.placed]
        yield Step(
            "balance",
            stake,
            f"{lead} the hottest rank gets {before:.2f} times the mean. Passing"
            f" placement=tokenferry.balance(ep.expert_counts(), {group.ranks},"
            f" spare_slots={group.ranks}) makes that {after:.2f}.",
        )


def _overlap(summary: Summary) -> Iterator[Step]:
    time = summary.time[ALLTOALL]
    stake = time.moving_share
    if not time.share:
        return
    lead = "Moving rows" if summary.waiting else "The AllToAll"
    lead += f" is exposed for {stake:.1%} of the time."
    tokens = [r.tokens_a_dispatch for r in summary.ranks if r.tokens_a_dispatch is not None]
    one_host = all(link.link != "network" for link in summary.links)
    if summary.compute_share is not None:
        # Only compute that hides nothing yet can hide more.
        total = summary.time["all"]
        room = max(summary.compute_share - (total.share - total.exposed_share), 0)
        gain = min(time.moving_share, room)
        advice = (
            f"{lead} Compute could hide at most {gain:.1%} more of the time, for"
            f" {1 / (1 - gain):.2f} times the speed."
        )
        if any(cause.name.startswith("tokenferry::ep") for cause in summary.causes):
            advice += " Use ep.apply, or pass wait=False and run other work before wait()."
        else:
            advice += (
                " If the AllToAll carries tokens to experts, tokenferry.ExpertGroup.apply overlaps"
                " it, and sends a token to a rank only once."
            )
        if any("deep_ep::" in cause.name or "dpsk::" in cause.name for cause in summary.causes):
            advice += " tokenferry.integrations.deep_ep takes DeepEP's calls as they are."
    elif all(rank.device == "cpu" for rank in summary.ranks) and one_host:
        advice = (
            f"{lead} CPU ranks of one host copy rows with their own cores, so it cannot hide."
            " Raise TOKENFERRY_THREADS if cores are idle, or dispatch with"
            " wire_dtype=torch.float8_e4m3fn."
        )
    elif tokens and max(tokens) <= _FEW_TOKENS and one_host:
        advice = (
            f"{lead} At {max(tokens):,.0f} tokens a dispatch it is mostly latency: batch more, or"
            " capture a static=True group in a CUDA graph."
        )
    elif time.exposed_share > 0.8 * time.share:
        advice = (
            f"{lead} Use ep.apply, with parts= if it chooses only one, or pass wait=False and run"
            " a shared expert or another microbatch before wait()."
        )
    else:
        advice = (
            f"{lead} The rest is hidden already: raise parts= in ep.apply, or put more work"
            " between a call and its wait()."
        )
    yield Step("overlap", stake, advice)


def _links(summary: Summary) -> Iterator[Step]:
    for link in summary.links:
        rows = link.link in ("local", "staged", "network", "ranks")
        stake = summary.time[ALLTOALL].moving_share if rows else _moving(summary, link)
        # Ranks that come far apart disturb each other's rates, so waiting is to be mended first.
        if rows and (link.link != _slowest_for_rows(summary) or _waited(summary) > stake):
            continue
        if advice := _link(summary, link, rows):
            yield Step("link", stake, f"{NAMES[link.link]}: {advice}")


def _slowest_for_rows(summary: Summary) -> str:
    used = [link for link in summary.links if link.link in ("local", "staged", "network", "ranks")]
    return max(used, key=lambda link: (round(link.bytes / link.gb_s), link.link)).link


def _moving(summary: Summary, link: Link) -> float:
    """The part of the exposed transfers that this link can account for."""
    seconds = link.bytes / link.gb_s / 1e9 / len(summary.ranks)
    ways = {"to_host": ("save", "DtoH")}.get(link.link.removesuffix("_pageable"), ("load", "HtoD"))
    waits = sum(c.exposed_share for c in summary.causes if any(way in c.name for way in ways))
    return min(seconds / summary.seconds, waits)


def _link(summary: Summary, link: Link, rows: bool) -> str | None:
    size, rate = link.bytes / max(link.transfers, 1), f"{link.gb_s:.3g} GB/s"
    others = [gb_s for rank, gb_s in link.rank_gb_s.items() if rank != link.slowest_rank]
    if link.link in ("disk", "remote"):
        return f"they run at {rate}. A larger capacity keeps more in host memory; see replay."
    if link.link.endswith("pageable"):
        return f"the copies run at {rate} and block the host. Pin that memory."
    if link.link == "staged":
        return "the GPUs lack peer access, or TOKENFERRY_PEER_ACCESS is 0. See tokenferry doctor."
    if size < _SMALL_BYTES:
        return None if rows else f"a copy has {size / 1024:,.1f} KiB on average. Make them larger."
    # The profiler's waits are only estimated, so there the punctual may still look slow.
    if not (rows and summary.source == "profiler"):
        # A rank that gets few rows has a low rate too, but it is done as soon as the others.
        times = dict(link.rank_seconds)
        slowest = times.pop(link.slowest_rank)
        longer = not rows or (others and _SLOW * slowest > median(times.values()))
        if others and longer and link.slowest_gb_s < _SLOW * median(others):
            return (
                f"rank {link.slowest_rank} gets {link.slowest_gb_s:.3g} GB/s, and the others"
                f" {median(others):.3g}. Run tokenferry doctor on its host."
            )
        if link.share_of_limit is not None and link.share_of_limit < _SLOW:
            check = "Compare with tokenferry bench " + ("ep" if rows else "kv")
            check += ", and run tokenferry tune" * (link.link == "network")
            return f"{rate} is {link.share_of_limit:.0%} of the limit. {check}."
    if link.share_of_limit is not None and link.share_of_limit > _FULL:
        fewer = "wire_dtype=torch.float8_e4m3fn" if rows else "KV that is packed, or in FP8"
        fewer += ', or algorithm="relay"' * (link.link == "network")
        return f"it is at {link.share_of_limit:.0%} of its limit, so send fewer bytes: {fewer}."
    return None


def _cache(summary: Summary) -> Iterator[Step]:
    remedies = {
        "load wait": "Start loads earlier, and call wait_layer(i) before each layer, not wait().",
        "save wait": "Let saves run behind the next step, and poll done() before reusing pages.",
        "lookup": "Pass tokens as an array or a tensor, and look up before the request's turn.",
    }
    if summary.serving and summary.serving.requests:  # The connector makes these calls.
        return
    for cause in summary.causes:
        if summary.source == "tokenferry" and cause.name in remedies:
            lead = f"{cause.name.capitalize()}s take {cause.exposed_share:.1%} of the time."
            yield Step("cache", cause.exposed_share, f"{lead} {remedies[cause.name]}")


def _copies(summary: Summary) -> Iterator[Step]:
    if summary.source == "profiler":
        stake = _exposed(summary, TRANSFERS)
        yield Step(
            "copies",
            stake,
            f"The device computes nothing during host copies for {stake:.1%} of the time. Copy on"
            " a second stream; if they are KV cache, tokenferry.KVStore packs it and restores it"
            " layer by layer behind the model.",
        )


def _collectives(summary: Summary) -> Iterator[Step]:
    if worst := next((cause for cause in summary.causes if cause.kind == COLLECTIVES), None):
        stake = _exposed(summary, COLLECTIVES)
        yield Step(
            "collectives",
            stake,
            f"Other collectives are exposed for {stake:.1%} of the time, most of all {worst.name}."
            " tokenferry does not help there: overlap them in the framework that calls them.",
        )
