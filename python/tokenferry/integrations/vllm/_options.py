"""What `kv_connector_extra_config` may hold."""

from dataclasses import dataclass, replace

from tokenferry.integrations._options import EngineOptions

OPERATION = "TokenferryConnector"
# Few blocks of a recurrent model are smaller, so its chunks end wherever vLLM keeps a state.
_RECURRENT_CHUNK_TOKENS = 128


@dataclass(frozen=True)
class Options(EngineOptions):
    OPERATION = OPERATION
    PAGE_SIZE = "vLLM's block size"

    layerwise: bool = False

    def for_recurrent(self, block_tokens: int) -> "Options":
        """vLLM copies a state to its next block before it calls a connector, so recurrent layers
        cannot wait for a layerwise load."""
        usual = _RECURRENT_CHUNK_TOKENS + -_RECURRENT_CHUNK_TOKENS % block_tokens
        return replace(self, chunk_tokens=self.chunk_tokens or usual, layerwise=False)
