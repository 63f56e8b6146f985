"""The prefill of a Qwen2 model with random weights, one set of which serves every layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from tokenferry.bench.cache import PAGE_TOKENS, Cache

_MLP_TOKENS = 8192  # Bounds the activations of a long prefill.
_ROPE_BASE = 1e7

# (layer, queries, keys, values) to the attention's output; each is (tokens, heads, head size).
_Attention = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Widths:
    hidden: int
    heads: int
    mlp: int
    vocabulary: int


class Decoder:
    """Takes its layers and KV heads from `cache`. Both passes return the last token's logits."""

    def __init__(self, widths: Widths, cache: Cache, dtype: torch.dtype) -> None:
        self._cache, self._dtype = cache, dtype
        kv_heads, self._head = cache.shape.token
        self._heads = [widths.heads, kv_heads, kv_heads]
        random = torch.Generator(cache.device).manual_seed(0)

        def weight(rows: int, columns: int) -> torch.Tensor:
            empty = torch.empty(rows, columns, dtype=dtype, device=cache.device)
            return empty.normal_(std=columns**-0.5, generator=random)

        self._embedding = weight(widths.vocabulary, widths.hidden)  # Also the output layer.
        self._qkv = weight(sum(self._heads) * self._head, widths.hidden)
        self._qkv_bias = weight(1, len(self._qkv))[0]
        self._out = weight(widths.hidden, widths.heads * self._head)
        self._gate_up = weight(2 * widths.mlp, widths.hidden)
        self._down = weight(widths.hidden, widths.mlp)
        self._gain = torch.ones(widths.hidden, dtype=dtype, device=cache.device)

        total = len(cache.tensors[0]) * PAGE_TOKENS
        self._prompt = torch.randint(
            widths.vocabulary, (total,), generator=random, device=cache.device
        )
        self._causal = causal_lower_right(total - cache.tokens, total)
        self._widened = [
            torch.empty_like(pages, dtype=dtype).flatten(0, 1)
            for pages in cache.pages[0]
            if pages.dtype != dtype
        ]

    def resume(self, wait_layer: Callable[[int], object]) -> torch.Tensor:
        """Computes the new tokens, and calls `wait_layer` just before it reads a layer's pages."""
        cached = self._cache.tokens

        def attention(layer: int, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            both = [pages.flatten(0, 1) for pages in self._cache.pages[layer]]
            for rows, part in zip(both, new, strict=True):
                rows[cached:] = part
            wait_layer(layer)
            if self._widened:
                both = [wide.copy_(rows) for wide, rows in zip(self._widened, both, strict=True)]
            # Every new token sees every cached one, so their order does not matter. The kernel
            # reads the shuffled pages where they lie, as a paged kernel would, with no gather.
            return _attend(queries, both[0], both[1], self._causal)

        return self._forward(cached, attention)

    def recompute(self) -> torch.Tensor:
        """Computes all tokens, and leaves their KV in the pages."""
        cache = self._cache
        new_ids = torch.arange(len(cache.ids), len(cache.tensors[0]), device=cache.device)
        ids = torch.cat([cache.device_ids, new_ids])

        def attention(layer: int, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            for pages, part in zip(cache.pages[layer], new, strict=True):
                pages.index_copy_(0, ids, part.to(pages.dtype).unflatten(0, (-1, PAGE_TOKENS)))
            return _attend(queries, new[0], new[1], None)

        return self._forward(0, attention)

    def _forward(self, start: int, attention: _Attention) -> torch.Tensor:
        x = F.embedding(self._prompt[start:], self._embedding)
        rotate = self._rotation(start)
        turned = sum(self._heads[:2])
        # Left to choose, PyTorch may take cuDNN, which builds a plan for each new length.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for layer in range(self._cache.shape.layers):
                qkv = F.linear(self._norm(x), self._qkv, self._qkv_bias)
                qkv = qkv.unflatten(1, (-1, self._head))
                queries, keys = rotate(qkv[:, :turned]).split(self._heads[:2], 1)
                x.addmm_(attention(layer, queries, keys, qkv[:, turned:]).flatten(1), self._out.T)
                for rows in x.split(_MLP_TOKENS):
                    gate, up = F.linear(self._norm(rows), self._gate_up).chunk(2, 1)
                    rows.addmm_(F.silu(gate).mul_(up), self._down.T)
        return F.linear(self._norm(x[-1:]), self._embedding)[0]

    def _norm(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, self._gain.shape, self._gain, 1e-6)

    def _rotation(self, start: int) -> Callable[[torch.Tensor], torch.Tensor]:
        device, half = self._cache.device, self._head // 2
        rates = _ROPE_BASE ** (torch.arange(half, device=device) / -half)
        angles = torch.arange(start, len(self._prompt), device=device)[:, None, None] * rates
        cos = torch.cat([angles.cos()] * 2, 2).to(self._dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], 2).to(self._dtype)
        return lambda x: torch.addcmul(x * cos, x.roll(half, 2), sin)


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=True)
    return out[0].transpose(0, 1)
