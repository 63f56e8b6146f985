"""What a request asks of the cache, in its `vllm_xargs`. A bad value never fails the request."""

from dataclasses import dataclass
from typing import Any

from tokenferry.integrations._tenants import Tenants


@dataclass(frozen=True)
class Parameters:
    tenant: str
    saves: bool
    pin_seconds: float

    @staticmethod
    def of(request: Any, tenants: Tenants, max_pin_seconds: float) -> "Parameters | None":
        """None for a request that is served without the cache."""
        sampling = request.sampling_params
        if sampling is None and tenants.parameter is not None:
            return None  # A pooling request cannot name its tenant.
        given = (sampling.extra_args if sampling is not None else None) or {}
        if (tenant := tenants.of(request.cache_salt, given)) is None:
            return None
        pin = given.get("tokenferry_pin_seconds")
        seconds = min(pin, max_pin_seconds) if isinstance(pin, int | float) and pin > 0 else 0
        # Whoever writes "false" or "no" does not want a save either.
        return Parameters(tenant, given.get("tokenferry_save", 1) in (1, "1", "true"), seconds)
