"""DeepEP's `Buffer` interface. After `install()`, `import deep_ep` finds it."""

from tokenferry.integrations.deep_ep._buffer import Buffer
from tokenferry.integrations.deep_ep._hints import Config
from tokenferry.integrations.deep_ep._install import install
from tokenferry.integrations.deep_ep._streams import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "install"]
