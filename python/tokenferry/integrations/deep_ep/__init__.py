"""DeepEP's `ElasticBuffer` and `Buffer`. After `install()`, `import deep_ep` finds them."""

from tokenferry.integrations.deep_ep._buffer import Buffer
from tokenferry.integrations.deep_ep._elastic import ElasticBuffer
from tokenferry.integrations.deep_ep._elastic_handle import EPHandle
from tokenferry.integrations.deep_ep._hints import Config
from tokenferry.integrations.deep_ep._install import install
from tokenferry.integrations.deep_ep._streams import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "install",
]
