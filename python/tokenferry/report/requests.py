"""Reads the events of a trace that tell where prompts' KV came from."""

from typing import Any

from tokenferry.report.model import TIERS, Served, quantity, whole


def add_request_event(served: Served, event: dict[str, Any]) -> None:
    """An event of the category `serving`. One that is malformed raises before it adds anything."""
    counts = {name: whole(count) for name, count in event["args"].items()}
    start, length = quantity(event["ts"]), quantity(event["dur"])
    if event["name"] == "admit":
        served.counts.update(_of_admission(counts))
    elif event["name"] == "prefill":
        served.prefills.extend((start, start + length, counts["tokens"]))
    elif event["name"] == "restore":
        tokens = {tier: counts.get(tier, 0) for tier in TIERS}
        served.counts.update({"resumed": sum(tokens.values())} if counts["resumed"] else tokens)
        _add_time(served, tokens, length)
    else:
        raise ValueError("not an event of this version")


def add_load(served: Served, args: dict[str, Any], length: float) -> None:
    """A store's load. The tiers share its tokens by the bytes that each has delivered."""
    total, stored = whole(args.get("tokens", 0)), max(quantity(args["stored_bytes"]), 1)
    tokens = {}
    for tier in TIERS[1:]:
        share = quantity(args.get(f"{tier}_bytes", 0)) / stored
        tokens[tier] = min(round(total * share), total)
        stored, total = max(stored * (1 - share), 1), total - tokens[tier]
    tokens["pool"] = total
    served.counts.update(tokens)
    _add_time(served, tokens, length)


def _add_time(served: Served, tokens: dict[str, int], length: float) -> None:
    if used := [tier for tier in TIERS if tokens[tier]]:
        served.restore_us[used[-1]].append(length)
        served.counts[f"through_{used[-1]}"] += sum(tokens.values())


def _of_admission(counts: dict[str, int]) -> dict[str, int]:
    """vLLM's counters leave out a request that resumes, and count one again after a failed load."""
    if counts["resumed"]:
        return {}
    tokens, own, others = counts["tokens"], counts["engine"], counts["other_connectors"]
    sums = {"external_queries": tokens - own, "external_hits": counts["external"] + others}
    if counts["reads_engine"]:
        sums |= {"queries": tokens, "hits": own}
    if counts["again"]:
        return sums | {"readmitted": 1}
    sums |= {"requests": 1, "tokens": tokens, "engine": own, "others": others}
    return sums | {"external": counts["external"], "ineligible": not counts["eligible"]}
