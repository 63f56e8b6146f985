"""The record of what the model has read, which decides what may be saved and under which key."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.transformers._stored.conditions import Conditions


@dataclass
class Record:
    prompt: list[int] = field(default_factory=list)
    """What `restore` was given, like `extra`."""
    extra: dict[int, bytes] = field(default_factory=dict)
    restored: int = 0
    resumed: bool = False
    """Whether a pass has followed the restore."""
    tokens: list[int | None] = field(default_factory=list)
    """None where the model got no token id."""
    conditions: Conditions | None = None
    """Those of the first token."""
    limit: int | None = None
    """The KV from here on is not what a new request would compute, and is never saved."""
    influences: dict[str, int] = field(default_factory=dict)
    """What only `extra` can put in the key, and the first token whose KV it changes."""

    def stop_at(self, position: int) -> None:
        self.limit = position if self.limit is None else min(self.limit, position)

    def note(self, influences: Mapping[str, int]) -> None:
        for name, position in influences.items():
            self.influences[name] = min(position, self.influences.get(name, position))

    def shorten(self, length: int) -> None:
        del self.tokens[length:]
        self.restored = min(self.restored, length)
        self.influences = {name: at for name, at in self.influences.items() if at < length}
        if self.limit is not None and self.limit >= length:
            self.limit = None

    def savable(self, tokens: list[int], extra: Mapping[int, bytes], chunk_tokens: int) -> int:
        """How many of `tokens` to save. Refuses a key that would not describe their KV."""
        count = min(len(tokens), len(self.tokens) if self.limit is None else self.limit)
        count -= count % chunk_tokens
        for at, (given, read) in enumerate(zip(tokens[:count], self.tokens, strict=False)):
            if read is not None and given != read:
                raise InvalidArgument(
                    "save: input_ids must be the tokens that the model has read, but token"
                    f" {at} is {given} and the model read {read}"
                )
        for at in sorted({*extra, *self.extra}):
            if at < min(count, self.restored) and extra.get(at) != self.extra.get(at):
                raise InvalidArgument(
                    f"save: extra must be what restore was given, but they differ at token {at}"
                )
        for name, first in sorted(self.influences.items(), key=lambda entry: entry[1]):
            if first < count and not any(
                at // chunk_tokens <= first // chunk_tokens for at in extra
            ):
                raise InvalidArgument(
                    f"save: the KV from token {first} on depends on {name}, so extra must describe"
                    " that, at that position or before"
                )
        return count
