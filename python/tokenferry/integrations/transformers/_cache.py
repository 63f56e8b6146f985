"""A transformers cache whose tensors are also the pages of a KVStore."""

import inspect
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from tokenferry._arguments import integer, size, typed
from tokenferry._closing import Closing
from tokenferry.errors import IntegrityError, InvalidArgument
from tokenferry.kv import KVStore, Transfer
from tokenferry.kv._sequences import integers


class _Layer(CacheLayerMixin):
    """Keys and values in buffers that never move. A windowed layer keeps all of its tokens too, so
    that any prefix can be restored; the model's mask applies the window."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, index: int, max_tokens: int, page_tokens: int) -> None:
        super().__init__()
        self.index = index
        self.max_tokens = max_tokens
        self.page_tokens = page_tokens
        self.buffers: list[torch.Tensor] = []
        self.length = 0
        self.await_restore: Callable[[int], None] | None = None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        room = -(-self.max_tokens // self.page_tokens) * self.page_tokens
        with torch.inference_mode(False):  # So that they can be written in any mode.
            self.buffers = [
                torch.empty(1, s.shape[1], room, s.shape[3], dtype=s.dtype, device=s.device)
                for s in (key_states, value_states)
            ]
        self.is_initialized = True

    def pages(self) -> list[torch.Tensor]:
        """[pages, heads, page_tokens, head size] views of the buffers."""
        return [b[0].unflatten(1, (-1, self.page_tokens)).transpose(0, 1) for b in self.buffers]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if key_states.shape[0] != 1:
            raise InvalidArgument(f"StoredCache: the batch size must be 1, got {len(key_states)}")
        end = self.length + key_states.shape[2]
        if end > self.max_tokens:
            raise InvalidArgument(
                f"StoredCache: a sequence must fit max_tokens = {self.max_tokens}, got {end} tokens"
            )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if self.await_restore is not None:
            self.await_restore(self.index)
            self.await_restore = None
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:, :, self.length : end] = states.detach()
        return self.resize(end)

    def resize(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.length = length
        self.keys, self.values = keys, values = [b[:, :, :length] for b in self.buffers]
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.max_tokens


class StoredCache(Cache, Closing):
    """The `past_key_values` of one sequence at a time, with earlier ones kept in host memory.

    Args:
        model: Its attention layers must be full or windowed, and on one device.
        max_tokens: The longest sequence, answer included. Its KV is allocated at first use.
        capacity: The size of the host pool, which is allocated at the first `save`.
        chunk_tokens: Context is saved and found in whole chunks of this length.
        pack: As in `KVStore`.
        seal: As in `KVStore`.
        disk: As in `KVStore`, like the next three. With a disk or remote tier, the model reads one
            token here, to show the shape of its KV.
        name: Names the weights, such as "name@revision". A disk or remote tier needs it, since
            what is saved there may meet other weights.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        max_tokens: int,
        capacity: int | str = "4GiB",
        chunk_tokens: int = 256,
        pack: bool = True,
        seal: bool = True,
        disk: str | os.PathLike[str] | None = None,
        disk_capacity: int | str | None = None,
        remote: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
        name: str | None = None,
    ) -> None:
        operation = "StoredCache"
        config = typed(operation, "model", model, PreTrainedModel).config
        for option, value in (("max_tokens", max_tokens), ("chunk_tokens", chunk_tokens)):
            if integer(operation, option, value) < 1:
                raise InvalidArgument(f"StoredCache: {option} must be positive, got {value}")
        tiered = disk is not None or remote is not None
        if tiered and name is None:
            raise InvalidArgument("StoredCache: a disk or remote tier needs name, for the weights")
        kinds = [type(layer) for layer in DynamicCache(config=config).layers]
        others = {kind.__name__ for kind in kinds} - {
            DynamicLayer.__name__,
            DynamicSlidingWindowLayer.__name__,
        }
        if config.is_encoder_decoder or others or not kinds:
            raise InvalidArgument(
                "StoredCache: the model must be a decoder with only full or windowed attention,"
                f" got {type(model).__name__} with {sorted(others) or 'an encoder'}"
            )
        self._options: dict[str, Any] = {
            "model": name or config.name_or_path or type(model).__name__,
            "capacity": size(operation, "capacity", capacity),
            "chunk_tokens": chunk_tokens,
            "pack": typed(operation, "pack", pack, bool),
            "seal": typed(operation, "seal", seal, bool),
            "disk": disk,
            "disk_capacity": disk_capacity,
            "remote": remote,
            "key_file": key_file,
            "short_loads_pass": True,
        }
        self._page_tokens = math.gcd(chunk_tokens, 64)
        self._max_tokens = max_tokens
        self._layers = [_Layer(i, max_tokens, self._page_tokens) for i in range(len(kinds))]
        self._store: KVStore | None = None
        self._load: Transfer | None = None
        self._saves: list[Transfer] = []
        super().__init__(layers=[*self._layers])
        if tiered:
            self._open_for(model)

    def save(
        self,
        input_ids: torch.Tensor | Sequence[int],
        *,
        tenant: str = "default",
        extra: bytes | Mapping[int, bytes] = b"",
    ) -> Transfer:
        """Saves, in the background, as much of `input_ids` as the cache holds now.

        `input_ids` must be the tokens that the model has read, or begin like them. `tenant` and
        `extra` are those of `KVStore.save`; pass `extra` for an adapter or an image.
        """
        held = min(layer.length for layer in self._layers)
        if held == 0:
            raise InvalidArgument("save: the model must have run with this cache, but it is empty")
        tokens = _tokens("save", input_ids)[:held]
        self._await_layer(len(self._layers) - 1)
        self._saves.append(self._open().save(tokens, self._page_ids(), tenant=tenant, extra=extra))
        return self._saves[-1]

    def restore(
        self,
        input_ids: torch.Tensor | Sequence[int],
        *,
        tenant: str = "default",
        extra: bytes | Mapping[int, bytes] = b"",
    ) -> int:
        """Empties the cache, starts to restore the longest saved prefix, and returns its length.

        The last token is always left for the model to read. Give `generate` all of `input_ids`, and
        a forward pass only the rest; each layer waits for its own KV alone. If a record fails its
        check, that pass raises `IntegrityError` and empties the cache: restore again.
        """
        tokens = _tokens("restore", input_ids)
        if len(tokens) > self._max_tokens:
            raise InvalidArgument(
                f"restore: a sequence must fit max_tokens = {self._max_tokens},"
                f" got {len(tokens)} tokens"
            )
        if self._store is None:
            self.reset()
            return 0
        self._await_saves()
        with self._store.lookup(tokens, tenant=tenant, extra=extra) as hit:
            self.reset()
            length = min(hit.tokens, len(tokens) - 1)
            if length <= 0:
                return 0
            self._load = self._store.load(hit, self._page_ids())
        for layer in self._layers:
            layer.resize(length)
            layer.await_restore = partial(StoredCache._await_layer, weakref.proxy(self))
        return length

    def as_argument(self, model: PreTrainedModel) -> dict[str, Any]:
        """For `model(ids, **cache.as_argument(model))`, since transformers has renamed it."""
        known = inspect.signature(model.forward).parameters
        return {"cache" if "cache" in known else "past_key_values": self}

    def reset(self) -> None:
        """Empties the cache. What has been saved stays in the pool."""
        if self._load is not None:
            self._load.cancel()
        self._load = None
        self._shorten(0)

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number drops that many tokens from the end; a positive one keeps that many."""
        held = self.get_seq_length()
        self._shorten(max(0, tokens_to_remove if tokens_to_remove > 0 else held + tokens_to_remove))

    def stats(self) -> dict[str, int]:
        """Those of the store; empty before the first `save`."""
        return {} if self._store is None else self._store.stats()

    def close(self) -> None:
        """Frees the pool, once the lower tiers have all that was saved."""
        store, self._store, self._saves = self._store, None, []
        if store is not None:
            store.close()

    def _one_sequence(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument("StoredCache: the batch size must be 1, so beams are not possible")

    reorder_cache = batch_repeat_interleave = batch_select_indices = _one_sequence

    def _await_layer(self, index: int) -> None:
        """The last layer waits for the whole load, so that no token comes of damaged KV."""
        if self._load is None:
            return
        self._load.wait_layer(index)
        if index == len(self._layers) - 1:
            try:
                self._load.wait()
            except IntegrityError:
                self.reset()
                raise

    def _await_saves(self) -> None:
        while self._saves:
            try:
                self._saves[-1].wait()
            finally:
                if self._saves[-1].done():  # After Ctrl-C it is still reading the buffers.
                    self._saves.pop()

    def _shorten(self, length: int) -> None:
        if length < max(layer.length for layer in self._layers):
            self._await_saves()  # A save may still be reading what will now be overwritten.
        for layer in self._layers:
            if layer.is_initialized:
                layer.resize(min(length, layer.length))
            if self._load is None:
                layer.await_restore = None

    def _page_ids(self) -> torch.Tensor:
        return torch.arange(self._max_tokens // self._page_tokens, dtype=torch.int32, device="cpu")

    def _open_for(self, model: PreTrainedModel) -> None:
        with torch.no_grad():
            model(
                torch.zeros(1, 1, dtype=torch.long, device=model.device), **self.as_argument(model)
            )
        self.reset()
        self._open()

    def _open(self) -> KVStore:
        # Only a forward pass shows what shapes a model caches.
        if self._store is None:
            pages = [layer.pages() for layer in self._layers]
            self._store = KVStore(pages, page_tokens=self._page_tokens, **self._options)
        return self._store


def _tokens(operation: str, input_ids: torch.Tensor | Sequence[int]) -> Any:
    if isinstance(input_ids, torch.Tensor) and input_ids.ndim == 2 and len(input_ids) == 1:
        input_ids = input_ids[0]
    return integers(operation, "input_ids", input_ids)
