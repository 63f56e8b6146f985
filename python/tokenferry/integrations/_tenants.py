"""Decides whose KV a request's is, from the options `tenant_from` and `tenants`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tokenferry._arguments import size, typed
from tokenferry.errors import AccessDenied, InvalidArgument
from tokenferry.kv import KVStore, Quota

DEFAULT = "default"


@dataclass(frozen=True)
class Tenants:
    """`quotas` has the tenants that are served. None leaves that to the key file."""

    by_salt: bool
    quotas: Mapping[str, Quota] | None
    parameter: str | None = None

    @staticmethod
    def parse(
        operation: str, tenant_from: str | None, tenants: Any, parameters: str | None = None
    ) -> "Tenants":
        """`parameters` is the field of a request that takes any parameter, if there is one."""
        if tenant_from is None:
            if tenants is not None:
                raise InvalidArgument(f'{operation}: tenants needs "tenant_from": "cache_salt"')
            return Tenants(False, {DEFAULT: Quota()})
        where, _, parameter = tenant_from.partition(".")
        if tenant_from != "cache_salt" and not (where == parameters and parameter):
            other = f' or "{parameters}.NAME"' if parameters else ""
            raise InvalidArgument(
                f'{operation}: tenant_from must be "cache_salt"{other}, got {tenant_from!r}'
            )
        quotas = None if tenants is None else _quotas(operation, tenants)
        return Tenants(not parameter, quotas, parameter or None)

    def of(self, cache_salt: str | None, parameters: Mapping[str, Any] | None = None) -> str | None:
        """None for a request that is served without the cache."""
        name: object = cache_salt if self.by_salt and cache_salt else DEFAULT
        if self.parameter is not None and parameters is not None:
            # vLLM's beam search drops the parameters, so only an explicit `default` takes those.
            name = parameters.get(self.parameter, DEFAULT if self.quotas else None)
        if not isinstance(name, str) or not name:
            return None
        return name if self.quotas is None or name in self.quotas else None

    def quotas_of_a_rank(self, operation: str, ranks: int) -> dict[str, Quota]:
        """Like its other sizes, an engine's quotas are split equally."""

        def share(limit: str, value: Any) -> int | None:
            return None if value is None else size(operation, f"a quota's {limit}", value) // ranks

        return {
            name: Quota(**{limit: share(limit, value) for limit, value in vars(quota).items()})
            for name, quota in (self.quotas or {}).items()
        }

    def require_keys(self, operation: str, store: KVStore) -> None:
        for name in self.quotas or ():
            try:
                store.lookup([], tenant=name).release()
            except AccessDenied as error:
                raise AccessDenied(
                    f"{operation}: key_file has no keys for the tenant {name!r};"
                    " name it in `tokenferry keys issue`, or if it has been revoked, take it out"
                    " of tenants"
                ) from error


def _quotas(operation: str, tenants: Any) -> dict[str, Quota]:
    if isinstance(tenants, list):
        tenants = {typed(operation, "each of tenants", name, str): {} for name in tenants}
    if not isinstance(tenants, dict) or not tenants or "" in tenants:
        raise InvalidArgument(
            f"{operation}: tenants must be a list of names, or an object with a quota for each"
            f" name, got {tenants!r}"
        )
    known = [limit.name for limit in fields(Quota)]
    for name, quota in tenants.items():
        if not isinstance(quota, dict) or quota.keys() - known:
            raise InvalidArgument(
                f"{operation}: the quota of the tenant {name!r} must be an object with keys among"
                f" {', '.join(known)}; got {quota!r}"
            )
    return {name: Quota(**quota) for name, quota in tenants.items()}
