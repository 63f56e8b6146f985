"""Another import path for what the calls of an ExpertGroup return. Old pickles name it too."""

from tokenferry.experts._batch import Batch, Handle, Origin

__all__ = ["Batch", "Handle", "Origin"]
