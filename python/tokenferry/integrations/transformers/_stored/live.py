"""The cache that the model sees: one sequence's KV and states on the device."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel, cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.transformers._stored.parts import (
    Bounds,
    Part,
    Rows,
    State,
    Window,
    states_of,
)
from tokenferry.integrations.transformers._stored.support import (
    Holds,
    layers_of,
    refuse,
    scans_from_zero,
)


class AttentionLayer(CacheLayerMixin):
    """Shows the model what a stock layer would, whether it holds all tokens or only a window."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, window: int | None, trim: bool, max_tokens: int, bounds: Bounds) -> None:
        self.window, self.is_sliding = window, window is not None
        self._trim, self._max_tokens, self._bounds = trim, max_tokens, bounds
        self.part: Rows | Window | None = None

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        return None if self.part is None else self.part.held()[0]

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return None if self.part is None else self.part.held()[1]

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.get_seq_length() > 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        like = (key_states, value_states)
        if self._trim and self.window is not None:
            self.part = Window(like, self.window, self._bounds)
        else:
            self.part = Rows(like, self._max_tokens, math.gcd(self._bounds.chunk_tokens, 64))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.part is None:
            self.lazy_initialization(key_states, value_states)
        assert self.part is not None
        new, count = (key_states, value_states), key_states.shape[-2]
        visible = self.get_mask_sizes(count)[0]
        keys, values = (
            torch.cat([held[..., -visible:-count, :], states], -2)
            if states.requires_grad
            else held[..., -visible:, :]
            for held, states in zip(self.part.append(new), new, strict=True)
        )
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        hidden = 0 if self.window is None else max(0, length - self.window + 1)
        return length - hidden + query_length, hidden

    def get_seq_length(self) -> int:
        return 0 if self.part is None else self.part.length

    def get_max_length(self) -> int:
        return self._max_tokens


def _of_states(name: str, layer_position: int) -> Callable[..., Any]:
    """The stock method `name`, on the stock layers that hold the states, once they have arrived."""

    def method(self: "LiveCache", *args: Any, **kwargs: Any) -> Any:
        given = args[layer_position] if len(args) > layer_position else kwargs.get("layer_idx")
        self._use(len(self.layers) - 1 if given is None else given, 0)
        return getattr(self._stock, name)(*args, **kwargs)

    return method


class LiveCache(Cache):
    """KV is in buffers of our own. States are in stock layers, since models change them in place,
    and are copied at chunk bounds."""

    is_compileable = False
    is_croppable = True

    def __init__(
        self, model: PreTrainedModel, max_tokens: int, chunk_tokens: int, trim: bool
    ) -> None:
        self._holds = layers_of(model, max_tokens)
        self._scans_from_zero = scans_from_zero(model)
        self._model_name = type(model).__name__
        self._max_tokens, self._bounds = max_tokens, Bounds(chunk_tokens)
        # A state allows few resume points, so there is no use in keeping more than their windows.
        self._trim = trim or any(h.states or (h.compressed and h.window) for h in self._holds)
        self._length = 0  # As of the last whole pass.
        self._recorded_from = self._recorded_states = 0
        super().__init__(layers=[])
        self._free()

    def _use(self, index: int, count: int) -> None:
        """Called before the model reads or writes a layer. `count` is of the KV that it adds."""
        raise NotImplementedError

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if len(self.layers) != len(self._holds):
            refuse(self._model_name, "it adds layers to the cache as it runs")
        if (layer := self._attention.get(layer_idx)) is None:
            refuse(self._model_name, f"its configuration gives layer {layer_idx} no KV")
        self._check_room(len(key_states), layer.get_seq_length() + key_states.shape[-2])
        self._use(layer_idx, key_states.shape[-2])
        return layer.update(key_states, value_states)

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """The stock layer writes into our buffer, since it finds room enough there."""
        self._use(layer_idx, 0)
        chunk_tokens = self._bounds.chunk_tokens
        if chunk_tokens % group_size:
            raise InvalidArgument(
                f"StoredCache: chunk_tokens must be a multiple of the {group_size} tokens that"
                f" {self._model_name} compresses into one, got {chunk_tokens}"
            )
        if (rows := self._compressed.get((layer_idx, name))) is None:
            rows = Rows([states], self._max_tokens, chunk_tokens, group_size)
            self._compressed[layer_idx, name] = rows
        room = rows.buffers[0][:, : -(-(self._length + query_length) // group_size)]
        room[:, -(-self._length // group_size) :] = 0  # Masked rows must still be finite.
        layer = self._stock.layers[layer_idx]
        # With gradients it gets a copy, which keeps the graph out of the buffer.
        layer.compressed_states[name] = room.clone() if states.requires_grad else room
        held: torch.Tensor = layer.update_compressed_states(
            states, attention_mask, query_length, group_size, name, *args, **kwargs
        )
        if states.requires_grad:
            room.copy_(held.detach())
        return held

    get_compression_tail = _of_states("get_compression_tail", 0)
    get_conv_state = _of_states("get_conv_state", 0)
    _recurrent_state = _of_states("get_recurrent_state", 0)
    has_previous_state = _of_states("has_previous_state", 0)
    increase_count = _of_states("increase_count", 0)
    update_conv_state = _of_states("update_conv_state", 1)
    update_recurrent_state = _of_states("update_recurrent_state", 1)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        state: torch.Tensor | None = self._recurrent_state(layer_idx, state_idx)
        # Mamba-1 changes it in place, before the stock layer has recorded it for `crop`.
        return state.clone() if state is not None and self._scans_from_zero else state

    def is_recording_past(self, layer_idx: int) -> bool:
        return self._bounds.recording

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """The model reads that many of a pass's last tokens one by one."""
        if self._scans_from_zero and self._length:
            return self._max_tokens
        return self._recorded_states if self._bounds.recording else 0

    def activate_past_recording(self, **kwargs: Any) -> None:
        if not self._bounds.recording:
            self._bounds.recording, self._recorded_from = True, self._length
        self._recorded_states = kwargs.get("recurrent_states_to_keep", 0)
        for index in self._stateful:
            self._stock.layers[index].activate_past_recording(**kwargs)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self._attention.get(layer_idx)
        return self._length if layer is None or layer.part is None else layer.part.length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._max_tokens

    @property
    def is_initialized(self) -> bool:
        """Some models take this to mean that the prompt has been read."""
        return self.get_seq_length() > 0

    def _one_sequence(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument("StoredCache: the batch size must be 1, so beams are not possible")

    reorder_cache = batch_repeat_interleave = batch_select_indices = _one_sequence

    def _check_room(self, batch: int, end: int) -> None:
        if batch != 1:
            raise InvalidArgument(f"StoredCache: the batch size must be 1, got {batch}")
        if end > self._max_tokens:
            raise InvalidArgument(
                f"StoredCache: a sequence must fit max_tokens = {self._max_tokens},"
                f" got {end} tokens"
            )

    def _kv(self) -> dict[int, Rows | Window]:
        return {i: layer.part for i, layer in self._attention.items() if layer.part is not None}

    def _parts(self) -> list[tuple[int, Part]]:
        """Each with the model's layer, in their order. Only a forward pass shows what there is."""
        compressed = [(index, rows) for (index, _), rows in self._compressed.items()]
        parts: list[tuple[int, Part]] = [*self._states.items(), *compressed, *self._kv().items()]
        return sorted(parts, key=lambda entry: entry[0])

    def _may_have_state(self) -> bool:
        return bool(self._states) or (bool(self._stateful) and not self._kv())

    def _advance(self, end: int) -> None:
        """After the model has read up to `end`."""
        for index, part in self._kv().items():
            if part.length != end:
                refuse(self._model_name, f"layer {index} does not hold one key for each token")
        stock, bounds = self._stock.layers, self._bounds
        if self._length == 0:
            for index in self._stateful:
                if index not in self._states and states_of(stock[index]):
                    self._states[index] = State(stock[index], bounds.chunk_tokens)
            if not self._parts():
                refuse(self._model_name, "it did not use the cache")
        self._length = end
        if end == bounds.floor(end):
            for index, state in self._states.items():
                state.copy_from(stock[index], end)
            self._drop_old_states()

    def _drop_old_states(self) -> None:
        settled = self._recorded_from if self._bounds.recording else self._length
        for state in self._states.values():
            for position in sorted(at for at in state.copies if at <= settled)[:-1]:
                if position not in self._bounds.wanted:
                    del state.copies[position]

    def _check_shorten(self, length: int) -> None:
        if length == 0:
            return
        if not all(part.can_shorten(length) for part in self._kv().values()):
            raise InvalidArgument(
                f"crop: the windowed layers no longer hold the window before token {length};"
                " call restore"
            )
        if self._states and length < self._length:
            reach = self._length - self._recorded_from if self._bounds.recording else 0
            stock = self._stock.layers
            if any(kind == "recurrent" for i in self._states for kind, _ in states_of(stock[i])):
                reach = min(reach, self._recorded_states)
            if self._length - length > reach:
                raise InvalidArgument(
                    f"crop: the state of {self._model_name} cannot go back from token"
                    f" {self._length} to {length}; call restore"
                )

    def _shorten(self, length: int) -> None:
        if length == 0:
            self._new_states()
        elif self._bounds.recording:
            for index in self._states:
                self._stock.layers[index].crop(length - self._length)
        for part in (*self._kv().values(), *self._states.values()):
            part.shorten(length)
        self._length = self._recorded_from = length
        self._drop_old_states()

    def _free(self) -> None:
        """Forgets the shapes and types, which the next pass shows anew."""
        self._attention = {
            index: AttentionLayer(holds.window, self._trim, self._max_tokens, self._bounds)
            for index, holds in enumerate(self._holds)
            if holds.kv
        }
        self._compressed: dict[tuple[int, str], Rows] = {}
        self._states: dict[int, State] = {}
        self._stateful = [i for i, h in enumerate(self._holds) if h.states or h.compressed]
        self._new_states()

    def _new_states(self) -> None:
        self._stock: Any = Cache(layers=[_stock_layer(holds) for holds in self._holds])
        self.layers = [self._attention.get(i, own) for i, own in enumerate(self._stock.layers)]
        if self._bounds.recording:
            LiveCache.activate_past_recording(self, recurrent_states_to_keep=self._recorded_states)


def _stock_layer(holds: Holds) -> Any:
    if holds.states:
        return cache_utils.LinearAttentionLayer(number_of_states=holds.states)
    if holds.compressed:
        return cache_utils.DynamicCompressedLayer()
    return cache_utils.DynamicLayer() if holds.kv else cache_utils.DummyLayer()
