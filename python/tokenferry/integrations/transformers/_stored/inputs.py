"""Finds what in the arguments of a forward pass, beside the tokens, decides the KV."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

Arguments = dict[str, Any]

_READ_APART = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"}
_ONLY_FOR_OUTPUT = {"labels", "shift_labels", "logits_to_keep", "num_items_in_batch"}
_FEATURES = ("mm_encoder_outputs", "pixel_values", "input_features")


def main_input(arguments: Arguments) -> torch.Tensor | None:
    ids: torch.Tensor | None = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def other_inputs(arguments: Arguments) -> list[str]:
    """The arguments that carry data and that we know nothing about, such as an image."""
    return [
        name
        for name, value in arguments.items()
        if name not in _READ_APART | _ONLY_FOR_OUTPUT
        and not name.endswith("token_type_ids")
        and not name.startswith("output_")
        and _has_data(value)
    ]


def _has_data(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_data, value))
    return isinstance(value, torch.Tensor)


def _first(flags: torch.Tensor) -> int | None:
    """The first index along the last dimension at which any flag is set."""
    found = flags.reshape(-1, flags.shape[-1]).any(0).nonzero()
    return int(found[0]) if len(found) else None


def odd_position(positions: torch.Tensor, start: int) -> int | None:
    """The first token whose position id is not its index in the sequence."""
    plain = torch.arange(start, start + positions.shape[-1], device=positions.device)
    index = _first(positions != plain)
    return None if index is None else start + index


class Inputs:
    """The rules of one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        names = [f"{m}_token_{n}" for m in ("image", "video", "audio") for n in ("id", "index")]
        ids = [getattr(model.config, name, None) for name in names]
        self._placeholders = {token for token in ids if isinstance(token, int)}
        # GPT-2 and its like add an embedding for type 0 that they do not add without types.
        self._type_0_is_plain = bool(self._placeholders) or hasattr(model.config, "type_vocab_size")
        # RoBERTa and its like count from the id of their padding token, unless given position ids.
        self.own_numbering = any(
            hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()
        )
        # Token types may make an image attend both ways. Gemma's mask looks them up by position.
        source = sys.modules[type(model.base_model).__module__]
        self._types_by_position = hasattr(source, "get_block_sequence_ids_for_mask")
        parameters = inspect.signature(model.forward).parameters
        self._takes_types = any(name.endswith("token_type_ids") for name in parameters)

    def media(self, tokens: Sequence[int | None]) -> list[int]:
        """The positions that stand for an image, a video or a sound."""
        if not self._placeholders:
            return []
        return [at for at, token in enumerate(tokens) if token in self._placeholders]

    def tokens(
        self, model: PreTrainedModel, arguments: Arguments, expected: list[int]
    ) -> list[int | None]:
        """None for an embedding that is not that of the expected token."""
        if (ids := arguments.get("input_ids")) is not None:
            return list(ids[0].tolist())
        embeddings = arguments["inputs_embeds"][0]
        expected = expected[: len(embeddings)]
        if expected:
            with torch.no_grad():
                plain = model.get_input_embeddings()(torch.tensor(expected, device=model.device))
            same = plain.shape[1:] == embeddings.shape[1:]
            expected = expected[: _first((plain != embeddings[: len(plain)]).T) if same else 0]
        return [*expected, *[None] * (len(embeddings) - len(expected))]

    def influences(
        self, arguments: Arguments, tokens: Sequence[int | None], start: int
    ) -> dict[str, int]:
        """By argument, the first token whose KV it changes. `tokens` includes those of the pass."""
        found: dict[str, int | None] = {}
        end = len(tokens)
        if None in tokens[start:]:
            found["inputs_embeds"] = tokens.index(None, start)
        if (mask := arguments.get("attention_mask")) is not None:
            padding = isinstance(mask, torch.Tensor) and mask.shape == (1, end)
            found["attention_mask"] = _first(mask == 0) if padding else start
        if arguments.get("is_causal") is False:
            found["is_causal"] = start
        for name, value in arguments.items():
            if name in ("position_ids", "cache_position") and value is not None:
                found[name] = odd_position(value, start)
            elif name.endswith("token_type_ids") and value is not None:
                index = _first(value != 0) if self._type_0_is_plain else 0
                found[name] = None if index is None else end - value.shape[-1] + index
        if others := other_inputs(arguments):
            media = self.media(tokens)
            own = [at for at in media if at >= start] or media or [start]
            found |= dict.fromkeys(others, own[0])
        return {name: at for name, at in found.items() if at is not None}

    def after_prefix(
        self, arguments: Arguments, tokens: Sequence[int | None], start: int
    ) -> Arguments:
        """Mends what a model gets wrong about images when the cache is not empty."""
        arguments = dict(arguments)
        names = [name for name in other_inputs(arguments) if name.startswith(_FEATURES)]
        if names and (media := self.media(tokens)) and media[-1] < start:
            arguments |= dict.fromkeys(names)  # It refuses features without their tokens.
        for name, value in arguments.items():
            if self._types_by_position and name.endswith("token_type_ids") and value is not None:
                arguments[name] = torch.nn.functional.pad(value, (len(tokens) - value.shape[-1], 0))
        return arguments

    def can_resume(
        self, media: list[int], extra: Mapping[int, bytes], length: int, offsets: bool
    ) -> bool:
        """An image is read in one pass, and only `extra` tells it from others. Its tokens may be
        in several runs, so an image starts only where `extra` has an entry."""
        before = [at for at in media if at < length]
        unknown_mask = self._takes_types and not self._types_by_position and not offsets
        if unknown_mask and len(before) < len(media):
            return False
        if not before:
            return True
        if not any(at <= before[0] for at in extra):
            return False
        if len(before) == len(media):
            return True
        last, following = before[-1], media[len(before)]
        # With offsets, the model needs the sizes of all images and would then encode them all.
        return not offsets and following > last + 1 and any(last < at <= following for at in extra)
