"""A spread model that goes on without a rank.

The ranks count their steps, each one exchange. After a loss they are at most a step apart. They
agree on the survivors, work out a placement from what each says that it holds, read what is
missing, and repeat the step that any of them lacks.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from tokenferry.errors import InvalidArgument, PeerLost
from tokenferry.experts import ExpertGroup
from tokenferry.experts._elastic.membership import Membership
from tokenferry.experts._elastic.view import View
from tokenferry.integrations.transformers._checksums import ExpertChecksums, dense_checksum
from tokenferry.integrations.transformers._experts import BaseExperts
from tokenferry.integrations.transformers._keepalive import Announcements
from tokenferry.integrations.transformers._placement import Lists, mended
from tokenferry.integrations.transformers._rereading import Checkpoint
from tokenferry.integrations.transformers._saving import save_whole
from tokenferry.integrations.transformers._serving import SpreadExperts
from tokenferry.integrations.transformers._shared import SharedExpert
from tokenferry.integrations.transformers._together import Together


class _State(NamedTuple):
    """What a rank tells the others in a recovery."""

    steps: int
    next: int
    voting: bool
    last: tuple[int, bool]
    serves: int
    saves: int
    spare_slots: int
    checkpoint: str
    held: Lists


class ElasticSpread(SpreadExperts):
    def __init__(
        self,
        membership: Membership,
        checkpoint: Checkpoint,
        model: nn.Module,
        layers: list[BaseExperts],
        *arguments: Any,
    ) -> None:
        self._membership, self._checkpoint = membership, checkpoint
        self._fingerprint = f"{checkpoint.fingerprint()}-{dense_checksum(model, layers):x}"
        self._checksums = ExpertChecksums(membership.keys, membership.rank, layers)
        self._steps = self._saves = self._spare_slots = 0
        self._voting = False  # Whether the next step is a vote of `serve()`.
        self._last = (0, False)  # The last step's layer, and whether any rank had a token in it.
        super().__init__(model, layers, *arguments)
        self._for_inference = True
        self._form = self._forms()
        try:
            with self._exchanging(), torch.no_grad():
                if membership.view is not None:
                    with suppress(PeerLost):
                        membership.keys.delete("serving")  # An earlier model's.
                        self._checksums.publish(membership.view.gone)
                self._group_for(self._layers[0])
                if membership.view is None:
                    self._recover(joining=True)
                    if self._voting:
                        self._any_rank_goes_on(this_one=True)
                elif membership.view.gone:  # Lost before this model was loaded.
                    self._recover()
        except BaseException:
            self.close()
            raise

    @property
    def members(self) -> list[int]:
        return self._view.members.copy()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        if Path(folder).resolve() == self._checkpoint.files[0].parent.resolve():
            raise InvalidArgument(
                "save_pretrained: with elastic=True, folder must not be the model's own, from which"
                " lost experts are read"
            )
        with self._exchanging():
            self.serve()
            with self._admitting_nobody():
                saves = self._saves
                while self._saves == saves:
                    self._try_to_save(folder)

    def _try_to_save(self, folder: str | os.PathLike[str]) -> None:
        view = self._view
        together = Together("save_pretrained", self._membership.patient_ranks())
        try:
            save_whole(self.model, self._layers, together, folder, view.epoch)
            self._saves += 1
            return
        except PeerLost as error:
            lost = self._membership.noted(error, view)
        saves, apart = self._saves, self._recover()
        if not apart and self._saves == saves and self._view.members == view.members:
            raise lost  # Some rank is not saving.

    @contextmanager
    def _admitting_nobody(self) -> Iterator[None]:
        self._membership.admits = False
        try:
            yield
        finally:
            self._membership.admits = True

    def _move_experts(self, spare_slots: int, max_moves: int | None) -> int:
        """A loss ends the moves where they are. It clears all ranks' counts, so a rank that had
        not yet begun to move finds nothing to do."""
        self._spare_slots = spare_slots
        with suppress(PeerLost):
            return super()._move_experts(spare_slots, max_moves)
        self._recover()
        return 0

    def _step(
        self,
        index: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        shared: SharedExpert | None = None,
    ) -> torch.Tensor | None:
        while True:
            try:
                y = super()._step(index, x, ids, weights, shared)
                break
            except PeerLost:
                pass
            self._recover()
        self._steps += 1
        self._last = (index, y is not None)
        self._voting = y is None and not self._voting
        return y

    def _recover(self, joining: bool = False) -> bool:
        """Returns whether ranks were a step apart. Raises if this rank cannot go on."""
        apart = False
        while True:
            view = self._membership.recover(self._own_state())
            states = {rank: _State(*state) for rank, state in view.states.items()}
            ahead = max(states.values(), key=lambda state: state.steps)
            behind = min(state.steps for state in states.values())
            apart |= behind < ahead.steps
            self._saves = max(state.saves for state in states.values())
            self._spare_slots = max(state.spare_slots for state in states.values())
            try:
                if joining:
                    self._take_over(ahead)
                    joining = False
                self._mend(view, states)
                self._membership.patient_ranks().gather(b".")  # Some read for longer than others.
                if self._steps > behind:
                    self._repeat_last_step()
                return apart
            except PeerLost as lost:
                self._membership.noted(lost, view)
            except BaseException as error:  # The others must not count on this rank's experts.
                self._membership.give_up(f"this rank left, after {type(error).__name__}: {error}")
                raise

    def _own_state(self) -> _State:
        return _State(
            *(self._steps, self._next, self._voting, self._last, self._serves, self._saves),
            self._spare_slots,
            self._fingerprint,
            [list(layer.own) for layer in self._layers],
        )

    def _take_over(self, state: _State) -> None:
        if state.checkpoint != self._fingerprint:
            raise InvalidArgument(
                "load_spread: a rank that joins must load the checkpoint that the others have, in"
                " the same dtype"
            )
        self._checksums.check_own()
        self._steps, self._next, self._voting, self._last, self._serves, *_ = state

    def _mend(self, view: View, states: dict[int, _State]) -> None:
        for index, one in enumerate(self._placements):
            held = {
                rank: states[rank].held[index] if rank in states else one.first_lists[rank]
                for rank in view.members
            }
            lists = mended(held, one.first_lists, self._spare_slots)
            lacking = set(lists[self._membership.rank]) - set(one.layer.own)
            read = self._checkpoint.read(one.layer.name, list(lacking))
            self._checksums.check(one.layer.name, read, one.first_lists)
            one.switch(lists, read)
            one.take_counts()
            one.recovered = True

    def _repeat_last_step(self) -> None:
        """For the ranks that lack it. They must also learn again whether any rank had a token."""
        following, (self._next, tokens) = self._next, self._last
        try:
            with torch.no_grad():
                super()._step(self._next, *self._no_choices(int(tokens)))
        finally:
            self._next = following

    @property
    def _view(self) -> View:
        assert self._membership.view is not None
        return self._membership.view

    def _forms(self) -> list[tuple[torch.dtype, torch.device]]:
        return [(layer.weight.dtype, layer.weight.device) for layer in self._layers]

    def _new_group(self, layer: BaseExperts) -> ExpertGroup:
        if self._forms() != self._form:
            raise InvalidArgument(
                "load_spread: with elastic=True the model must not be moved or cast, since a rank"
                " that joins serves at once; pass device and dtype to load_spread"
            )
        return super()._new_group(layer)

    def _announcements(self, group: dist.ProcessGroup | None) -> Announcements:
        membership = self._membership

        def announced() -> str | None:
            if membership.usable is None and not membership.dropped:
                return self._state()  # An idle rank must take part in a recovery.
            with suppress(PeerLost):
                return (membership.keys.get("serving") or b"").decode()
            return None

        def announce(state: str) -> None:
            with suppress(PeerLost):
                membership.keys.set("serving", state.encode())

        return Announcements(announce, announced)
