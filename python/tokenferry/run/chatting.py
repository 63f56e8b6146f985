"""A conversation about a context, in which the model reads no token twice if it can help it."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from tokenferry import _native
from tokenferry.errors import Error, IntegrityError, InvalidArgument
from tokenferry.experts._ranks import position
from tokenferry.integrations.transformers import StoredCache
from tokenferry.run import prompting
from tokenferry.run.loading import Job, Reader, end_tokens, next_token, serving, weights_name

_CHUNK_TOKENS = 128
_CHAT_TOKENS = 8192
_SPARE_CAPACITY = 256 * 2**20  # For recurrent states, which do not grow with the tokens.


@dataclass(frozen=True)
class Disk:
    folder: Path
    capacity: str | None
    key_file: Path | None


@dataclass(frozen=True)
class Turn:
    answer: str
    prompt_tokens: int
    """The whole conversation, up to this answer."""
    read_tokens: int
    """Those that the model has read since the last answer. It had or restored the others' KV."""
    new_tokens: int
    cut_off: bool


@contextmanager
def start(
    job: Job, disk: Disk | None, device: torch.device, step: Callable[[str], None]
) -> Iterator["Chat | None"]:
    """Collective. Rank 0 gets a chat that has read the context, and the others serve it."""
    if position(None)[0] > 0:
        with serving(job, device, step):
            yield None
        return
    reader = Reader(job)
    asked = "?" if job.prompt is None else job.prompt
    context, question = prompting.tokenize(reader.tokenizer, reader.context, asked)
    known = len(context + question)
    room = min(reader.limit, job.max_tokens or known + max(_CHAT_TOKENS, job.max_new_tokens))
    _check_fit(known, room)
    tier: dict[str, Any] = {}
    if disk is not None:
        tier = {"disk": disk.folder, "disk_capacity": disk.capacity, "name": weights_name(job)}
        tier["key_file"] = disk.key_file or _own_key_file()

    with serving(job, device, step) as (model, _):
        if disk is not None and weights_name(job) != tier["name"]:
            raise Error(f"--disk: {job.model} changed while it was loading. Run the command again")
        capacity = int(_token_bytes(model) * room * 1.1) + _SPARE_CAPACITY
        with StoredCache(
            model, max_tokens=room, capacity=capacity, chunk_tokens=_CHUNK_TOKENS, **tier
        ) as cache:
            chat = Chat(model, cache, reader, room, job.max_new_tokens)
            if reader.context:
                step(f"Reading or restoring {len(context):,} tokens")
                chat.read_context(context)
                _flush(cache)  # Now, since a chat often ends with Ctrl-C.
            yield chat
            _flush(cache)


class Chat:
    def __init__(
        self, model: Any, cache: StoredCache, reader: Reader, room: int, max_new_tokens: int
    ) -> None:
        self._model, self._cache, self._reader = model, cache, reader
        self._room, self._max_new_tokens = room, max_new_tokens
        self._turns: list[tuple[str, str]] = []
        self._held: list[int] = []  # The tokens whose KV is in the cache.
        self._read = 0

    @torch.inference_mode()
    def read_context(self, tokens: list[int]) -> None:
        self._advance_to(tokens)
        self._cache.save(tokens)

    @torch.inference_mode()
    def ask(self, question: str, show: Callable[[str], None]) -> Turn:
        """`show` gets the answer piece by piece."""
        tokenizer = self._reader.tokenizer
        context, rest = prompting.tokenize(tokenizer, self._reader.context, question, self._turns)
        tokens = context + rest
        _check_fit(len(tokens), self._room)
        most, ends = min(self._max_new_tokens, self._room - len(tokens)), end_tokens(self._model)
        streamer = _Streamer(tokenizer, show)
        new = [self._advance_to(tokens)]
        streamer.put(torch.tensor(new))
        while new[-1] not in ends and len(new) < most:
            self._held.append(new[-1])
            new.append(next_token(self._model, self._cache, new[-1:]))
            streamer.put(torch.tensor(new[-1:]))
        streamer.end()
        self._cache.save(self._held)

        answer = tokenizer.decode(new, skip_special_tokens=True).strip()
        self._turns.append((question, answer))
        read, self._read = self._read, 0
        return Turn(answer, len(tokens), read, len(new), cut_off=new[-1] not in ends)

    def _advance_to(self, tokens: list[int]) -> int:
        """Returns the token that follows. A template may rewrite an earlier answer, and a tokenizer
        may split it otherwise than the model did; then the cache goes back to what was saved."""
        held = len(self._held)
        if not 0 < held < len(tokens) or tokens[:held] != self._held:
            held = self._cache.restore(tokens)
        while True:
            try:
                following = next_token(self._model, self._cache, tokens[held:])
                break
            except IntegrityError:  # The store has dropped the damaged chunks.
                failed, held = held, self._cache.restore(tokens)
                if held >= failed:
                    raise
        self._held, self._read = [*tokens], self._read + len(tokens) - held
        return following


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)


def _flush(cache: StoredCache) -> None:
    if not cache.flush():
        warnings.warn("--disk: some KV was lost, so the next run will read it again", stacklevel=1)


def _check_fit(tokens: int, room: int) -> None:
    if tokens >= room:
        raise InvalidArgument(
            f"the conversation has {tokens} tokens, which leaves no room for an answer: the model"
            f" and --max-tokens allow {room}"
        )


@torch.inference_mode()
def _token_bytes(model: Any) -> int:
    with StoredCache(model, max_tokens=1) as probe:
        next_token(model, probe, [0])
        held = (getattr(layer, name, None) for layer in probe.layers for name in ("keys", "values"))
        return sum(tensor.nbytes for tensor in held if tensor is not None)


def _own_key_file() -> Path:
    """Apart from the KV, so that a copy of that folder opens nothing."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "tokenferry"
    file = folder / "run.keys"
    if not file.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _native.generate_key_file(os.fsencode(file))
    return file
