"""A whole MoE model's forward pass, with PyTorch's exchange and with tokenferry's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tokenferry.bench import clock
from tokenferry.bench.ep import RankStage
from tokenferry.bench.ep_baselines import torch_round_trip
from tokenferry.bench.timing import Timing
from tokenferry.credentials import Credentials
from tokenferry.errors import Error, InvalidArgument
from tokenferry.experts._batch import Batch, Origin
from tokenferry.integrations.transformers import spread_experts
from tokenferry.integrations.transformers._experts import Experts

_HEAD = 128


@dataclass(frozen=True)
class Widths:
    """The defaults are Qwen3-30B-A3B's, but for its 48 layers and its vocabulary of 151,936."""

    layers: int = 4
    hidden: int = 2048
    expert_hidden: int = 768
    experts: int = 128
    top_k: int = 8
    vocabulary: int = 4096

    def __str__(self) -> str:
        return (
            f"Qwen3-MoE with random weights: {self.layers} layers, H {self.hidden},"
            f" top-{self.top_k} of {self.experts} experts of width {self.expert_hidden},"
            f" a vocabulary of {self.vocabulary:,}"
        )


@dataclass(frozen=True)
class Result:
    timings: dict[str, Timing]
    exchange_share: dict[str, float]
    """A rank's time in the MoE layers but outside its experts, over its time in the model."""
    difference: float
    """The median over tokens of the distance between the two ways' logits, over their length."""


def model_config(widths: Widths) -> Qwen3MoeConfig:
    heads = max(1, widths.hidden // 512)
    config = Qwen3MoeConfig(
        vocab_size=widths.vocabulary,
        hidden_size=widths.hidden,
        num_hidden_layers=widths.layers,
        num_attention_heads=8 * heads,
        num_key_value_heads=heads,
        moe_intermediate_size=widths.expert_hidden,
        num_experts=widths.experts,
        num_experts_per_tok=widths.top_k,
        norm_topk_prob=True,
    )
    config.head_dim = _HEAD
    return config


def random_model(widths: Widths, dtype: torch.dtype, stage: RankStage) -> Any:
    """Its experts take no memory until `ModelBench` has left each rank its own."""
    config = model_config(widths)
    with torch.device("meta"):
        model: Any = Qwen3MoeForCausalLM(config).eval()
    named = dict(model.named_parameters())
    shares = {name: dist.get_world_size() if ".experts." in name else 1 for name in named}
    stage.require_memory(sum(named[n].numel() // shares[n] for n in named) * dtype.itemsize)

    torch.manual_seed(0)
    for name, shaped in named.items():
        make = partial(torch.empty, dtype=dtype, device=stage.device)
        if ".experts." in name:
            weight = make(1).expand(shaped.shape)
        elif "norm" in name:
            weight = make(shaped.shape).fill_(1)
        else:
            # With small embeddings attention makes tokens alike, and all pick the same experts.
            weight = make(shaped.shape).normal_(std=1 if "embed" in name else 0.02)
        owner, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(owner), own_name, nn.Parameter(weight, requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(stage.device)
    return model


class _Stopwatch:
    """On a GPU it reads the stream's clock, since a wait for the device would spoil the overlap."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: list[tuple[clock.Stamp, clock.Stamp]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        start = clock.stamp(self._device)
        yield
        self._spans.append((start, clock.stamp(self._device)))

    def take(self) -> float:
        spans, self._spans = self._spans, []
        return sum(clock.between(*span) for span in spans)


class ModelBench:
    """Both ways run on one model, and with the same arithmetic for the experts."""

    def __init__(
        self,
        model: Any,
        stage: RankStage,
        algorithm: str = "auto",
        credentials: Credentials | None = None,
    ) -> None:
        self._model, self._stage = model, stage
        self._layers = Experts.find(model)
        ranks = dist.get_world_size()
        if stage.baseline is None:
            raise InvalidArgument("bench model: PyTorch's exchange needs a GPU for each rank")
        if not self._layers:
            raise InvalidArgument(f"bench model: {type(model).__name__} has no experts")
        if uneven := [layer.count for layer in self._layers if layer.count % ranks]:
            raise InvalidArgument(
                f"bench model: the experts must divide among {ranks} ranks for the baseline,"
                f" got {uneven[0]}"
            )
        unfilled = [layer for layer in self._layers if not any(layer.weight.stride())]
        self._spread = spread_experts(
            model, stage.network, algorithm=algorithm, credentials=credentials
        )
        torch.manual_seed(1 + dist.get_rank())
        for layer in unfilled:
            for weight in layer.module.parameters():
                weight.data = weight.data.contiguous().uniform_(-0.035, 0.035)
        model.to(stage.device)

        self._whole, self._steps, self._work = (_Stopwatch(stage.device) for _ in range(3))
        self._spread._around_step = self._steps.running
        self._spread._around_work = self._work.running
        self._forwards: dict[str, list[Callable[..., torch.Tensor]]] = {
            "tokenferry": [layer.module.forward for layer in self._layers],
            stage.baseline: [partial(self._with_pytorch, layer) for layer in self._layers],
        }

    @torch.inference_mode()
    def measure(self, tokens: int, rounds: int, step: Callable[[str], None]) -> Result:
        stage = self._stage
        words = self._model.get_input_embeddings().num_embeddings
        widest = max(self._spread._top_k * self._layers[0].hidden, words)
        stage.require_memory(6 * tokens * widest * 4)
        torch.manual_seed(dist.get_rank())
        ids = torch.randint(words, (1, tokens), device=stage.device)

        step("Comparing the results")
        difference = self._compare(*(self._pass(way, ids) for way in self._forwards))
        for watch in (self._whole, self._steps, self._work):
            watch.take()
        samples: dict[str, list[float]] = {way: [] for way in self._forwards}
        exchange, whole = dict.fromkeys(samples, 0.0), dict.fromkeys(samples, 0.0)
        for number in range(rounds):
            step(f"Timing round {number + 1} of {rounds}")
            for way in samples:
                samples[way].append(stage.once(partial(self._pass, way, ids)))
                exchange[way] += self._steps.take() - self._work.take()
                whole[way] += self._whole.take()
        return Result(
            {way: Timing.of(stage.slowest(values)) for way, values in samples.items()},
            {way: stage.total(exchange[way]) / stage.total(whole[way]) for way in samples},
            difference,
        )

    def close(self) -> None:
        self._spread.close()

    def _pass(self, way: str, ids: torch.Tensor) -> torch.Tensor:
        for layer, forward in zip(self._layers, self._forwards[way], strict=True):
            layer.module.forward = forward
        with self._whole.running():
            logits: torch.Tensor = self._model(ids, use_cache=False).logits[0]
        return logits

    def _compare(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        # Not the worst, because a rounding can tip a close choice of expert for a few tokens.
        errors = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1)
        levels = torch.tensor([0.5, 0.9], device=errors.device)
        difference, high = self._stage.slowest(errors.nan_to_num(1).quantile(levels).tolist())
        exact = self._layers[0].weight.dtype == torch.float32
        limit = 1e-4 if exact else 0.015 * len(self._layers) ** 0.5
        if difference > limit or high > 4 * limit:
            raise Error(
                f"bench model: the two ways' logits differ by up to {high:.2g} of their size"
            )
        return difference

    def _with_pytorch(
        self,
        layer: Experts,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        def run_experts(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
            offsets = functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
            batch = Batch(rows, [], offsets, counts, rows.new_empty(0), None, cast(Origin, None))
            with self._work.running():
                return layer(batch)

        x = hidden_states.reshape(-1, layer.hidden)
        ids, weights = top_k_index.reshape(len(x), -1), top_k_weights.reshape(len(x), -1)
        group = self._stage.baseline_group
        with self._steps.running():
            y = torch_round_trip(x, ids, weights, layer.count, group, run_experts)
        return y.view(hidden_states.shape)
