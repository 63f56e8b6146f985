"""Another import path for what the calls of a KVStore return."""

from tokenferry.kv._transfer import Hit, Transfer

__all__ = ["Hit", "Transfer"]
