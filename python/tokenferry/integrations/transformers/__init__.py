"""Hugging Face transformers: experts spread over ranks, and context kept in host memory."""

from tokenferry.integrations.transformers._cache import StoredCache
from tokenferry.integrations.transformers._expert_parallel import register_ep_implementation
from tokenferry.integrations.transformers._serving import SpreadExperts
from tokenferry.integrations.transformers._spread import load_spread, spread_experts

__all__ = [
    "SpreadExperts",
    "StoredCache",
    "load_spread",
    "register_ep_implementation",
    "spread_experts",
]
