"""The part of `tokenferry report` that tells what the KV cache saved."""

from tokenferry.cli import output
from tokenferry.report.serving import Serving

_SOURCES = {
    "engine": "vLLM's own cache",
    "pool": "Restored from the pool",
    "disk": "Restored from disk",
    "remote": "Restored from remote",
    "other_connectors": "Other connectors",
    "not_restored": "Loads that failed or did not end",
    "computed": "Computed",
}
_ALWAYS_SHOWN = ("engine", "pool", "computed")


def show(serving: Serving, traces: int) -> None:
    total = sum(serving.tokens.values())
    title = f"{serving.restored_tokens:,} tokens restored"
    if serving.requests is not None:
        title = f"{serving.requests:,} request{'s' * (serving.requests > 1)}: {title}"
        title += f", {_share(serving.restored_tokens, total)} of {total:,} prompt tokens"
    elif traces > 1:
        title += f", summed over {traces:,} traces"
    rows = [
        (_SOURCES[source], f"{count:,}", _share(count, total))
        for source, count in serving.tokens.items()
        if count or source in _ALWAYS_SHOWN
    ]
    output.print_table(title, ("", "Tokens", "Share"), rows)
    if serving.restores:
        times = [
            (
                found.tier,
                f"{found.count:,}",
                f"{found.tokens // found.count:,}",
                output.duration(found.median_seconds),
                output.duration(found.p99_seconds),
            )
            for found in serving.restores
        ]
        header = ("Slowest tier", "Restores", "Mean tokens", "Median", "99th percentile")
        output.print_table("Restore times", header, times)
    for paragraph in (_avoided(serving), _beside_vllm(serving, traces), _remarks(serving)):
        if paragraph:
            output.say(paragraph, end="\n\n")


def _share(part: int, whole: int) -> str:
    return f"{part / max(whole, 1):.1%}"


def _avoided(serving: Serving) -> str:
    if not (tokens := serving.restored_tokens + serving.resumed_tokens):
        return ""
    words = f"Prefill avoided: {tokens:,} tokens"
    if serving.resumed_tokens:
        words += f", of which {serving.resumed_tokens:,} for requests that were preempted"
    if (seconds := serving.estimated_prefill_seconds_avoided) is None:
        return f"{words}. Give --prefill-rate to see that as time."
    basis = "that this trace shows" if serving.prefill_rate_measured else "of --prefill-rate"
    restoring = sum(found.seconds for found in serving.restores)
    return (
        f"{words}. That is about {output.duration(seconds)} at the {serving.prefill_rate:,.0f}"
        f" tokens a second {basis}. The restores took {output.duration(restoring)} together."
    )


def _beside_vllm(serving: Serving, traces: int) -> str:
    if (vllm := serving.vllm) is None:
        words = (
            "The traces have loads but no requests, so the engine's hit rate cannot be derived:"
            " only the first rank of a vLLM engine records requests."
        )
        return words + " Ranks of one engine each count the same tokens." * (traces > 1)
    hits, queries = vllm.external_prefix_cache_hits, vllm.external_prefix_cache_queries
    words = (
        "In vLLM's terms, the prefix cache hit rate is"
        f" {_share(vllm.prefix_cache_hits, vllm.prefix_cache_queries)}, and the external one"
        f" {_share(hits, queries)}: {hits:,} of the {queries:,} tokens that its own cache lacked."
    )
    if vllm.prefix_cache_queries < (serving.prompt_tokens or 0):
        words += " The first leaves out requests that skip that cache, as for prompt logprobs."
    if hits != serving.restored_tokens:
        words += " vLLM counts a hit when its load starts, and counts those of other connectors."
    if serving.readmitted_requests:
        words += (
            f" It counts {serving.readmitted_requests:,} of the requests again after a failed load."
        )
    return words + " Its /metrics have these totals; its log shows only the last 1,000 requests."


def _remarks(serving: Serving) -> str:
    remarks = []
    if serving.ineligible_requests:
        remarks.append(
            f"The connector may not load for {serving.ineligible_requests:,} of the requests, as"
            " with prompt logprobs, a tenant that is not served, or kv_role kv_producer."
        )
    if serving.requests and not serving.restored_tokens:
        remarks.append(
            "Nothing was restored. A restore needs a prompt that comes back after vLLM's own cache"
            " has dropped it; tokenferry replay shows how large a pool your requests need."
        )
    rate = serving.prefill_rate
    remarks += [
        f"Requests waited longer for restores from {found.tier} than computing those tokens takes."
        for found in serving.restores
        if rate and found.seconds > found.tokens / rate
    ]
    return " ".join(remarks)
