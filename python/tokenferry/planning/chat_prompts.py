"""Turns the body of an OpenAI request into tokens, as vLLM's server does."""

import hashlib
import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenferry.errors import InvalidArgument
from tokenferry.planning import model_files
from tokenferry.planning.files import as_whole, shown

Tokens = NDArray[np.int64]

_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXT_KEYS |= {"refusal": "refusal", "thinking": "thinking"}
_MEDIA = re.compile("image|audio|video|file")
# It stands for an item of media in the rendered text. These are no characters of any text.
_MARK = re.compile("\ufdd0([0-9a-f]{15})\ufdd1")
_KEPT = ("role", "name", "tool_call_id", "reasoning", "reasoning_content")


class Prompts:
    """Raises ValueError for a body that the server would refuse."""

    def __init__(self, model: str | None, media_tokens: int) -> None:
        self._model, self._media_tokens = model, media_tokens
        self.media = 0

    def of(self, body: dict[str, Any]) -> list[Tokens]:
        """A completion may have several prompts."""
        chat = body.get("messages") is not None
        special = body.get("add_special_tokens", not chat)
        if chat:
            prompts = [self._encode(self._render(body), special)]
        else:
            given = body["prompt"]
            several = isinstance(given, list) and given and isinstance(given[0], str | list)
            prompts = [self._prompt(one, special) for one in (given if several else [given])]
        if (given := body.get("truncate_prompt_tokens")) in (None, -1):
            return prompts
        if (most := as_whole(given)) is None or most < 1:
            raise ValueError(f"truncate_prompt_tokens must be positive or -1, got {shown(given)}")
        return [p[:most] if body.get("truncation_side") == "right" else p[-most:] for p in prompts]

    @cached_property
    def _tokenizer(self) -> Any:
        if (model := self._model) is None:
            raise ValueError("a request with text needs --model, for the tokenizer")
        model_files.require_transformers("replay")
        if model_files.is_local(model) and not Path(model).is_dir():
            if not Path(model).is_file():
                raise InvalidArgument(f"replay: --model {model} does not exist")
            model = str(Path(model).parent)
        import transformers

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:  # Each kind of tokenizer has errors of its own.
            cause = model_files.first_line(error)
            raise InvalidArgument(f"replay: --model {model} gave no tokenizer: {cause}") from None
        # From a configuration alone, transformers makes one that has only control tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InvalidArgument(f"replay: --model {model} has no tokenizer's files")
        return tokenizer

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads a message's content as a list of parts."""
        parts = [{"type": "text", "text": text} for text in ("\ufdd2", "\ufdd3")]
        with suppress(Exception):  # One that expects a string fails as it likes.
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": parts}], tokenize=False
            )
            return "\ufdd2" in text and "\ufdd3" in text and '"type"' not in text
        return False

    def _prompt(self, given: object, special: bool) -> Tokens:
        if isinstance(given, str):
            return self._encode(given, special)
        ids = [as_whole(one) for one in given] if isinstance(given, list) else [None]
        if not all(one is not None and 0 <= one < 2**31 for one in ids):
            raise ValueError(
                f"prompt must be text, token ids or a list of either, got {shown(given)}"
            )
        return np.array(ids, np.int64)

    def _encode(self, text: str, special: bool) -> Tokens:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("its text has half of a surrogate pair, so it was cut") from None
        runs = []
        for index, piece in enumerate(_MARK.split(text)):
            if index % 2:
                runs.append(np.full(self._media_tokens, ~int(piece, 16), np.int64))
            else:
                first = bool(special) and not index
                ids = self._tokenizer.encode(piece, add_special_tokens=first, verbose=False)
                runs.append(np.array(ids, np.int64))
        return np.concatenate(runs)

    def _render(self, body: dict[str, Any]) -> str:
        tokenizer, given = self._tokenizer, body["messages"]
        if not isinstance(given, list) or not given:
            raise ValueError(f"messages must be a list of messages, got {shown(given)}")
        if not (tokenizer.chat_template or body.get("chat_template")):
            raise ValueError("messages need a chat template, and the tokenizer of --model has none")
        if body.get("chat_template"):
            raise ValueError("a request's own chat_template is not run; put it in --model's folder")
        messages = [self._message(message) for message in given]
        if "developer" not in str(tokenizer.chat_template):
            messages = self._without_developer(messages)
        options = {key: body[key] for key in ("documents", "reasoning_effort") if body.get(key)}
        if "reasoning_effort" in options:
            options["enable_thinking"] = options["reasoning_effort"] != "none"
        options["continue_final_message"] = body.get("continue_final_message", False)
        options["add_generation_prompt"] = body.get("add_generation_prompt", True)
        options["tools"] = _tools(body.get("tools"))
        try:
            options |= body.get("chat_template_kwargs") or {}
            options |= {"tokenize": False, "chat_template": None}
            return str(tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template is a program.
            raise ValueError(f"the chat template fails: {model_files.first_line(error)}") from None

    def _message(self, given: object) -> dict[str, Any]:
        if not isinstance(given, dict) or not isinstance(given.get("role"), str):
            raise ValueError(f"a message must be an object with a role, got {shown(given)}")
        message = {key: given[key] for key in _KEPT if given.get(key) is not None}
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            message["reasoning"] = message["reasoning_content"] = reasoning
        content = given.get("content")
        parts = [] if content is None else content if isinstance(content, list) else [content]
        texts = [self._part(part) for part in parts]
        if self._takes_parts and message["role"] != "tool":
            message["content"] = [{"type": "text", "text": text} for text in texts]
        else:  # vLLM then puts the media first.
            message["content"] = "\n".join(sorted(texts, key=lambda text: not _MARK.match(text)))
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [_call(call) for call in _objects("tool_calls", calls)]
        return message

    def _part(self, part: object) -> str:
        if isinstance(part, str):
            return part
        fields = part if isinstance(part, dict) else {}
        kind = str(fields.get("type") or next(iter(fields), ""))
        if kind in _TEXT_KEYS and isinstance(text := fields.get(_TEXT_KEYS[kind]), str):
            return text
        if not _MEDIA.search(kind):
            raise ValueError(f"content must be text, or parts of text or media, got {shown(part)}")
        self.media += 1
        item = fields.get("uuid") or fields.get(kind) or fields
        item = item.get("url", item) if isinstance(item, dict) else item
        digest = hashlib.sha256(json.dumps(item, sort_keys=True).encode()).hexdigest()
        return f"\ufdd0{digest[:15]}\ufdd1"

    def _without_developer(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """vLLM makes one system message of them, for a template that does not know the role."""
        if all(message["role"] != "developer" for message in messages):
            return messages
        first = [m["content"] for m in messages if m["role"] in ("system", "developer")]
        texts = [c if isinstance(c, str) else "\n".join(p["text"] for p in c) for c in first]
        system = self._message({"role": "system", "content": "\n\n".join(filter(None, texts))})
        return [system, *(m for m in messages if m["role"] not in ("system", "developer"))]


def _objects(name: str, given: object) -> list[dict[str, Any]]:
    def named(one: object) -> bool:
        function = one.get("function") if isinstance(one, dict) else None
        return isinstance(function, dict) and isinstance(function.get("name"), str)

    if not isinstance(given, list) or not all(map(named, given)):
        raise ValueError(f"{name} must be a list of functions with names, got {shown(given)}")
    return given


def _tools(given: object) -> list[dict[str, Any]] | None:
    """With the keys in the order in which the server's own model of a tool has them."""
    if not given:
        return None
    return [
        {
            "type": "function",
            "function": {key: function.get(key) for key in ("name", "description", "parameters")}
            | {k: function[k] for k in ("strict", "defer_loading") if function.get(k) is not None},
        }
        for function in (tool["function"] for tool in _objects("tools", given))
    ]


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take the arguments as an object, and the API has them as text."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    arguments = arguments if isinstance(arguments, dict) else {}
    return call | {"function": call["function"] | {"arguments": arguments}}
