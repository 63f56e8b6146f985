"""A model under transformers' FSDP and expert parallelism: "tokenferry" beside "all_to_all"."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import EPImplementationInterface

from tokenferry.bench import clock
from tokenferry.bench.ep import RankStage
from tokenferry.bench.model import Result, Widths, model_config
from tokenferry.bench.timing import Timing
from tokenferry.credentials import Credentials
from tokenferry.errors import Error, InvalidArgument
from tokenferry.integrations.transformers import register_ep_implementation

BASELINE = "all_to_all"
WAYS = ("tokenferry", BASELINE)
PREFILL, MICRO_BATCH, STEP = CASES = ("Prefill", "Forward and backward", "Training step")


@dataclass
class _Timer:
    """Adds up the time that a function takes, in the forward pass and in the backward pass."""

    device: torch.device
    stamps: list[clock.Stamp]

    def around(self, function: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            x = x.view_as(x)
            x.register_hook(self._stamp)
        self._stamp()
        y = function(x)
        self._stamp()
        if x.requires_grad:
            y.register_hook(self._stamp)
        return y

    def take(self) -> float:
        stamps, self.stamps = self.stamps, []
        return sum(map(clock.between, stamps[::2], stamps[1::2]))

    def _stamp(self, *_: object) -> None:
        self.stamps.append(clock.stamp(self.device))


class TrainingBench:
    """Both ways run on one model. FSDP gathers the dense weights once for each optimiser step."""

    def __init__(
        self,
        widths: Widths,
        dtype: torch.dtype,
        stage: RankStage,
        algorithm: str = "auto",
        credentials: Credentials | None = None,
    ) -> None:
        ranks = dist.get_world_size()
        if ranks == 1 or widths.experts % ranks:
            raise InvalidArgument(
                f"bench model: --train needs 2 or more ranks that divide the {widths.experts}"
                f" experts, got {ranks}"
            )
        if stage.baseline is None:
            raise InvalidArgument("bench model: PyTorch's exchange needs a GPU for each rank")
        if (found := torch._C._get_accelerator().type) != stage.device.type:
            raise InvalidArgument(f"bench model: transformers trains on {found} here, so hide it")
        os.environ["LOCAL_RANK"] = str(stage.device.index or 0)  # Its choice of device.
        self._stage, self._widths, self._way = stage, widths, BASELINE
        self._layers, self._work = (_Timer(stage.device, []) for _ in range(2))
        with torch.device("meta"):
            model: Any = Qwen3MoeForCausalLM(model_config(widths)).to(dtype)
        # The shard and its gradient, and FSDP's whole copy of each.
        stage.require_memory(4 * model.num_parameters() * dtype.itemsize // ranks)
        register_ep_implementation("bench_ours", algorithm=algorithm, credentials=credentials)
        EPImplementationInterface.register("bench_both", self._both_ways)
        parallel = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="bench_both")
        parallel, _, meshes = model.prepare_distribute_model(parallel)
        self._model = model.maybe_distribute_model(model, parallel, meshes)
        self._fill()
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        model.set_reshard_after_forward(False)

    def measure(self, case: str, tokens: int, rounds: int, step: Callable[[str], None]) -> Result:
        stage, ids = self._stage, self._tokens(tokens)
        step(f"{case}: comparing the results")
        difference = self._compare(*(self._pass(case, way, ids, 0) for way in WAYS))
        timed: dict[str, list[tuple[float, float]]] = {way: [] for way in WAYS}
        for number in range(rounds):
            step(f"{case}: timing round {number + 1} of {rounds}")
            for way in WAYS:
                timed[way].append(self._timed(case, way, ids))
        return Result(
            {way: Timing.of(stage.slowest([one for one, _ in timed[way]])) for way in WAYS},
            {way: self._share(timed[way]) for way in WAYS},
            difference,
        )

    def baseline_share(self, case: str, tokens: int) -> float:
        """From one pass, to choose a link's rate by."""
        return self._share([self._timed(case, BASELINE, self._tokens(tokens))])

    def _both_ways(self, *layer: Any) -> Callable[..., torch.Tensor]:
        ours, theirs = (EPImplementationInterface()[n](*layer) for n in ("bench_ours", BASELINE))
        on_batch, on_rows = ours._experts, theirs.experts_forward

        def our_work(dtype: torch.dtype, batch: Any) -> torch.Tensor:
            def run(rows: torch.Tensor) -> Any:
                batch.x = rows
                return on_batch(dtype, batch)

            return self._work.around(run, batch.x)

        def their_work(x: torch.Tensor, *choices: torch.Tensor) -> torch.Tensor:
            return self._work.around(lambda rows: on_rows(rows, *choices), x)

        def forward(x: torch.Tensor, *choices: torch.Tensor) -> torch.Tensor:
            way = theirs if self._way == BASELINE else ours
            return self._layers.around(lambda rows: way(rows, *choices), x)

        ours._experts, theirs.experts_forward = our_work, their_work
        return forward

    @torch.no_grad()
    def _fill(self) -> None:
        model, device = self._model.to_empty(device=self._stage.device), self._stage.device
        torch.manual_seed(1 + dist.get_rank())
        for name, weight in model.named_parameters():
            # With small embeddings attention makes tokens alike, and all pick the same experts.
            bound = 1.7 if "embed" in name else 0.035
            weight.to_local().uniform_(*((1, 1) if "norm" in name else (-bound, bound)))
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)

    def _tokens(self, count: int) -> torch.Tensor:
        torch.manual_seed(dist.get_rank())
        return torch.randint(self._widths.vocabulary, (1, count), device=self._stage.device)

    def _timed(self, case: str, way: str, ids: torch.Tensor) -> tuple[float, float]:
        """The seconds of a pass, and those of them in the exchange."""
        for timer in (self._layers, self._work):
            timer.take()
        seconds = self._stage.once(partial(self._pass, case, way, ids, 1e-4))
        return seconds, self._layers.take() - self._work.take()

    def _share(self, timed: list[tuple[float, float]]) -> float:
        whole, exchange = (self._stage.total(sum(column)) for column in zip(*timed, strict=True))
        return exchange / whole

    def _pass(self, case: str, way: str, ids: torch.Tensor, rate: float) -> torch.Tensor:
        """Returns the logits, or the gradient of the embedded tokens."""
        model, self._way = self._model, way
        if case == PREFILL:
            with torch.no_grad():
                logits: torch.Tensor = model(ids, use_cache=False).logits[0]
            return logits
        found: list[torch.Tensor] = []

        def keep_gradient(_: object, inputs: object, embedded: torch.Tensor) -> None:
            embedded.register_hook(found.append)

        model.set_requires_gradient_sync(case == STEP)
        model.set_reshard_after_backward(case == STEP)
        with model.get_input_embeddings().register_forward_hook(keep_gradient):
            model(ids, labels=ids, use_cache=False).loss.backward()
        if case == STEP:
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
            self._optimizer.zero_grad()
        return found[0][0]

    def _compare(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        # The median, because a rounding can tip a close choice of expert for a few tokens.
        errors = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1)
        (difference,) = self._stage.slowest([errors.nan_to_num(1).median().item()])
        if difference > (1e-4 if ours.dtype == torch.float32 else 0.03 * self._widths.layers**0.5):
            raise Error(f"bench model: the two ways differ by {difference:.2g} of their size")
        return difference
