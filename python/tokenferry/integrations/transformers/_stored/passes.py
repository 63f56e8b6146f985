"""Follows each forward pass: checks it against the restored KV, and records what it reads."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from tokenferry.errors import IntegrityError, InvalidArgument
from tokenferry.integrations.transformers._stored import hooks
from tokenferry.integrations.transformers._stored.conditions import (
    UNREPEATABLE,
    Conditions,
    Precision,
    Rotary,
    Weights,
    precision_of,
)
from tokenferry.integrations.transformers._stored.inputs import (
    Arguments,
    Inputs,
    main_input,
    odd_position,
    other_inputs,
)
from tokenferry.integrations.transformers._stored.live import LiveCache
from tokenferry.integrations.transformers._stored.sequence import Record
from tokenferry.integrations.transformers._stored.storage import Storage
from tokenferry.integrations.transformers._stored.support import refuse


@dataclass
class _Pass:
    module: nn.Module
    """The outermost one that was called."""
    end: int
    pieces: list[Any] = field(default_factory=list)


class WatchedCache(LiveCache, hooks.Watcher):
    def __init__(
        self, model: PreTrainedModel, max_tokens: int, chunk_tokens: int, trim: bool
    ) -> None:
        super().__init__(model, max_tokens, chunk_tokens, trim)
        self._model_ref = weakref.ref(model)
        self._inputs, self._weights = Inputs(model), Weights()
        self._rotary = Rotary(model.config.get_text_config(decoder=True))
        self._drops_cache = hasattr(model.config, "original_max_position_embeddings")
        # M-RoPE models keep the offset between index and position from one request to the next.
        self._offsets = [weakref.ref(m) for m in model.modules() if hasattr(m, "rope_deltas")]
        self._record = Record()
        self._storage: Storage | None = None
        self._precision: Precision | None = None  # Of the buffers and the store.
        self._autocast_in_passes = False  # Whether `restore` is called outside of the autocast.
        self._restore_precision: Precision | None = None
        self._pass: _Pass | None = None
        self._unfinished = False  # A pass has changed some layers and not the others.
        self._assisted = False
        self._own_numbering = False  # In the latest pass.
        self._due: set[int] = set()  # The layers that the model has not waited for.
        hooks.watch(model)

    def __bool__(self) -> bool:
        """Phi-3 drops a true cache that is short of its original length, even an empty one."""
        return not self._drops_cache or self._length > 0

    def activate_past_recording(self, **kwargs: Any) -> None:
        super().activate_past_recording(**kwargs)
        self._assisted = True

    @property
    def _model(self) -> PreTrainedModel:
        if (model := self._model_ref()) is None:
            raise InvalidArgument("StoredCache: the model that it was made for no longer exists")
        return model

    def _conditions(self, end: int, thorough: bool) -> Conditions:
        weights = self._weights.name(self._model, thorough)
        return Conditions(
            precision_of(self._model), weights, self._rotary.at(end), self._own_numbering
        )

    def _before(self, module: nn.Module, arguments: Arguments) -> Arguments:
        model = self._model
        if self._pass is None or module is self._pass.module or module is model:
            self._pass = None
            if module is not model and not any(module is own for own in model.modules()):
                raise InvalidArgument("StoredCache: it must be used with the model it was made for")
            if main_input(arguments) is None:
                refuse(model, "the pass has neither input_ids nor inputs_embeds")
            arguments = self._begin(module, arguments)
        if self._offsets and module is model.get_decoder():
            self._check_offset(arguments.get("position_ids"))
        if self._may_have_state() and module is model.get_decoder():
            arguments = self._read_to_last_bound(module, arguments)
        return arguments

    def _after(self, module: nn.Module, output: Any) -> Any:
        if (current := self._pass) is None:
            return None
        if current.pieces and output is not None and module is self._model.get_decoder():
            output, current.pieces = hooks.join([*current.pieces, output]), []
        if module is current.module:
            self._pass = None
            if output is not None:
                self._finish(current.end)
        return output

    def _begin(self, module: nn.Module, arguments: Arguments) -> Arguments:
        if self._unfinished:
            raise InvalidArgument("StoredCache: the last pass broke off; call restore or reset")
        self._own_numbering = self._inputs.own_numbering and arguments.get("position_ids") is None
        arguments = self._skip_held_tokens(module, arguments)
        given, start, record = main_input(arguments), self._length, self._record
        assert given is not None
        end = start + given.shape[1]
        self._check_room(len(given), end)
        new = self._inputs.tokens(self._model, arguments, record.prompt[start:end])
        tokens = record.tokens[:start] + new
        arguments = self._inputs.after_prefix(arguments, tokens, start)
        influences = self._inputs.influences(arguments, tokens, start)
        if resuming := bool(record.restored and not record.resumed):
            self._check_resume(new, influences)
            self._read_again_if_stale(module, arguments, end)
        self._admit(end, walked=resuming)
        record.tokens = tokens
        record.note(influences)
        if (media := self._inputs.media(new)) and not other_inputs(arguments):
            record.stop_at(start + media[0])  # Placeholders without their image.
        if start == 0 and not record.prompt:
            self._want_end_of(end)
        self._pass = _Pass(module, end)
        return arguments

    def _skip_held_tokens(self, module: nn.Module, arguments: Arguments) -> Arguments:
        """Assisted decoding starts with the whole sequence, whatever the cache holds."""
        assisted, self._assisted = self._assisted, False
        given, held = main_input(arguments), self._length
        assert given is not None
        end = given.shape[1]
        if not assisted or not 0 < held < end:
            return arguments
        positions = arguments.get("position_ids")
        tokens = self._inputs.tokens(self._model, arguments, self._record.prompt)
        same = tokens[:held] == self._record.tokens[:held]
        if not (same if positions is None else int(positions.min()) == 0):
            return arguments
        if (
            same
            and hooks.can_cut(module, arguments, end)
            and not hooks.asked(module, arguments, "output_hidden_states")
            and self._conditions(end, True) == self._record.conditions
        ):
            return hooks.cut(arguments, held, end, end)
        self._truncate(0)
        return arguments

    def _check_resume(self, new: list[int | None], influences: dict[str, int]) -> None:
        record, start = self._record, self._length
        if new[:start] == record.tokens[:start] and new[:start] != record.prompt[start:][:start]:
            self._refuse_resume(
                f"holds the first {start} tokens, but the pass has them again;"
                f" give it input_ids[:, {start}:]"
            )
        for name, first in influences.items():
            # These describe single tokens. Any other input may have changed the earlier ones too.
            own = name == "inputs_embeds" or new[0] is None or self._inputs.media(new[:1])
            reaches_back = first < start or (first == start and not own)
            if reaches_back and not any(at <= first for at in record.extra):
                self._refuse_resume(f"is of the tokens alone, but the pass also has {name}")

    def _read_again_if_stale(self, module: nn.Module, arguments: Arguments, end: int) -> None:
        """Autocast or an adapter may have been switched since the restore, which is then a miss."""
        record, now = self._record, self._conditions(end, thorough=True)
        held, tokens = record.conditions, record.tokens[:]
        if held is None or held == now:
            return
        if held.rotary != now.rotary or self._inputs.media(tokens) or record.extra:
            self._refuse_resume(held.change_to(now))
        self._truncate(0)
        ids = torch.tensor([tokens], device=self._model.device)
        again: Arguments = {name: value for name, value in arguments.items() if value is self}
        if self._inputs.own_numbering and not now.own_numbering:
            again["position_ids"] = torch.arange(len(tokens), device=ids.device)[None]
        if "logits_to_keep" in inspect.signature(module.forward).parameters:
            again["logits_to_keep"] = 1
        with torch.no_grad():
            module(input_ids=ids, use_cache=True, **again)

    def _refuse_resume(self, reason: str) -> NoReturn:
        self._truncate(0)
        raise InvalidArgument(f"StoredCache: the restored KV {reason}. The cache is now empty")

    def _admit(self, end: int, walked: bool = False) -> None:
        """Compares the state of the model with that in which the held KV was computed."""
        record, start = self._record, self._length
        now = self._conditions(end, not walked and (not record.resumed or end - start > 1))
        if (earlier := self._restore_precision) is not None:
            self._autocast_in_passes = earlier.autocast is None and bool(now.precision.autocast)
            self._restore_precision = None
        if start == 0:
            if self._precision not in (None, now.precision):
                self._close_store()
                self._free()
            record.conditions, self._precision = now, now.precision
        elif (held := record.conditions) is not None and held != now:
            if record.restored and not record.resumed:
                self._refuse_resume(held.change_to(now))
            if held.precision[:2] != now.precision[:2]:
                raise InvalidArgument(f"StoredCache: the KV {held.change_to(now)}; call restore")
            record.stop_at(start)
        if now.rotary == UNREPEATABLE or self._weights.dropout:
            record.stop_at(start)
        record.resumed = True

    def _check_offset(self, positions: Any) -> None:
        """On the positions that the decoder gets, which the outer model may have made."""
        record, start = self._record, self._length
        odd = None if positions is None else odd_position(positions, start)
        if start and start == record.restored:
            media = self._inputs.media(record.tokens[:start])
            if media and (odd != start or int(positions[..., 0].min()) <= media[0]):
                self._refuse_resume(
                    "has an image, which moves the later positions; pass position_ids, or give"
                    " generate all of the processor's output"
                )
            if not media and odd == start and not any(at <= start for at in record.extra):
                self._refuse_resume(f"ends at {start}, but position_ids or rope_deltas differ")
        if odd is not None:
            record.note({"position_ids or rope_deltas": odd})

    def _want_end_of(self, prompt_tokens: int) -> None:
        """The same prompt may come again, and an answer may come back in other tokens. A state
        cannot give back the last token, which the model must read."""
        self._bounds.wanted.add(self._bounds.floor(prompt_tokens - self._may_have_state()))

    def _read_to_last_bound(self, decoder: nn.Module, arguments: Arguments) -> Arguments:
        """A state exists only where a pass ends, so this runs all but the last piece of one."""
        assert self._pass is not None
        end, given = self._pass.end, main_input(arguments)
        earliest = max(self._length + 1, self._rotary.first(end))
        wanted = {*self._bounds.wanted, self._bounds.floor(end)}
        bounds = sorted(at for at in wanted if earliest <= at < end)
        if self._scans_from_zero and (first := self._length or min(bounds, default=end)) < end:
            # From there on a layer holds a state for each token of a piece.
            step = self._bounds.chunk_tokens
            bounds = [*range(self._bounds.floor(max(first, earliest) + step - 1), end, step)]
        if not bounds or given is None or given.shape[1] != end - self._length:
            return arguments
        if decoder.can_generate() or not hooks.can_cut(decoder, arguments, end):  # type: ignore[operator]
            return arguments
        for bound in bounds:
            piece = hooks.cut(arguments, self._length, bound, end)
            self._pass.pieces.append(decoder.forward(**piece))
            self._finish(bound)
        return hooks.cut(arguments, self._length, end, end)

    def _use(self, index: int, count: int) -> None:
        if index in self._due and self._storage is not None:
            self._storage.await_layer(index)
            self._install(index)
        if self._pass is not None:
            self._unfinished = True
        elif self._stateful or self._unfinished:
            raise InvalidArgument(
                "StoredCache: call the model itself, not its forward method or its layers, and"
                " call restore after a pass that broke off"
            )
        else:
            self._use_unwatched(index, count)

    def _use_unwatched(self, index: int, count: int) -> None:
        """The caller runs the layers itself, and answers for what they read."""
        end = self._attention[index].get_seq_length() + count
        if end > self._length:
            self._admit(end)
            self._record.tokens += [None] * (end - self._length)
            self._length = end
        if not self._due:
            self._await_load()

    def _install(self, index: int) -> None:
        self._due.discard(index)
        if index in self._states:
            self._states[index].install(self._stock.layers[index])

    def _finish(self, end: int) -> None:
        self._await_load()
        first = self._length == 0
        self._advance(end)
        if first and getattr(self._model, "_is_stateful", False) and not self._states:
            refuse(self._model, "it keeps a state outside of the cache")
        self._unfinished = False
        if self._storage is not None:
            self._storage.release_pages()

    def _await_load(self) -> None:
        """Before any output leaves the model, so that no token comes of damaged KV."""
        if self._storage is not None:
            try:
                self._storage.await_load()
            except IntegrityError:
                self._truncate(0)
                raise
        for index in [*self._due]:
            self._install(index)

    def _truncate(self, length: int) -> None:
        if length and self._unfinished and self._stateful:
            raise InvalidArgument("crop: the last pass broke off; call restore or reset")
        self._check_shorten(length)
        if self._storage is not None:
            if length == 0:
                self._storage.cancel_load()
                self._due.clear()
            elif self._due:
                self._await_load()
            if length < self._length:
                self._storage.await_saves()  # A save may still be reading what is now overwritten.
        self._shorten(length)
        self._record.shorten(length)
        self._pass, self._unfinished = None, False

    def _close_store(self) -> None:
        storage, self._storage = self._storage, None
        if storage is not None:
            storage.store.close()
