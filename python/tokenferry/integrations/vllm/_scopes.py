"""What decides a request's KV besides its tokens: its adapter, its media and its salt."""

import json
import secrets
from collections import defaultdict
from pathlib import Path
from typing import Any

from tokenferry.integrations.vllm._fingerprint import fingerprint, weight_files
from tokenferry.integrations.vllm._identity import cached_folder

_ADAPTER_CONFIG = "adapter_config.json"


class Scopes:
    def __init__(self, media_hashed: bool = True) -> None:
        self._media_hashed = media_hashed
        self._adapters: dict[int, tuple[object, str]] = {}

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
        if request.lora_request is not None:
            if (adapter := self._adapter(request.lora_request)) is None:
                return None
            facts[0].append(["adapter", adapter])
        for feature in request.mm_features:
            place = feature.mm_position
            facts[place.offset].append(["media", feature.identifier, place.length])
        return {position: json.dumps(listed).encode() for position, listed in facts.items()}

    def _adapter(self, adapter: Any) -> str | None:
        """By content: a name and a path can come back with other weights."""
        path = Path(adapter.lora_path).expanduser()
        try:
            folder = path if path.is_dir() else cached_folder(adapter.lora_path, _ADAPTER_CONFIG)
            if folder is None:
                return None
            files = [folder / _ADAPTER_CONFIG, *weight_files(folder)]
            stamp = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
            known = self._adapters.get(adapter.lora_int_id)
            if known is None:
                known = stamp, fingerprint(files)
            elif known[0] != stamp:
                # The workers may have the old weights or the new, so share this KV with nobody.
                known = stamp, secrets.token_hex()
        except OSError:
            return None
        self._adapters[adapter.lora_int_id] = known
        return known[1]
