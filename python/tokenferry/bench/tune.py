"""Times each way of sending between hosts, and on an Ascend 950 with and without the CCU."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from tokenferry.bench.ep import Inputs, RankStage, Shape, check_round_trip, round_trip
from tokenferry.bench.timing import Timing
from tokenferry.credentials import Credentials
from tokenferry.errors import Error
from tokenferry.experts import ExpertGroup, _choices, _Setup
from tokenferry.experts._ranks import Ranks
from tokenferry.planning import tuning
from tokenferry.planning.choices import Choice, choice_for, without_repeats

# Above this a round is long enough to be steady, and twelve of them would be a long wait.
_SLOW_S = 0.1


@dataclass(frozen=True)
class Case:
    tokens: int
    timings: dict[str, Timing]
    best: str
    auto: str
    """What `auto` chooses without a tuning file."""
    auto_over_best: float


class Tuner:
    """Its calls are collective. Candidates share a group, and so its buffers, except that
    HCCL's mode is fixed as a group is made."""

    def __init__(
        self,
        stage: RankStage,
        shape: Shape,
        most_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        invariant: bool = False,
        credentials: Credentials | None = None,
    ) -> None:
        self._stage, self._shape, self._dtype = stage, shape, dtype
        stage.require_memory(4 * (shape.top_k + 1) * most_tokens * shape.hidden * dtype.itemsize)
        self._groups: dict[bool, ExpertGroup] = {}

        def add_group(offload: bool) -> Ranks:
            ranks = Ranks(stage.network, stage.device, None)
            self._groups[offload] = shape.group(
                stage,
                most_tokens,
                dtype=dtype,
                invariant=invariant,
                credentials=credentials,
                _setup=_Setup(ranks=ranks, offload=offload),
            )
            return ranks

        ranks = add_group(offload=False)
        if ranks.link_name == "torch/hccl" and not stage.total(
            not _choices.may_offload(stage.device)
        ):
            add_group(offload=True)
        self._leads_host = ranks.rank == stage.own_host[0]
        self.setting = setting = _choices.setting_of(
            ranks,
            stage.hosts,
            torch.empty(0, dtype=dtype, device=stage.device),
            (shape.experts, shape.hidden, shape.top_k),
            sealed=credentials is not None,
            invariant=invariant,
        )
        ways = [
            Choice(0, relay, pack)
            for relay in (False, True)[: 1 + setting.can_relay]
            for pack in (False, True)[: 1 + setting.can_pack]
        ]
        self._ways = {
            _name(way, offload): (way, offload) for offload in self._groups for way in ways
        }
        self._modelled = ways[:1]
        if len(ways) > 1:
            self._modelled = _choices.decide(
                ranks, stage.hosts, setting, stage.device, "auto", follow_tuning=False
            )

    def measure(self, tokens: int, seconds: float) -> Case:
        stage = self._stage
        inputs = self._shape.inputs(tokens, stage.device, self._dtype)
        trips = {name: partial(self._trip, *way, inputs) for name, way in self._ways.items()}

        def checked(name: str) -> None:
            check_round_trip(f"tune: {name}", trips[name](), inputs[0])

        cost = min(stage.slowest([stage.once(partial(checked, name)) for name in trips]))
        if cost < _SLOW_S:
            timings = stage.compare(trips, seconds)
        else:
            timings = stage.in_turns(trips, max(3, int(seconds / cost)))
        best = min(timings, key=lambda name: timings[name].median)
        auto = _name(choice_for(self._modelled, tokens), offload=True in self._groups)
        return Case(tokens, timings, best, auto, timings[auto].median / timings[best].median)

    def offload_wins(self, cases: list[Case]) -> bool | None:
        """By the geometric mean over the cases. None where there is no CCU to ask for."""
        if len(self._groups) == 1:
            return None
        times = [[c.timings[self._best(c, mode)].median for mode in (True, False)] for c in cases]
        return math.prod(on / off for on, off in times) < 1

    def keep(self, cases: list[Case]) -> list[Choice]:
        """Writes the winners on each host and returns them; none where there was no contest."""
        if len(self._ways) == 1:
            return []
        cases = sorted(cases, key=lambda case: case.tokens)
        # A winner holds for the counts that are nearer to its own, by ratio, than to another's.
        starts = [0, *(math.isqrt(a.tokens * b.tokens) + 1 for a, b in pairwise(cases))]
        offload = self.offload_wins(cases)
        winners = without_repeats(
            self._ways[case.best if offload is None else self._best(case, offload)][0]._replace(
                tokens=start
            )
            for case, start in zip(cases, starts, strict=True)
        )
        failure = None
        try:
            if self._leads_host:
                tuning.keep(self.setting, winners, offload)
        except Error as error:
            failure = error
        if self._stage.total(failure is not None):
            raise failure or Error("tune: another rank could not write its tuning file")
        return winners

    def close(self) -> None:
        for group in self._groups.values():
            group.close()

    def _best(self, case: Case, offload: bool) -> str:
        names = [name for name, (_, mode) in self._ways.items() if mode == offload]
        return min(names, key=lambda name: case.timings[name].median)

    def _trip(self, way: Choice, offload: bool, inputs: Inputs) -> torch.Tensor:
        self._groups[offload]._native.choose([way])
        return round_trip(self._groups[offload], inputs)


def _name(way: Choice, offload: bool) -> str:
    return way.name + "_ccu" * offload
