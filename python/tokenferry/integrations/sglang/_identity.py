"""Names what decides the bytes of a server's KV, and is missing from SGLang's page hashes."""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations._weights import (
    Adapters,
    cached_folder,
    fingerprint,
    public_settings,
    weight_files,
)
from tokenferry.integrations.sglang._options import OPERATION

# With these, the weights are the files that the model's path names.
_FORMATS_OF_FILES = {
    *("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered"),
    *("pt", "npcache", "gguf", "mistral", "bitsandbytes", "sharded_state"),
}
_MODEL_ARGUMENTS = (
    *("load_format", "model_impl", "kv_cache_dtype", "quantization", "quantize_and_serve"),
    *("modelopt_quant", "rl_quant_profile", "training_free_loop", "inkling2_loop_num_passes"),
    "inkling2_loop_share_cache",
)


class Identity:
    """Made once for a process, right after SGLang has read the weights' files."""

    def __init__(self, settings: Any, release: str) -> None:
        """`settings` is SGLang's `runtime_context`."""
        model, arguments = settings.process_model_config(), settings.get_model()
        self._version = _version(model, arguments)
        configuration = _text(public_settings(model.hf_config.to_dict()))  # With its overrides.
        scales = arguments.quantization_param_path
        self._facts = {
            "release": release,
            "weights": self._version or [model.model_path, model.revision],
            "configuration": configuration,
            "arguments": [model.dtype, *(getattr(arguments, name) for name in _MODEL_ARGUMENTS)],
            "KV scales": scales and hashlib.sha256(Path(scales).read_bytes()).hexdigest(),
            # These kinds of RoPE choose their frequencies by the longest context.
            "length": any(kind in configuration for kind in ('"longrope"', '"dynamic"', '"su"'))
            and model.context_len,
            "attention": settings.attention_backends(),
            "media": settings.get_mm().mm_process_config,
        }
        # The id of such an adapter comes from its name and path. Later ones get random ids.
        self._adapters = {
            given.lora_id: Adapters().name(given.lora_id, given.lora_path) or secrets.token_hex()
            for given in settings.get_lora().lora_paths or ()
        }
        self._update = ""
        self._tree_is_stale = False

    def model(self, namespace: str, outlives: bool) -> str:
        """The store's `model`. It holds no path, so machines can share KV."""
        if outlives and not namespace and self._version is None:
            raise InvalidArgument(
                f"{OPERATION}: these weights are neither a folder nor a commit of the Hub, so KV"
                " that outlives the server needs namespace, which must change whenever they do"
            )
        return "sglang-" + hashlib.sha256(_text([namespace, self._facts]).encode()).hexdigest()

    def weights(self, lora_id: str | None) -> bytes:
        """How the weights of a request differ from those that `model` names."""
        return f"{self._update} {self._adapters.get(lora_id, '')}".encode()

    def weights_changed(self) -> None:
        """Nothing says what the new weights are, so their KV is shared with nobody."""
        self._update, self._tree_is_stale = secrets.token_hex(), True

    def tree_flushed(self) -> None:
        """Until now SGLang's tree could hold KV of the old weights, and saves could copy it."""
        if self._tree_is_stale:
            self._update, self._tree_is_stale = secrets.token_hex(), False


def _version(model: Any, arguments: Any) -> list[str] | None:
    """None if nothing shows when the weights change."""
    if arguments.load_format not in _FORMATS_OF_FILES or arguments.modelopt_checkpoint_restore_path:
        return None
    name = model.model_path
    if Path(name).exists() and (files := weight_files(Path(name))):
        return [fingerprint(files)]
    folder = cached_folder(name, "config.json", model.revision)
    return [name, folder.name] if folder else None


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
