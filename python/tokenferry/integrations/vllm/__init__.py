"""vLLM: a KV connector, switched on by `--kv-transfer-config`, and a plugin for its experts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenferry.integrations.vllm._connector import TokenferryConnector

__all__ = ["TokenferryConnector"]


def __getattr__(name: str) -> object:
    """Only the connector imports vLLM. The modules under it also run in a replay without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenferry.integrations.vllm._connector import TokenferryConnector

    return TokenferryConnector
