"""What a worker knows of its store's tiers, for the start-up line and for the scheduler."""

from tokenferry.integrations.vllm._messages import Status
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._pages import Pages


def status_of(stats: dict[str, int], pages: Pages, shard: tuple[int, int]) -> Status:
    """From `KVStore.stats`."""
    capacity, stored = {"pool": stats["pool_bytes"]}, {"pool": stats["stored_bytes"]}
    if "disk_bytes" in stats:
        capacity["disk"], stored["disk"] = stats["disk_capacity_bytes"], stats["disk_bytes"]
    connected = bool(stats["connected"]) if "connected" in stats else None
    room = max(capacity.values()) // (1 if connected is None else shard[1])
    fits = int(room / pages.token_bytes) if pages.token_bytes else 0
    return Status(shard[0], capacity, stored, fits, "remote_errors" in stats, connected)


def start_up_line(
    stats: dict[str, int], pages: Pages, ranks: int, options: Options, remote_answered: bool
) -> str:
    """`ranks` is the number that store. Those on a cache server share its tiers."""
    if not stats.get("connected", 1):
        return f"the cache server at {options.cache} did not answer; lookups miss until it does"
    sharing = 1 if options.cache is None else ranks

    def fits(tier: str, size: int) -> str:
        counts = [(pages.token_bytes, "tokens"), (pages.checkpoint_bytes, "checkpoints")]
        either = (f"{int(size / sharing / each):,} {what}" for each, what in counts if each)
        return f"the {tier} of {_amount(size)} fits {' or '.join(either)}"

    parts = [] if options.cache is None else [f"the cache server at {options.cache} answered"]
    parts.append(fits("pool", stats["pool_bytes"]) + " before packing" * options.pack)
    if "disk_bytes" in stats:
        held = f"{stats['disk_chunks']:,} chunks ({_amount(stats['disk_bytes'])})"
        parts.append(f"{fits('disk', stats['disk_capacity_bytes'])}, and held {held}")
    if options.remote is not None:
        parts.append(f"the remote tier {'answered' if remote_answered else 'did not answer'}")
    return "; ".join(parts)


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
