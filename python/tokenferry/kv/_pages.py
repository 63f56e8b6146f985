"""Keeps a store pointed at the memory of its page tensors, which PyTorch may move."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from tokenferry import _native
from tokenferry._arguments import typed
from tokenferry.errors import InvalidArgument

Pages: TypeAlias = Sequence[torch.Tensor | Sequence[torch.Tensor]]
Layers: TypeAlias = list[list[torch.Tensor]]
Describe: TypeAlias = Callable[[str, Layers], Sequence[Sequence[object]]]

MOVED = "a page tensor got new memory before the transfer had ended; wait for it first"


class Snapshot:
    """The caller's tensors, and where their memory was when the engine was told of it."""

    def __init__(self, operation: str, pages: Pages) -> None:
        if not isinstance(pages, Sequence) or isinstance(pages, str | bytes):
            raise InvalidArgument(
                f"{operation}: pages must be a list with one entry a layer,"
                f" got {type(pages).__name__}"
            )
        self.given = [
            [
                _whole(operation, f"pages[{index}]", tensor)
                for tensor in (layer if isinstance(layer, tuple | list) else [layer])
            ]
            for index, layer in enumerate(pages)
        ]
        # An alias keeps the memory alive for transfers under way, even if the caller points its
        # own tensor elsewhere.
        self.aliases = [[tensor.detach() for tensor in layer] for layer in self.given]
        self._tensors = [tensor for layer in self.given for tensor in layer if _dense(tensor)]
        self._held = [
            (t, t.untyped_storage()) for layer in self.aliases for t in layer if _dense(t)
        ]
        self._views = [
            (index, tensor, base)
            for index, layer in enumerate(self.given)
            for tensor in layer
            if (base := tensor._base) is not None and _dense(tensor) and _dense(base)
        ]
        self._tensors += {id(base): base for _, _, base in self._views}.values()
        self._noted_ties = [_tie(view, base) for _, view, base in self._views]
        self._noted_addresses: list[object] = []
        self._noted_extents: list[tuple[int, int]] = []

    def note_addresses(self) -> "Snapshot":
        """Once the engine has accepted the tensors: some of those that it refuses have none."""
        self._noted_addresses, self._noted_extents = self._addresses(), self._extents()
        return self

    def freed(self) -> bool:
        """Whether a storage has given its memory up, as in `resize_` or `share_memory_`."""
        return self._extents() != self._noted_extents

    def moved(self) -> bool:
        """Also true if a tensor, or one that it is a view of, has taken another storage or another
        layout, as in `set_` or `tensor.data = ...`."""
        return self._addresses() != self._noted_addresses or self.freed()

    def refuse_stale_views(self, operation: str) -> None:
        """A view does not follow its base, and only the caller knows how to take it again."""
        for (index, view, base), noted in zip(self._views, self._noted_ties, strict=True):
            own, of_base = _tie(view, base)
            if own == noted[0] and of_base != noted[1]:
                raise InvalidArgument(
                    f"{operation}: pages[{index}] is a view of a tensor that has got new memory or"
                    " a new layout; take the views again, and pass them to rebind"
                )

    def _addresses(self) -> list[object]:
        return [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in self._tensors]

    def _extents(self) -> list[tuple[int, int]]:
        return [(alias.data_ptr(), storage.nbytes()) for alias, storage in self._held]


@dataclass(slots=True)
class Period:
    """The time until the pages next move or are rebound. Loads that start in it share it."""

    ended_by_move: bool = False


class PageBinding:
    """Ties an engine to the snapshot whose addresses it holds."""

    def __init__(self, native: _native.KVStore, snapshot: Snapshot, describe: Describe) -> None:
        self._native, self._describe = native, describe
        self._snapshot: Snapshot | None = snapshot.note_addresses()
        self._changing = threading.RLock()
        self.period = Period()

    def follow(self, operation: str) -> None:
        """Before a transfer starts: gives the engine the tensors' present memory, or refuses."""
        if self._snapshot is None or not self._snapshot.moved():
            return
        with self._changing:
            if (snapshot := self._snapshot) is None or not snapshot.moved():
                return
            snapshot.refuse_stale_views(operation)
            try:
                self.rebind(snapshot.given)
            except InvalidArgument as error:
                raise InvalidArgument(
                    f"{operation}: a page tensor has new memory, which the store cannot use:"
                    f" {str(error).removeprefix('rebind: ')}"
                ) from None

    def stop_if_moved(self) -> None:
        """Before a wait: fails the transfers that have not ended, and no longer can be right."""
        if self._snapshot is None or not self._snapshot.moved():
            return
        with self._changing:
            if self._snapshot is not None and self._snapshot.moved():
                self.period.ended_by_move = True
                self.period = Period()
                # Saves still read the right KV from memory that has not been freed.
                self._native.abort(MOVED, with_saves=self._snapshot.freed())

    def rebind(self, pages: Pages) -> None:
        with self._changing:
            self.stop_if_moved()
            snapshot = Snapshot("rebind", pages)
            self._native.rebind(self._describe("rebind", snapshot.aliases))
            self._snapshot, self.period = snapshot.note_addresses(), Period()

    def release(self) -> None:
        self._snapshot = None


def _dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _tie(view: torch.Tensor, base: torch.Tensor) -> tuple[object, ...]:
    """Where each lies, in terms that stay the same when a storage that they share is moved."""
    return tuple(
        (t.untyped_storage()._cdata, t.storage_offset(), t.stride(), t.dtype) for t in (view, base)
    )


def _whole(operation: str, name: str, value: object) -> torch.Tensor:
    """A tensor keeps its shape when its storage is shrunk."""
    tensor = typed(operation, name, value, torch.Tensor)
    if _dense(tensor) and tensor.numel():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
        if (held := tensor.untyped_storage().nbytes()) < needed:
            raise InvalidArgument(
                f"{operation}: {name} must have a storage of {needed} bytes or more, got {held}"
            )
    return tensor
