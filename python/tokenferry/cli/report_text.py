"""The text of `tokenferry report`."""

from tokenferry.cli import output, report_serving
from tokenferry.report.advice import Step
from tokenferry.report.links import NAMES
from tokenferry.report.model import ALLTOALL, COLLECTIVES, KINDS
from tokenferry.report.summary import Summary

_MOST_ROWS = 5
_MOST_RANKS = 16


def title(summary: Summary) -> str:
    source = "the PyTorch profiler" if summary.source == "profiler" else "tokenferry"
    # Traces that share a rank, such as the profiler's cycles, go by the names of their files.
    unit = "rank" if all(rank.rank.split()[0].isdigit() for rank in summary.ranks) else "trace"
    ranks = f"{len(summary.ranks):,} {unit}" + "s" * (len(summary.ranks) > 1)
    time = summary.time["all"]
    words = f"{time.moving_share:.1%} is exposed communication"
    if time.waiting_share >= 0.0005:
        words += f", and {time.waiting_share:.1%} waiting for other ranks"
    return f"{ranks} for {output.duration(summary.seconds)}, traced by {source}: {words}"


def show(summary: Summary, steps: list[Step]) -> None:
    if summary.serving:
        report_serving.show(summary.serving, len(summary.ranks))
    for section in (_time, _causes, _links, _ranks, _experts, _cache, _incidents):
        section(summary)
    if steps:
        print("Try next")
    elif not (summary.serving and summary.serving.requests):
        output.say("Nothing to try: no cause that the traces show exposes 2% of the time.")
    for number, step in enumerate(steps, start=1):
        output.say(step.text, f"{number:2}. ")
    if summary.notes:
        print()
    for note in summary.notes:
        output.say(f"{note}.", "Note: ")


def _time(summary: Summary) -> None:
    known = summary.waiting is not None or summary.time[ALLTOALL].waiting_share > 0
    split = (ALLTOALL, "all") if known else ()
    rows: list[tuple[str, ...]] = [
        (
            KINDS.get(kind, "All"),
            output.duration(time.seconds),
            f"{time.share:.1%}",
            f"{time.exposed_share:.1%}",
            f"{time.moving_share:.1%}" * (kind in split),
            f"{time.waiting_share:.1%}" * (kind in split),
            f"{max(1 - time.exposed_share / time.share, 0):.0%}" if time.share else "",
        )
        for kind, time in summary.time.items()
        if time.share or kind not in (COLLECTIVES, *[ALLTOALL] * (summary.cache is not None))
    ]
    if (compute := summary.compute_share) is not None:
        rows.append(
            ("Compute", output.duration(compute * summary.seconds), f"{compute:.1%}", *[""] * 4)
        )
    header = ("", "Time", "Share", "Exposed", "Moving", "Waiting", "Hidden part")
    output.print_table(title(summary), header, rows)
    if not known and summary.time[ALLTOALL].share:
        output.say(
            "The exposed time includes any wait for slower ranks. To tell the two apart, give each"
            " rank's trace of the same steps.",
            end="\n\n",
        )
    if summary.source == "tokenferry" and 0 < summary.active_share < 0.8:
        output.say(
            f"From the first call to the last is {summary.active_share:.0%} of the recording, and"
            f" {summary.time['all'].exposed_share / summary.active_share:.1%} of that is exposed.",
            end="\n\n",
        )


def _causes(summary: Summary) -> None:
    rows = [
        (c.name, f"{c.count:,}", output.duration(c.exposed_seconds), f"{c.exposed_share:.1%}")
        for c in summary.causes[:_MOST_ROWS]
        if c.exposed_share >= 0.0005
    ]
    if rows:
        output.print_table("Most exposed", ("", "Calls", "Time a rank", "Share"), rows)


def _links(summary: Summary) -> None:
    if not summary.links:
        if summary.time["all"].share:
            output.say("No link's rate is known: the traces record no bytes over one.", end="\n\n")
        return
    rows = [
        (
            NAMES[link.link],
            output.amount(link.bytes),
            f"{link.gb_s:.3g}",
            f"{link.limit_gb_s:.3g}" if link.limit_gb_s else "unknown",
            "" if link.share_of_limit is None else f"{link.share_of_limit:.0%}",
            f"{link.slowest_rank}, at {link.slowest_gb_s:.3g}" * (len(link.rank_gb_s) > 1),
        )
        for link in summary.links
    ]
    header = ("", "Moved", "Rate", "Limit", "Reached", "Slowest rank")
    output.print_table("Links, in GB/s a rank", header, rows)
    platform = summary.platform
    if platform.name is None:
        words = f"No limits are known: {platform.basis}. --platform gives them."
    else:
        words = f"Limits are those of {platform.name}, {platform.basis}."
        words += "".join(f" Assumed: {note}." for note in platform.assumed)
    if any((link.share_of_limit or 0) > 1.05 for link in summary.links):
        words += " A rate is above its limit, so the platform may not be that of the traces."
    if summary.source == "profiler" and summary.traffic:
        left_out = "leave out the estimated" if summary.waiting else "include the"
        words += f" Rates between ranks {left_out} wait for the last one."
    output.say(words, end="\n\n")


def _ranks(summary: Summary) -> None:
    waiting = summary.waiting
    if len(summary.ranks) > 1:
        rows = []
        for index, rank in enumerate(summary.ranks):
            row = [rank.rank, rank.host, f"{rank.time['all'].exposed_share:.1%}"]
            late = waiting.ranks[index] if waiting else None
            if late:
                row += [output.duration(late.waited_seconds), f"{late.last_in:,} of {late.calls:,}"]
                row += [output.duration(late.caused_seconds)]
            rows.append((late.caused_seconds if late else rank.time["all"].exposed_share, row))
        heading = "Ranks"
        if len(rows) > _MOST_RANKS:
            heading += (
                f": the {_MOST_RANKS} that " + ("cost" if waiting else "expose") + " the most"
            )
            rows = sorted(rows, key=lambda row: -row[0])[:_MOST_RANKS]
        header = ("Rank", "Host", "Exposed", "Waited", "Last in", "Cost to each other")
        output.print_table(heading, header[: len(rows[0][1])], [row for _, row in rows])
    if waiting is None:
        if len(summary.ranks) > 1 and summary.time["alltoall"].share:
            output.say(
                "Who waits for whom is not known: the ranks' calls do not match.", end="\n\n"
            )
        return
    words = "No one rank holds the others up."
    if late := waiting.straggler:
        words = f"The others wait for rank {late.rank}, for {late.caused_share:.1%} of their time."
    if waiting.untraced_share >= 0.001:
        words = words * (late is not None)
        words += (
            f" Waiting for ranks without a trace takes {waiting.untraced_share:.1%} of the time."
        )
    if waiting.estimated:
        words += " Waits are estimated: in each call, the shortest span is taken to have come last."
    output.say(words.strip(), end="\n\n")


def _experts(summary: Summary) -> None:
    if not summary.experts:
        return
    group = max(summary.experts, key=lambda group: group.hottest_over_mean)
    heading = f"Hot experts, of {len(group.slots):,}"
    if len(summary.experts) > 1:
        heading += f", in the least even of {len(summary.experts):,} groups"
    rows = [(str(hot.expert), f"{hot.share:.1%}", f"{hot.over_mean:.2f}") for hot in group.hot]
    output.print_table(heading, ("Expert", "Slots", "Over the mean"), rows)
    if group.placed:
        output.say(
            f"Under the run's placement the hottest rank gets {group.hottest_over_mean:.2f} times"
            f" the mean. Contiguous experts would give {group.contiguous_hottest_over_mean:.2f}.",
            end="\n\n",
        )


def _cache(summary: Summary) -> None:
    if (cache := summary.cache) is None:
        return
    words = f"KV cache: {cache.saves:,} saves and {cache.loads:,} loads"
    if cache.bytes:
        words += (
            f" of {output.amount(cache.bytes)}, stored in {cache.stored_bytes / cache.bytes:.0%}"
        )
    # An engine looks up only whole chunks, so beside its requests this rate would mislead.
    if cache.hit_share is not None and not (summary.serving and summary.serving.requests):
        words += f"; lookups hit {cache.hit_share:.1%} of their tokens"
    output.say(words + ".", end="\n\n")
    if len(cache.tenants) > 1:
        rows = [(name, output.amount(size)) for name, size in cache.tenants[:_MOST_ROWS]]
        output.print_table("Busiest tenants", ("Tenant", "Moved"), rows)


def _incidents(summary: Summary) -> None:
    rows = [
        (i.kind, f"{i.count:,}", i.first_rank, i.message) for i in summary.incidents[:_MOST_ROWS]
    ]
    if rows:
        heading = "Alerts and failures" + ", the most frequent" * (
            len(rows) < len(summary.incidents)
        )
        output.print_table(heading, ("", "Times", "Rank", "Message"), rows)
