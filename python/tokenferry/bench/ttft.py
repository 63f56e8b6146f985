"""The time to the first token after a long cached prefix, by each way of getting its KV back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from tokenferry import _native
from tokenferry.bench import ttft_baselines
from tokenferry.bench.cache import MLA, POOL_SLACK, QWEN, Cache, Shape
from tokenferry.bench.decoder import Decoder, Widths
from tokenferry.bench.sample import Sample
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.errors import Error

ATTENTION = "PyTorch SDPA, flash back end, with enable_gqa and a lower-right causal bias"
MODEL, TRANSFER = "qwen2.5-7b", "openpangu-ultra"

# Each returns the logits, or nothing where there is no model.
_Candidates = dict[str, Callable[[], torch.Tensor]]
_Compute = Callable[[Callable[[int], object]], torch.Tensor]


@dataclass(frozen=True)
class Setting:
    shapes: dict[str, Shape]
    widths: Widths
    dtype: torch.dtype
    new_tokens: int
    cached_tokens: tuple[int, ...]
    recompute_limit: int


FULL = Setting(
    shapes={MODEL: QWEN, TRANSFER: MLA},
    widths=Widths(hidden=3584, heads=28, mlp=18944, vocabulary=152064),
    dtype=torch.bfloat16,
    new_tokens=256,
    cached_tokens=(2**15, 2**17, 2**20),
    recompute_limit=2**17,
)
# A seventh of the layers and widths, a sixteenth of the tokens, and the same KV of a token and
# layer. At full width, a CPU's matrix products would take hundreds of times as long as any restore.
SMALL = Setting(
    shapes={MODEL: replace(QWEN, layers=4), TRANSFER: replace(MLA, layers=9)},
    widths=Widths(hidden=512, heads=4, mlp=2704, vocabulary=21720),
    dtype=torch.float32,  # Most CPUs emulate BF16 products, several times as slowly.
    new_tokens=16,
    cached_tokens=(2**11, 2**13, 2**16),
    recompute_limit=2**13,
)


@dataclass
class Case:
    shape: str
    tokens: int
    bytes: int
    took_turns: bool  # In host memory, which could not hold both copies with room to spare.
    stored_bytes: int = 0
    staging_bytes: int = 0
    timings: dict[str, Timing] = field(default_factory=dict)


@dataclass(frozen=True)
class FirstTokenBench:
    setting: Setting
    sample: Sample
    device: torch.device
    seconds: float
    step: Callable[[str], None]

    def require_memory(self, name: str, tokens: int) -> None:
        shape = self.setting.shapes[name]
        size = tokens * shape.token_bytes
        # Beside the pages: the baseline's staging (on the CPU, KV widened to float32), the three
        # tensors that the check holds, the weights, and the activations of recomputing.
        tensor_bytes = size // (shape.layers * shape.tensors)
        working = (ttft_baselines.STAGED_LAYERS * shape.tensors + 3) * tensor_bytes + 2**29
        if name == MODEL and self.device.type == "cuda":
            working += 2**31 + (tokens * 2**16 if tokens <= self.setting.recompute_limit else 0)
        require_memory(self.device, size + working, int(POOL_SLACK * size))

    def measure(self, name: str, tokens: int) -> Case:
        self.require_memory(name, tokens)
        setting, title = self.setting, f"{name} after {tokens:,} tokens"
        self.step(f"Preparing {title}")
        cache = Cache(setting.shapes[name], tokens, self.sample, self.device, setting.new_tokens)
        decoder = Decoder(setting.widths, cache, setting.dtype) if name == MODEL else None
        compute = decoder.resume if decoder else partial(_wait_for_all, cache)
        crowded = (1 + POOL_SLACK) * cache.bytes > _native.available_host_bytes() / 2
        case = Case(name, tokens, cache.bytes, took_turns=crowded)

        holders = [_plain(cache, compute, decoder is not None), _sealed(cache, compute, case)]
        stage = Stage(self.device)
        results: list[torch.Tensor] = []
        for group in [[holder] for holder in holders] if crowded else [holders]:
            with ExitStack() as stack:
                candidates: _Candidates = {}
                for holder in group:
                    candidates |= stack.enter_context(holder)
                self.step(f"Timing {title}: {', '.join(candidates)}")
                _check(cache, candidates, results)
                case.timings |= stage.compare(candidates, self.seconds)
        if decoder and tokens <= setting.recompute_limit:
            self.step(f"Timing {title}: recompute")
            timing = stage.repeat(lambda: _with_token(decoder.recompute()), self.seconds)
            case.timings = {"recompute": timing} | case.timings
        return case


def _check(cache: Cache, candidates: _Candidates, results: list[torch.Tensor]) -> None:
    """From zeroed pages, so that reading a layer before it has arrived changes the logits."""
    for label, candidate in candidates.items():
        cache.clear()
        results.append(candidate().view(torch.uint8))
        cache.check(label)
        if not torch.equal(results[-1], results[0]):
            raise Error(f"bench ttft: the logits of {label} differ from the other candidates'")


def _wait_for_all(cache: Cache, wait_layer: Callable[[int], object]) -> torch.Tensor:
    for layer in range(cache.shape.layers):
        wait_layer(layer)
    return torch.empty(0, dtype=torch.uint8)


def _with_token(logits: torch.Tensor) -> torch.Tensor:
    """The clock runs until the host has the token."""
    if len(logits):
        logits.argmax().item()
    return logits


@contextmanager
def _plain(cache: Cache, compute: _Compute, has_model: bool) -> Iterator[_Candidates]:
    with ttft_baselines.pipeline(cache) as start:

        def load_then_compute() -> torch.Tensor:
            _wait_for_all(cache, start())
            return _with_token(compute(lambda layer: None))

        serial: _Candidates = {"load_then_compute": load_then_compute} if has_model else {}
        yield serial | {"pytorch_pipeline": lambda: _with_token(compute(start()))}


@contextmanager
def _sealed(cache: Cache, compute: _Compute, case: Case) -> Iterator[_Candidates]:
    with cache.open_store(sealed=True) as store:
        cache.save_to(store)

        def tokenferry() -> torch.Tensor:
            with store.lookup(cache.sequence) as hit:
                transfer = store.load(hit, cache.ids)
            logits = compute(transfer.wait_layer)
            transfer.wait()  # No token may leave before every record has passed its check.
            return _with_token(logits)

        yield {"tokenferry": tokenferry}
        stats = store.stats()
        case.stored_bytes, case.staging_bytes = stats["stored_bytes"], stats["staging_bytes"]
