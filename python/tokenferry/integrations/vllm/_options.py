"""What `kv_connector_extra_config` may hold."""

from dataclasses import dataclass, replace
from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations._options import EngineOptions

OPERATION = "TokenferryConnector"
# Few blocks of a recurrent model are smaller, so its chunks end wherever vLLM keeps a state.
_RECURRENT_CHUNK_TOKENS = 128
_MOST_SECONDS = 3600.0  # The longest pin that a store grants.


@dataclass(frozen=True)
class Options(EngineOptions):
    OPERATION = OPERATION
    PAGE_SIZE = "vLLM's block size"
    PARAMETERS = "vllm_xargs"

    layerwise: bool = False
    kv_events: bool = False
    handover_timeout: float = 5.0
    max_pin_seconds: float = _MOST_SECONDS

    def __post_init__(self) -> None:
        quotas = self.served().quotas or {}
        if self.layerwise and any(quota.rate is not None for quota in quotas.values()):
            raise InvalidArgument(
                f"{OPERATION}: layerwise cannot go with a tenant's rate, since the whole batch"
                " would wait for that tenant's load"
            )

    def for_recurrent(self, block_tokens: int) -> "Options":
        """vLLM copies a state to its next block before it calls a connector, so recurrent layers
        cannot wait for a layerwise load."""
        usual = _RECURRENT_CHUNK_TOKENS + -_RECURRENT_CHUNK_TOKENS % block_tokens
        return replace(self, chunk_tokens=self.chunk_tokens or usual, layerwise=False)

    @classmethod
    def _checked(cls, name: str, value: Any) -> Any:
        if not isinstance(getattr(cls, name), float):
            return super()._checked(name, value)
        if type(value) not in (int, float) or not 0 <= value <= _MOST_SECONDS:
            raise InvalidArgument(
                f"{OPERATION}: {name} must be from 0 to {_MOST_SECONDS:g} seconds, got {value!r}"
            )
        return float(value)
