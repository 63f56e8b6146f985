"""Learns what SGLang's linker interface leaves out. This is the one place that reaches past it.

SGLang hands a linker the hashes and slots of the end of a sequence. A store also needs the pages
before them, the request's tenant and adapter, and word of new weights: to a linker, an update
looks like any other flush. So a few of SGLang's methods are wrapped, and otherwise left alone.
SGLang's own `HookRegistry` is not used, since it only logs a hook that it could not apply.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.sglang._options import OPERATION


class Hooks:
    """Made once for a process. The attributes describe the scheduler's call in progress."""

    def __init__(
        self, tree: type, wrapper: type, updater: type, weights_changed: Callable[[], None]
    ) -> None:
        self.request: Any = None
        self._tree: Any = None
        self._node: Any = None

        @contextmanager
        def updating(*_: Any) -> Iterator[None]:
            weights_changed()  # First, since an update that fails may have changed some.
            yield

        _wrap(wrapper, "prefetch", ["req"], lambda it, req: self._set(_tree=it.cache, request=req))
        _wrap(tree, "_checkpoint_into_tree", ["req"], lambda it, req: self._set(request=req))
        _wrap(
            wrapper,
            "_offload_node",
            ["node_id"],
            lambda it, node: self._set(_tree=it.cache, _node=node),
        )
        _wrap(updater, "_observe_weight_load", [], updating)  # Part of every kind of update.
        _wrap(updater, "begin_weight_update", [], updating)
        _wrap(updater, "end_weight_update", [], updating)

    def matched_hashes(self) -> list[str]:
        """During a lookup: the pages of the request that SGLang's tree has."""
        return self._hashes(self.request.last_node) if self.request.prefix_len else []

    def offloaded_path(self) -> tuple[list[str], torch.Tensor]:
        """During an offload: the pages and slots from the root to the end of the node. SGLang
        keeps all of them locked until the offload is reported."""
        return self._hashes(self._node), self._tree.path_device_indices(self._node)

    def _hashes(self, node: Any) -> list[str]:
        core = self._tree.tree_core
        return [*core.get_prefix_hash_values(node), *core.get_hash_values(node)]

    @contextmanager
    def _set(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


def _wrap(
    owner: type, name: str, leading: list[str], around: Callable[..., AbstractContextManager[None]]
) -> None:
    """`around` gets the object and the `leading` arguments of each call."""
    method = getattr(owner, name, None)
    wanted = ["self", *leading]
    if method is None or list(inspect.signature(method).parameters)[: len(wanted)] != wanted:
        raise InvalidArgument(
            f"{OPERATION}: cannot serve this release of SGLang, which has no"
            f" {owner.__name__}.{name}({', '.join(leading)})"
        )

    @functools.wraps(method)
    def wrapped(*positional: Any, **named: Any) -> Any:
        given = dict(zip(wanted, positional, strict=False)) | named
        with around(*(given[each] for each in wanted)):
            return method(*positional, **named)

    setattr(owner, name, wrapped)
