"""How much of the exchange hides behind the experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from tokenferry.bench import layer
from tokenferry.bench.layer import Party, require_close
from tokenferry.bench.layer_experts import CpuExperts, Experts
from tokenferry.bench.peers import Team
from tokenferry.bench.timing import Candidates, Timing, require_memory
from tokenferry.experts._batch import Batch

# Experts are sized from a few rounds, and must still outlast the exchange in the timed ones.
_MARGIN = 1.15
# Products of other shapes round differently, and each layer passes that on.
_ROUNDING = 0.1


@dataclass(frozen=True)
class Hidden:
    timings: dict[str, Timing]
    """Of "exchange", "serial" and "pipelined", and in one layer also of "experts"."""

    @property
    def share(self) -> float:
        saved = self.timings["serial"].median - self.timings["pipelined"].median
        return saved / self.timings["exchange"].median


@dataclass(frozen=True)
class Applied(Hidden):
    parts: int
    width: int
    by_copy_engines: bool

    @property
    def experts_over_exchange(self) -> float:
        return self.timings["experts"].median / self.timings["exchange"].median


def measure_apply(team: Team, parts: int | None, seconds: float) -> Applied:
    """Leaves the team with experts that take at least as long as the exchange, unless the machine's
    speed shifts too much for three attempts to find such."""
    own = team.own
    require_close("the exchange", team.run(layer.exchange), own.inputs[0])
    batch = team.run(_dispatch)
    width = 0
    for _ in range(3):
        width, experts = _size_experts(team, batch, width)
        calls = _count_parts(team, parts)
        copied = own.group.stats()["copied_calls"]
        pipelined = partial(team.run, partial(layer.applied, parts=parts))
        y = pipelined()
        by_copies = own.group.stats()["copied_calls"] > copied
        require_close("apply", y, team.run(layer.serial), _ROUNDING)
        del y
        candidates: Candidates = {
            "exchange": partial(team.run, layer.exchange),
            "experts": experts,
            "serial": partial(team.run, layer.serial),
            "pipelined": pipelined,
        }
        result = Applied(team.stage.compare(candidates, seconds), calls, width, by_copies)
        if result.experts_over_exchange >= 1:
            break
    return result


def measure_microbatches(team: Team, layers: int, seconds: float) -> Hidden:
    """With the experts that `measure_apply` left."""
    schedules: dict[str, Callable[[Party, int], torch.Tensor]] = {
        "exchange": layer.exchange,
        "serial": layer.serial,
        "pipelined": layer.microbatches,
    }

    def run(name: str) -> torch.Tensor:
        return team.run(lambda party: schedules[name](party, layers))

    require_close("two microbatches", run("pipelined"), run("serial"), _ROUNDING)
    return Hidden(team.stage.compare({name: partial(run, name) for name in schedules}, seconds))


def _dispatch(party: Party) -> Batch:
    return party.group.dispatch(*party.inputs)


def _count_parts(team: Team, parts: int | None) -> int:
    def program(party: Party) -> int:
        calls = []

        def experts(batch: Batch) -> torch.Tensor:
            calls.append(len(batch.x))
            return batch.x

        party.group.apply(*party.inputs, experts, parts=parts)
        return len(calls)

    return team.run(program)


def _size_experts(team: Team, batch: Batch, too_narrow: int) -> tuple[int, Callable[[], object]]:
    """Returns their width, and a function that runs them on `batch`."""
    stage, own, hidden = team.stage, team.own, team.shape.hidden
    kind, step = (Experts, 128) if stage.device.type == "cuda" else (CpuExperts, 8)
    spare = replace(batch, x=torch.zeros_like(batch.x))

    def cost(candidate: Callable[[], object]) -> float:
        candidate()
        return min(stage.slowest([stage.once(candidate) for _ in range(3)]))

    def experts() -> torch.Tensor:
        assert own.experts is not None
        return own.experts.down(own.experts.up(batch), spare)

    wanted = _MARGIN * cost(partial(team.run, layer.exchange))
    width, growth = too_narrow, _MARGIN
    while growth > 1:
        width = step * math.ceil(max(width * growth, width + 1) / step)
        own.experts = None
        require_memory(stage.device, 8 * width * (len(batch.experts) * hidden + len(batch.x)))
        own.experts = kind(len(batch.experts), hidden, width, stage.device)
        growth = wanted / cost(experts)
    return width, experts
