"""What each tenant may take of a store."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenferry import _native
from tokenferry._arguments import size, typed, utf8
from tokenferry.errors import InvalidArgument


@dataclass(frozen=True)
class Quota:
    """What one tenant may take of a store. Each is bytes, or text such as "8GiB"."""

    pool: int | str | None = None
    """Of the host pool. Beyond it the tenant's own least recently used chunks make room."""
    rate: int | str | None = None
    """Of KV a second, in saves and loads together. Beyond it the tenant's transfers wait."""
    reserved: int | str | None = None
    """Of the host pool. While the tenant holds no more, no other tenant's save evicts its chunks.
    Others may use what it does not."""


def set_quotas(options: _native.KVStoreOptions, quotas: Mapping[str, Quota]) -> None:
    if not isinstance(quotas, Mapping):
        raise InvalidArgument(f"KVStore: quotas must be a dict, got {type(quotas).__name__}")
    for tenant, given in quotas.items():
        quota = typed("KVStore", "each of quotas", given, Quota)
        pool, rate, reserved = (
            None if value is None else size("KVStore", f"a quota's {name}", value)
            for name, value in (
                ("pool", quota.pool),
                ("rate", quota.rate),
                ("reserved", quota.reserved),
            )
        )
        options.set_quota(utf8("KVStore", "a tenant in quotas", tenant), pool, rate, reserved)
