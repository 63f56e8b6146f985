"""`tokenferry replay`."""

import re
import sys
import time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenferry import _native
from tokenferry.cli import output
from tokenferry.cli.plan import PlotOption, count_option
from tokenferry.errors import InvalidArgument
from tokenferry.planning import model_files
from tokenferry.planning.files import shown

_MOST_CAPACITIES = 1000
_MOST_IMAGE_TOKENS = 1_000_000
_SECONDS_A_STEP = 5
_TOKEN_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BYTE_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def replay(
    traces: Annotated[
        list[Path],
        typer.Argument(help="Files or folders: OpenAI's requests, Mooncake's, or conversations."),
    ],
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face name or folder, for the tokenizer and --kv-bytes."),
    ] = None,
    image_tokens: Annotated[int, count_option("Tokens that an image takes.")] = 1024,
    capacity: Annotated[
        list[str] | None,
        typer.Option(
            help="Tokens (3M), or bytes (64GiB) with --kv-bytes. Repeatable. Default: a range.",
            metavar="SIZE",
        ),
    ] = None,
    kv_bytes: Annotated[int | None, count_option("Stored bytes a token, over all layers.")] = None,
    block_tokens: Annotated[
        int | None,
        count_option("Of a hash id (default: block_size, or 512), or of a chunk of text (256)."),
    ] = None,
    prefill_rate: Annotated[int, count_option("Tokens computed a second.")] = 10_000,
    restore_rate: Annotated[int, count_option("Tokens restored a second.")] = 500_000,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Run a trace of requests through the KV index and through LRU, to size the pool."""
    from tokenferry.planning.requests import read_requests  # Other commands start without NumPy.

    if image_tokens > _MOST_IMAGE_TOKENS:
        raise InvalidArgument(
            f"replay: --image-tokens must be at most {_MOST_IMAGE_TOKENS}, got {image_tokens}"
        )
    assumed = []
    if model is not None and kv_bytes is None:
        kv_bytes, note = _kv_bytes(model)
        assumed.append(note)
    given = {_tokens(text, kv_bytes) for text in capacity or []}
    if len(given) > _MOST_CAPACITIES:
        raise InvalidArgument(
            f"replay: --capacity may be given {_MOST_CAPACITIES} times, got {len(given)}"
        )
    if plot is not None:
        from tokenferry._figures import check_target  # matplotlib takes a second to import.

        check_target(plot)
    due = time.monotonic() + 4 * _SECONDS_A_STEP

    def advance(count: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_A_STEP
            step(f"Tokenised {count:,} prompts")

    with output.progress() as step:
        if sys.stderr.isatty():  # Only as a spinner, which leaves no line ahead of a refusal.
            step("Reading the trace")
        requests = read_requests(traces, block_tokens, model, image_tokens, advance)
        prompts = _native.Replay(requests.ids, requests.lengths)
    block_tokens = requests.block_tokens
    if given and min(given) < block_tokens:
        raise InvalidArgument(
            f"replay: --capacity must hold a block of {block_tokens} tokens, got {min(given)}"
        )
    sizes = sorted({tokens // block_tokens for tokens in given})
    sizes = sizes or _range(max(requests.lengths), prompts.distinct_chunks, block_tokens)

    def outcome(hits: int) -> dict[str, float]:
        tokens = hits * block_tokens
        return {
            "hit_tokens": tokens,
            "hit_share": hits / prompts.chunks,
            "modelled_seconds_saved": round(tokens / prefill_rate - tokens / restore_rate, 6),
        }

    rows = []
    with output.progress(shown=prompts.chunks * len(sizes) > 1_000_000) as step:
        for done, blocks in enumerate(sizes):
            tokens = blocks * block_tokens
            step(f"Room for {tokens:,} tokens ({done + 1} of {len(sizes)})")
            room = min(blocks, prompts.distinct_chunks)
            rows.append(
                {
                    "capacity_tokens": tokens,
                    "capacity_bytes": tokens * kv_bytes if kv_bytes else None,
                    "tokenferry": outcome(prompts.hits(room)),
                    "lru": outcome(prompts.lru_hits(room)),
                }
            )
    report = {
        "requests": len(requests.lengths),
        "block_tokens": block_tokens,
        "tokens": prompts.chunks * block_tokens,
        "distinct_tokens": prompts.distinct_chunks * block_tokens,
        "most_hit_share": 1 - prompts.distinct_chunks / prompts.chunks,
        "kv_bytes": kv_bytes,
        "prefill_rate": prefill_rate,
        "restore_rate": restore_rate,
        "capacities": rows,
        "prompt_tokens": requests.log.prompt_tokens if requests.log else None,
        "assumed": assumed + (requests.log.assumed() if requests.log else []),
    }
    title = traces[0].absolute().name + f" and {len(traces) - 1:,} more" * (len(traces) > 1)
    title += f": {report['requests']:,} requests, {report['tokens']:,} tokens"
    title = title.encode(errors="replace").decode() + " in whole blocks"
    if plot is not None:
        from tokenferry.planning import _plots

        _plots.draw_replay(plot, title, report)
    if json:
        output.print_json(report)
    else:
        _print(title, report)


def _kv_bytes(model: str) -> tuple[int | None, str]:
    """The bytes of a token if they are known, and a note."""
    model_files.require_transformers("replay")
    from tokenferry.planning.models import read_cache  # PyTorch takes seconds to import.

    try:
        cache = read_cache("replay", model)
    except InvalidArgument:  # A tokenizer is enough, and its absence has a message of its own.
        return None, "the size of the model's KV is not known; --kv-bytes gives it"
    if cache.windows or cache.state_bytes:
        return None, (
            "every chunk can be restored. This model has windows or states, so it resumes only at"
            " checkpoints, which also take room"
        )
    return cache.token_bytes, (
        f"a token's KV takes {cache.token_bytes:,} bytes, unpacked. A store packs BF16 by default,"
        " so the same pool holds more; --kv-bytes takes the packed size"
    )


def _tokens(text: str, kv_bytes: int | None) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not found or found[2] not in _TOKEN_UNITS | _BYTE_UNITS:
        raise InvalidArgument(
            "replay: --capacity must be tokens such as 3000000 or 3M, or bytes such as 64GiB, got"
            f" {shown(text)}"
        )
    if found[2] in _TOKEN_UNITS:
        return int(Decimal(found[1]) * _TOKEN_UNITS[found[2]])
    if kv_bytes is None:
        raise InvalidArgument(f"replay: a --capacity in bytes needs --kv-bytes, got {shown(text)}")
    return int(Decimal(found[1]) * _BYTE_UNITS[found[2]]) // kv_bytes


def _range(longest: int, distinct: int, block_tokens: int) -> list[int]:
    """Round numbers of tokens, in blocks, from the longest prompt to all that there is."""
    steps = {first * 10**power // block_tokens for power in range(18) for first in (1, 2, 3, 5)}
    return [*sorted(blocks for blocks in steps if longest <= blocks < distinct), distinct]


def _print(title: str, report: dict[str, Any]) -> None:
    sized = report["kv_bytes"] is not None
    rows = [
        (
            f"{row['capacity_tokens']:,}",
            *([output.amount(row["capacity_bytes"])] if sized else []),
            *(f"{row[policy]['hit_share']:.1%}" for policy in ("tokenferry", "lru")),
            *(
                f"{row[policy]['modelled_seconds_saved']:,.1f} s"
                for policy in ("tokenferry", "lru")
            ),
        )
        for row in report["capacities"]
    ]
    header = ("Room, tokens", *["Pool"] * sized, "Hits", "with LRU", "Time saved", "with LRU")
    output.print_table(title, header, rows)
    print(f"With room for everything: {report['most_hit_share']:.1%} hits.")
    if tokens := report["prompt_tokens"]:
        whole = report["tokens"] / tokens
        output.say(
            f"Hits are shares of the whole blocks, which hold {whole:.1%} of the {tokens:,} prompt"
            f" tokens. A server counts all of those, and would show at most"
            f" {whole * report['most_hit_share']:.1%}."
        )
    print(
        f"Time is modelled, not measured, from --prefill-rate {report['prefill_rate']} and"
        f" --restore-rate {report['restore_rate']} tokens a second."
    )
    for note in report["assumed"]:
        output.say(f"Assumed: {note}")
