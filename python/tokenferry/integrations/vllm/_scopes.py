"""What decides a request's KV besides its tokens: its adapter, its media and its salt."""

import json
from collections import defaultdict
from typing import Any

from tokenferry.integrations._weights import Adapters


class Scopes:
    def __init__(self, media_hashed: bool = True) -> None:
        self._media_hashed = media_hashed
        self._adapters = Adapters()

    def extra(self, request: Any) -> dict[int, bytes] | None:
        """The store's `extra`, or None where no key would be safe."""
        # Tokens do not stand for embeddings, and a streaming session rewrites its own.
        if request.prompt_embeds is not None or request.resumable:
            return None
        if request.mm_features and not self._media_hashed:
            return None
        facts: defaultdict[int, list[object]] = defaultdict(list)
        if request.cache_salt:
            facts[0].append(["salt", request.cache_salt])
        if (lora := request.lora_request) is not None:
            if (adapter := self._adapters.name(lora.lora_int_id, lora.lora_path)) is None:
                return None
            facts[0].append(["adapter", adapter])
        for feature in request.mm_features:
            place = feature.mm_position
            facts[place.offset].append(["media", feature.identifier, place.length])
        return {position: json.dumps(listed).encode() for position, listed in facts.items()}
