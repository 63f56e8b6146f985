"""A transformers cache whose tensors are also the pages of a KVStore."""

import inspect
import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from transformers import PreTrainedModel

from tokenferry._arguments import integer, size, typed
from tokenferry._closing import Closing
from tokenferry.errors import InvalidArgument
from tokenferry.integrations.transformers._stored.conditions import (
    UNREPEATABLE,
    Conditions,
    Weights,
)
from tokenferry.integrations.transformers._stored.passes import WatchedCache
from tokenferry.integrations.transformers._stored.sequence import Record
from tokenferry.integrations.transformers._stored.storage import Storage
from tokenferry.kv import Hit, Transfer
from tokenferry.kv._sequences import integers
from tokenferry.kv._store import _positioned


class StoredCache(WatchedCache, Closing):
    """The `past_key_values` of one sequence at a time, with earlier ones kept in host memory.

    Args:
        model: A decoder on one device. The cache follows its passes through forward hooks.
        max_tokens: The longest sequence, answer included. Its KV is allocated at first use.
        capacity: The size of the host pool, which is allocated at the first `save`.
        chunk_tokens: Context is saved and found in whole chunks of this length.
        pack: As in `KVStore`.
        seal: As in `KVStore`.
        disk: As in `KVStore`, like the next three. With a disk or remote tier, the model reads one
            token here, to show the shape of its KV.
        name: Names the weights, such as "name@revision". A disk or remote tier needs it, since
            what is saved there may meet other weights.
        cache: The socket of a cache server, as in `KVStore`. It counts as a tier for the above.
        trim_windows: A windowed layer holds and saves only its window, as in a stock cache. A
            restore then resumes only where a prompt or an answer ended, or at a prefix that has
            been shared before, and `crop` cannot go far back. A model with a state always does so.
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
        cache: str | os.PathLike[str] | None = None,
        trim_windows: bool = False,
    ) -> None:
        operation = "StoredCache"
        config = typed(operation, "model", model, PreTrainedModel).config
        for option, value in (("max_tokens", max_tokens), ("chunk_tokens", chunk_tokens)):
            if integer(operation, option, value) < 1:
                raise InvalidArgument(f"StoredCache: {option} must be positive, got {value}")
        tiered = disk is not None or remote is not None or cache is not None
        if tiered and name is None:
            raise InvalidArgument(
                "StoredCache: a disk or remote tier or a cache server needs name, for the weights"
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
            "cache": cache,
        }
        trim = typed(operation, "trim_windows", trim_windows, bool)
        super().__init__(model, max_tokens, chunk_tokens, trim)
        self._last_prompt: tuple[str, list[int]] = ("", [])
        self._reopens = tiered  # Another precision takes another store.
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
        `extra` are those of `KVStore.save`; pass `extra` for an image or another input beside the
        tokens. Without it, KV that depends on such an input is refused.
        """
        if self._length == 0:
            raise InvalidArgument("save: the model must have run with this cache, but it is empty")
        tokens, entries = _tokens("save", input_ids), _entries("save", extra)
        held = min([self._length, *(part.length for part in self._kv().values())])
        count = self._record.savable(tokens[:held], entries, self._bounds.chunk_tokens)
        self._await_load()
        assert self._record.conditions is not None
        return self._open().save(tokens[:count], tenant, _keyed(entries, self._record.conditions))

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
        tokens, entries = _tokens("restore", input_ids), _entries("restore", extra)
        if len(tokens) > self._max_tokens:
            raise InvalidArgument(
                f"restore: a sequence must fit max_tokens = {self._max_tokens},"
                f" got {len(tokens)} tokens"
            )
        conditions = self._conditions(len(tokens), thorough=True)
        precision = conditions.precision
        if self._autocast_in_passes and self._precision is not None and not precision.autocast:
            expected = precision._replace(autocast=self._precision.autocast)
            conditions = conditions._replace(precision=expected)
        if self._reopens and self._parts():
            self._open()
        storage = self._storage
        if storage is None or conditions.precision != self._precision:
            self._start(tokens, tenant, entries, None)
        else:
            storage.await_saves()
            sought = tokens[:-1] if self._states else tokens
            with storage.store.lookup(
                sought, tenant=tenant, extra=_keyed(entries, conditions)
            ) as hit:
                self._start(tokens, tenant, entries, hit)
                if conditions.rotary != UNREPEATABLE:
                    self._load(storage, hit, conditions)
        self._restore_precision = precision
        return self._length

    def as_argument(self, model: PreTrainedModel) -> dict[str, Any]:
        """For `model(ids, **cache.as_argument(model))`, since transformers has renamed it."""
        known = inspect.signature(model.forward).parameters
        return {"cache" if "cache" in known else "past_key_values": self}

    def reset(self) -> None:
        """Empties the cache. What has been saved stays in the pool."""
        self._truncate(0)
        self._bounds.wanted.clear()
        self._bounds.recording = self._assisted = False
        self._new_states()
        self._record, self._restore_precision = Record(), None
        for module in self._offsets:
            module().rope_deltas = None  # type: ignore[union-attr]

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number drops that many tokens from the end; a positive one keeps that many.

        It refuses to go back past what a state or a trimmed window allows.
        """
        held, count = self._length, int(tokens_to_remove)
        self._truncate(min(count, held) if count > 0 else max(0, held + count))

    def flush(self) -> bool:
        """Waits for every save so far, and makes them durable in the lower tiers, as in `KVStore`.
        False if a tier has lost a chunk, or failed to take one, since the last call."""
        if self._storage is None:
            return True
        self._storage.await_saves()
        return self._storage.store.flush()

    def stats(self) -> dict[str, int]:
        """Those of the store; empty before the first `save`."""
        return {} if self._storage is None else self._storage.store.stats()

    def close(self) -> None:
        """Frees the pool, once the lower tiers have all that was saved."""
        self._reopens = False
        try:
            if self._due:
                self._truncate(0)
        finally:
            self._close_store()

    def _start(
        self, tokens: list[int], tenant: str, extra: dict[int, bytes], hit: Hit | None
    ) -> None:
        """Begins a sequence, and chooses the bounds at which to keep its windows and states."""
        self.reset()
        self._record = Record(prompt=tokens, extra=extra)
        self._want_end_of(len(tokens))
        last, self._last_prompt = self._last_prompt, (tenant, tokens)
        if hit is None or self._storage is None or self._storage.any_prefix:
            return
        if self._storage.has_full_layers:
            self._bounds.wanted.add(hit.shared_tokens)
        elif last[0] == tenant:  # The store has no chunks that would show a shared prefix.
            shared = sum(takewhile(bool, map(eq, last[1], tokens)))
            self._bounds.wanted.add(self._bounds.floor(shared))

    def _load(self, storage: Storage, hit: Hit, conditions: Conditions) -> None:
        record, chunk_tokens = self._record, self._bounds.chunk_tokens
        tokens, media = record.prompt, self._inputs.media(record.prompt)
        every = range(chunk_tokens, hit.tokens + 1, chunk_tokens)
        for stop in reversed(every if storage.any_prefix else hit.stops):
            length = min(stop, len(tokens) - 1)
            # The model would read a shorter sequence with other frequencies.
            if length < self._rotary.first(len(tokens)):
                return
            if self._inputs.can_resume(media, record.extra, length, bool(self._offsets)):
                try:
                    storage.load(hit, stop, length)
                except BaseException:
                    self._truncate(0)
                    raise
                self._length = record.restored = length
                record.tokens, record.conditions = [*tokens[:length]], conditions
                self._due = {index for index, _ in self._parts()}
                return

    def _open_for(self, model: PreTrainedModel) -> None:
        with torch.no_grad():
            model(
                torch.zeros(1, 1, dtype=torch.long, device=model.device), **self.as_argument(model)
            )
        self.reset()
        self._weights = Weights()  # They may be loaded yet.
        self._open()

    def _open(self) -> Storage:
        # Only a forward pass shows what shapes a model caches.
        if self._storage is None:
            self._storage = Storage(self._parts(), self._options)
        return self._storage


def _tokens(operation: str, input_ids: torch.Tensor | Sequence[int]) -> list[int]:
    if isinstance(input_ids, torch.Tensor) and input_ids.ndim == 2 and len(input_ids) == 1:
        input_ids = input_ids[0]
    tokens = integers(operation, "input_ids", input_ids)
    return list(tokens if isinstance(tokens, list) else tokens.tolist())


def _entries(operation: str, extra: bytes | Mapping[int, bytes]) -> dict[int, bytes]:
    return {at: value for at, value in _positioned(operation, extra).items() if value}


def _keyed(extra: dict[int, bytes], conditions: Conditions) -> dict[int, bytes]:
    return extra | {0: conditions.key() + extra.get(0, b"")}
