"""Ranks start calls in one order and wait for them in any, forward and backward."""

import gc
import random
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from ranks import run_ranks
from torch.distributed.nn.functional import all_reduce
from torch.utils.checkpoint import checkpoint

from tokenferry import ExpertGroup

EXPERTS, HIDDEN, TOP_K = 5, 4, 2
OPTIONS = {"num_experts": EXPERTS, "hidden": HIDDEN, "top_k": TOP_K, "max_tokens": 6}
KINDS = {"static": {"static": True}, "native": {}, "torch": {"backend": "torch"}}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def make_group(device, kind):
    return ExpertGroup(device=device, dtype=torch.float32, timeout=60, **OPTIONS, **KINDS[kind])


def experts(scales, batch):
    rows = torch.arange(len(batch.x), dtype=torch.int32, device=batch.x.device)
    local = torch.bucketize(rows, batch.offsets[1:], right=True)
    return (batch.x * scales[torch.tensor([*batch.experts, 0], device=rows.device)[local]]).tanh()


def plain_layer(scales, x, ids, weights):
    return ((x[:, None] * scales[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)


class Program:
    """Microbatches that each pass one or two layers. All ranks share `steps`, the order of starts.

    Some microbatches have no gradient of their own, and some are left out of the loss. All have the
    same shapes, so that swapped gradients would fit. With several groups, the microbatches take
    turns among them, and all-reduces, which block in both passes, come between the starts.
    """

    def __init__(self, seed, ranks, device, groups=1):
        self.seed, choices = seed, random.Random(seed)
        count = choices.randint(2, 4)
        self.layers = [choices.randint(1, 2) for _ in range(count)]
        self.in_loss = [0, *(m for m in range(1, count) if choices.random() < 0.8)]
        trained = [(True, True)] + [
            (choices.random() < 0.8, choices.random() < 0.7) for _ in range(1, count)
        ]
        queues = [
            [
                (kind, m)
                for _ in range(layers)
                for kind in (["apply"] if choices.random() < 0.2 else ["dispatch", "combine"])
            ]
            for m, layers in enumerate(self.layers)
        ]
        queues += [[(kind, 0)] for kind in ("dropped", "no_grad") if choices.random() < 0.4]
        queues += [[("all_reduce", 0)] for _ in range(2 * (groups > 1))]
        self.steps, self.ranks = [], ranks
        while queues := [queue for queue in queues if queue]:
            self.steps.append(choices.choice(queues).pop(0))

        generator = torch.Generator().manual_seed(seed)

        def leaf(*shape, trains=True):
            return torch.randn(shape, generator=generator).to(device).requires_grad_(trains)

        self.scales = leaf(EXPERTS, HIDDEN)
        self.x, self.ids, self.weights = [], [], []
        for tokens in (choices.choice([0, 3, 6, 6]) for _ in range(ranks)):
            ids = torch.randint(-1, EXPERTS, (count, tokens, TOP_K), generator=generator)
            self.ids.append(ids.to(device))
            self.x.append([leaf(tokens, HIDDEN, trains=x) for x, _ in trained])
            self.weights.append([leaf(tokens, TOP_K, trains=w) for _, w in trained])

    def loss(self, ys):
        return sum((m + 1) * (ys[m] + 1).square().sum() for m in self.in_loss)

    def plain(self, rank):
        ys = list(self.x[rank])
        for m, layers in enumerate(self.layers):
            for _ in range(layers):
                ys[m] = plain_layer(self.scales, ys[m], self.ids[rank][m], self.weights[rank][m])
        return self.loss(ys) + self.ranks * self.steps.count(("all_reduce", 0))

    def run(self, groups, rank, most_parts, *xs):
        own = random.Random(f"{self.seed} {rank}")
        values, handles, reduced = list(xs), {}, 0

        def wait(microbatches):
            own.shuffle(microbatches)
            for m in microbatches:
                values[m] = handles.pop(m).wait()

        for kind, m in self.steps:
            wait([other for other in handles if other == m or own.random() < 0.3])
            routing = self.ids[rank][m], self.weights[rank][m]
            group = groups[m % len(groups)]
            if kind == "all_reduce":
                reduced += all_reduce(torch.ones((), requires_grad=True))
            elif kind == "dropped":
                unused = group.dispatch(xs[m], *routing, wait=False)
                if len(groups) > 1 and own.random() < 0.5:
                    unused.wait()
                del unused
            elif kind == "no_grad":
                with torch.no_grad():
                    group.dispatch(xs[m], *routing)
            elif kind == "apply":
                work, parts = partial(experts, self.scales), own.randint(1, most_parts)
                values[m] = group.apply(values[m], *routing, work, parts=parts)
            else:
                at_once = own.random() < 0.2
                if kind == "dispatch":
                    result = group.dispatch(values[m], *routing, wait=at_once)
                else:
                    result = group.combine(experts(self.scales, values[m]), values[m], wait=at_once)
                (values if at_once else handles)[m] = result
        wait(list(handles))
        return self.loss(values) + reduced


def check_program(groups, rank, ranks, device, kind, seed):
    program = Program(seed, ranks, device, len(groups))
    leaves = [t for t in (*program.x[rank], *program.weights[rank]) if t.requires_grad]
    losses = [program.plain(r) for r in range(ranks)]
    *expected, scales = torch.autograd.grad(
        sum(losses), [*leaves, program.scales], materialize_grads=True
    )
    run = partial(program.run, groups, rank, 1 if kind == "static" else 3)
    mode = ("plain", "retained", "checkpoint", "reentrant")[seed % 4]
    if mode in ("checkpoint", "reentrant"):
        run = partial(checkpoint, run, use_reentrant=mode == "reentrant")
    loss = run(*program.x[rank])
    passes = 2 if mode == "retained" else 1
    for left in reversed(range(passes)):
        (loss / passes).backward(retain_graph=left > 0)
    for group in groups:
        group.check()
    found = [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]
    held = groups[0].local_experts
    torch.testing.assert_close(
        (loss, found, program.scales.grad[held]),
        (losses[rank], expected, scales[held]),
        msg=lambda text: f"{kind} group, seed {seed}: {text}",
        **CLOSE,
    )


def check_handle_around_a_checkpoint(group, rank, device, reentrant, place):
    """A call starts before a checkpoint, and this rank waits for it at `place`."""
    program = Program(100, 3, device)
    scales, ids, weights = program.scales, program.ids[rank][0], program.weights[rank][0]
    first = program.x[rank][0]
    second = (first.detach() + 1).requires_grad_()
    layer = partial(plain_layer, scales, ids=ids, weights=weights)
    expected = torch.autograd.grad(layer(first).sum() + 100 * layer(second).sum(), (first, second))

    def region(x):
        if place == "inside":
            going.wait()
        return group.apply(x, ids, weights, partial(experts, scales))

    going = group.dispatch(first, ids, weights, wait=False)
    if place == "before":
        going.wait()
    y = checkpoint(region, second, use_reentrant=reentrant)
    batch = going.wait()
    (group.combine(experts(scales, batch), batch).sum() + 100 * y.sum()).backward()
    group.check()
    torch.testing.assert_close((first.grad, second.grad), expected, **CLOSE)


def in_own_orders(rank, ranks, device, seeds):
    for kind in KINDS:
        with make_group(device, kind) as group:
            for seed in seeds:
                check_program([group], rank, ranks, device, kind, seed)
            with make_group(device, kind) as other:
                for seed in seeds[: 16 if kind == "static" else 4] if ranks > 1 else ():
                    check_program([group, other], rank, ranks, device, kind, seed)
            places = ["before", "after", "inside"]
            check_handle_around_a_checkpoint(group, rank, device, False, places[rank])
            check_handle_around_a_checkpoint(group, rank, device, True, places[rank % 2])


def test_random_programs_match_the_plain_layers(device):
    in_own_orders(0, 1, device, range(4))
    run_ranks(3, in_own_orders, 3, device, range(24))


def beside_other_collectives(rank, device):
    ids = torch.tensor([[0, 4]] * 3, device=device)
    xs = [torch.ones(3, HIDDEN, device=device, requires_grad=True) for _ in range(4)]
    with make_group(device, "static") as a, make_group(device, "static") as b:
        going = [
            g.dispatch(x, ids, ids.float(), wait=False)
            for g, x in zip((a, b, a, b), xs, strict=True)
        ]
        order = ((1, 3, 0, 2), (0, 2, 1, 3))[rank]
        sum((call + 1) * going[call].wait().x.sum() for call in order).backward()
        assert [x.grad.unique().tolist() for x in xs] == [[2], [4], [6], [8]]

        # Only rank 0 finishes the second dispatch, and only it waits after the all-reduce.
        batch = a.dispatch(xs[0], ids, ids.float())
        unused = a.dispatch(xs[1], ids, ids.float(), wait=False)
        coming = a.combine(batch.x, batch, wait=False)
        (unused, coming)[rank].wait()
        reduced = all_reduce(torch.ones((), requires_grad=True))
        (coming.wait().sum() + reduced).backward()
        a.check()
        assert xs[0].grad.unique().tolist() == [2 + 4]


def test_a_static_group_blocks_only_where_all_ranks_do(device):
    run_ranks(2, beside_other_collectives, device)


class Recorder:
    """Notes when an engine's calls start and finish."""

    def __init__(self, native, events):
        self._native, self._events = native, events

    def __getattr__(self, name):
        if name in ("scatter", "combine", "finish"):
            self._events.append("finish" if name == "finish" else "start")
        return getattr(self._native, name)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_gradients_travel_beside_what_ran_beside_their_calls(device, backend, order):
    program, events = Program(1, 1, device), []
    x, ids, weights = program.x[0][0], program.ids[0][0], program.weights[0][0]
    with make_group(device, backend) as group:
        group._calls.native = Recorder(group._calls.native, events)
        going = [group.dispatch(x, ids, weights, wait=False) for _ in order]
        beside = x * 2
        beside.register_hook(lambda _: events.append("work"))
        loss = sum(going[call].wait().x.sum() for call in order) + beside.sum()
        events.clear()
        loss.backward()
    assert events == ["start", "start", "work", "finish", "finish"]


def test_a_static_group_overlaps_one_gradient_in_each_direction(device):
    program, events = Program(1, 1, device), []
    x, ids, weights = program.x[0][0], program.ids[0][0], program.weights[0][0]

    def beside(handle):
        work = x * 2
        work.register_hook(lambda _: events.append("work"))
        return work.sum(), handle.wait()

    with make_group(device, "static") as group:
        first, batch = beside(group.dispatch(x, ids, weights, wait=False))
        second, y = beside(group.combine(batch.x, batch, wait=False))
        for link in (batch.x.grad_fn.link, y.grad_fn.link):
            link.native = Recorder(link.native, events)
        (first + second + y.sum()).backward()
    assert events == ["start", "work", "finish"] * 2


def test_a_failed_backward_pass_leaves_no_gradients_for_the_next(device, backend):
    xs = [torch.ones(3, HIDDEN, device=device, requires_grad=True) for _ in range(2)]
    ids = torch.zeros(3, TOP_K, dtype=torch.int64, device=device)
    with make_group(device, backend) as group:
        going = [group.dispatch(x, ids, ids.float(), wait=False) for x in xs]
        second = going[1].wait().x
        first = going[0].wait().x
        for factor, outcome in ((0, pytest.raises(ZeroDivisionError)), (5, nullcontext())):
            with second.register_hook(lambda g, by=factor: g * (by // by)), outcome:
                (factor * first.sum() + second.sum()).backward(retain_graph=True)
    assert [x.grad.unique().tolist() for x in xs] == [[5 * TOP_K], [TOP_K]]


def test_a_graph_is_freed_without_the_collector(device, backend):
    program = Program(1, 1, device)
    with make_group(device, backend) as group:
        gc.disable()
        try:
            batch = group.dispatch(program.x[0][0], program.ids[0][0], program.weights[0][0])
            link = weakref.ref(batch.x.grad_fn.link)
            group.combine(batch.x, batch).sum().backward(retain_graph=True)
            del batch
            assert link() is None
        finally:
            gc.enable()
