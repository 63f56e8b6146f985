"""Expert parallelism: takes tokens to their experts (dispatch) and back (combine)."""

from tokenferry.experts._batch import Batch, Handle
from tokenferry.experts._group import ExpertGroup, Placement, Rows
from tokenferry.experts._group import _Setup as _Setup

__all__ = ["Batch", "ExpertGroup", "Handle", "Placement", "Rows"]
