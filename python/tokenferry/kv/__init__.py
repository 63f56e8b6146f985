"""KV cache offload: saves pages to host memory and the tiers below it, and restores them."""

from tokenferry.kv._groups import LayerGroup
from tokenferry.kv._quotas import Quota
from tokenferry.kv._store import KVStore
from tokenferry.kv._transfer import Hit, Transfer

LayerGroup.__module__ = Quota.__module__ = __name__  # Pickles then name the public path.

__all__ = ["Hit", "KVStore", "LayerGroup", "Quota", "Transfer"]
