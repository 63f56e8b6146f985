"""tokenferry under DeepEP's name. Python finds it once the folder above is on its path."""

from torch import int64 as topk_idx_t

from tokenferry.integrations.deep_ep import (
    Buffer,
    Config,
    ElasticBuffer,
    EPHandle,
    EventHandle,
    EventOverlap,
)

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]
