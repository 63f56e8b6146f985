"""Where Megatron-Core looks for the events."""

from tokenferry.integrations.deep_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
