"""Finds the prompts in a log of OpenAI requests, and names their blocks."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tokenferry.planning.chat_prompts import Prompts
from tokenferry.planning.files import shown

_WRAPPERS = ("body", "request")
_POOLING = ("embeddings", "moderations", "score", "rerank", "pooling", "classify")


def is_request(entry: dict[str, Any]) -> bool:
    return any(key in entry for key in (*_WRAPPERS, "messages", "prompt", "input", "custom_id"))


class Log:
    def __init__(self, model: str | None, media_tokens: int) -> None:
        self.prompt_tokens = 0
        self._prompts, self._media_tokens = Prompts(model, media_tokens), media_tokens
        self._models: set[str] = set()
        self._left_out: Counter[str] = Counter()

    def blocks(self, entry: dict[str, Any], block_tokens: int) -> Iterator[list[bytes]]:
        """For each prompt of an entry, a name for each whole block."""
        url = str(entry.get("url", "")).rstrip("/").rpartition("/")[2]
        if url in _POOLING:
            self._left_out[f"to /{url}"] += 1
            return
        body = _body(entry)
        if body.get("prompt_embeds") is not None:
            self._left_out["with prompt_embeds, which are never cached"] += 1
            return
        if body.get("messages") is None and body.get("prompt") is None:
            raise ValueError(
                'a request must have "messages" or "prompt", as those to /v1/chat/completions and'
                f" /v1/completions do, got the keys {shown(list(body))}"
            )
        model, salt = str(body.get("model") or ""), body.get("cache_salt") or ""
        self._models.add(model)
        scope = json.dumps([model, salt]).encode()
        for tokens in self._prompts.of(body):
            self.prompt_tokens += len(tokens)
            starts = range(0, len(tokens) - block_tokens + 1, block_tokens)
            yield [
                hashlib.sha256(scope + tokens[at : at + block_tokens].tobytes()).digest()[:16]
                for at in starts
            ]

    def assumed(self) -> list[str]:
        notes = ["only prompts are saved; a server also saves its answers, which a next turn hits"]
        if media := self._prompts.media:
            notes.append(
                f"each of the {media:,} images or other media takes {self._media_tokens:,} tokens"
                " (--image-tokens), and equal URLs or data are the same item"
            )
        if len(self._models) > 1:
            notes.append(
                f"the {len(self._models):,} models that the requests name share the tokenizer and"
                " the pool but no KV, as adapters do"
            )
        return notes + [
            f"left out: {n:,} of the requests, {why}" for why, n in self._left_out.items()
        ]


def _body(entry: dict[str, Any]) -> dict[str, Any]:
    """A batch's line has it in `body`. Gateways also log it in `request`, or as text."""
    if "messages" in entry or "prompt" in entry:
        return _with_extra(entry)
    key = next((key for key in _WRAPPERS if key in entry), None)
    if key is None:
        if "response" in entry:
            raise ValueError("this is a batch's output, which has no prompts; give its input file")
        return entry
    body = entry[key]
    if isinstance(body, str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            raise ValueError(f"{key} is text that is not JSON: {shown(body)}") from None
    if not isinstance(body, dict):
        raise ValueError(f"{key} must be an object, got {shown(body)}")
    return _body(body)


def _with_extra(body: dict[str, Any]) -> dict[str, Any]:
    """A log of a client's arguments has what the client would merge into the body."""
    return body | extra if isinstance(extra := body.get("extra_body"), dict) else body
