"""What `kv_connector_extra_config` may hold."""

from dataclasses import dataclass

from tokenferry.integrations._options import EngineOptions

OPERATION = "TokenferryConnector"


@dataclass(frozen=True)
class Options(EngineOptions):
    OPERATION = OPERATION
    PAGE_SIZE = "vLLM's block size"

    layerwise: bool = False
