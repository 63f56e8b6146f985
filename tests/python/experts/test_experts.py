"""One rank: results and refusals."""

import weakref

import pytest
import torch
from ep_reference import DTYPES, check_round_trips, check_sum, make_tokens, run_experts
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenferry import ExpertGroup, InvalidArgument

OPTIONS = {"num_experts": 4, "hidden": 8, "top_k": 2, "max_tokens": 6}


@pytest.fixture
def group(device, backend):
    with ExpertGroup(device=device, backend=backend, **OPTIONS) as made:
        yield made


def assert_usable(group, device):
    tokens = make_tokens(0, 5, **OPTIONS)
    check_sum(group.apply(*tokens.to(device), run_experts), tokens, exact=True)


@settings(max_examples=60)
@given(
    options=st.fixed_dictionaries(
        {
            "num_experts": st.integers(1, 70),
            "hidden": st.integers(1, 300),
            "top_k": st.integers(1, 32),
            "dtype": st.sampled_from(DTYPES),
            "invariant": st.booleans(),
            "expert_alignment": st.integers(1, 9),
        }
    ),
    counts=st.lists(st.tuples(st.integers(0, 80)), min_size=1, max_size=3),
    seed=st.integers(0, 1000),
)
def test_matches_the_reference(device, backend, options, counts, seed):
    check_round_trips(0, 1, device, options | {"backend": backend}, counts, seed)


@pytest.mark.parametrize("hidden", [7168, 7171])
def test_matches_the_reference_at_full_size(device, backend, hidden):
    options = {"num_experts": 256, "hidden": hidden, "top_k": 8, "backend": backend}
    check_round_trips(0, 1, device, options, [[320], [33]])


def test_results_are_never_overwritten_while_they_are_held(device, backend):
    options = {"num_experts": 4, "hidden": 4096, "top_k": 2, "backend": backend}
    with ExpertGroup(device=device, **options) as group:
        held = []
        for seed in range(12):
            tokens = make_tokens(seed, 64, **options)
            y = group.apply(*tokens.to(device), run_experts)
            if seed % 3 == 0:
                held.append((y[:], tokens))  # A view alone must keep the memory.
    for y, tokens in held:
        check_sum(y, tokens, exact=True)


def test_the_dispatched_rows_can_be_freed_before_combine(group, device):
    tokens = make_tokens(1, 5, **OPTIONS)
    batch = group.dispatch(*tokens.to(device))
    out, rows = run_experts(batch), weakref.ref(batch.x)
    batch.x = None
    assert rows() is None
    check_sum(group.combine(out, batch), tokens, exact=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_experts": 0}, "num_experts must be from 1 to .*, got 0"),
        ({"hidden": -8}, "hidden must be from 1"),
        ({"hidden": 8.0}, "hidden must be a 64-bit whole number, got 8.0"),
        ({"hidden": 2**70}, "hidden must be a 64-bit whole number"),
        ({"top_k": 33}, "top_k must be from 1 to 32, got 33"),
        ({"max_tokens": 2**31}, "max_tokens must be from 1"),
        ({"expert_alignment": 0}, "expert_alignment must be from 1"),
        ({"dtype": torch.float64}, "bfloat16, float16 or float32, got float64"),
        ({"dtype": "bfloat16"}, "dtype must be a dtype, got str"),
        ({"device": "meta"}, "device must be 'cpu' or an accelerator that .*, got 'meta'"),
        ({"device": "gpu"}, "device must be 'cpu' or an accelerator that PyTorch knows"),
        ({"device": "cuda:99"}, "PyTorch sees"),
        ({"timeout": 0}, "timeout in seconds must be from"),
        ({"timeout": float("nan")}, "timeout in seconds must be from"),
        ({"timeout": "5"}, "timeout must be in seconds"),
        ({"invariant": "yes"}, "invariant must be a bool"),
        ({"backend": "hccl"}, "backend must be 'auto', 'native' or 'torch', got 'hccl'"),
        ({"max_rows": 5}, "max_rows needs static=True"),
        ({"group": "world"}, "group must be a ProcessGroup"),
    ],
)
def test_refuses_bad_options(backend, change, words):
    with pytest.raises(InvalidArgument, match=f"ExpertGroup: .*{words}"):
        ExpertGroup(**(OPTIONS | {"device": "cpu", "backend": backend} | change))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x, i, w: (x[:, :7], i, w), r"x must have shape \[tokens, 8\], got \[5, 7\]"),
        (lambda x, i, w: (x[0], i, w), "x must have shape"),
        (lambda x, i, w: (x.float(), i, w), "x must be bfloat16, got float32"),
        (lambda x, i, w: (x.tolist(), i, w), "x must be a tensor, got list"),
        (lambda x, i, w: (x.to("meta"), i, w), "x must be a plain, dense tensor .* on meta"),
        (lambda x, i, w: (x.to_sparse(), i, w), "x must be a plain, dense tensor"),
        (lambda x, i, w: (x.repeat(2, 1), i, w), "at most max_tokens = 6 rows, got 10"),
        (lambda x, i, w: (x, i[:4], w), r"topk_ids must have shape \[5, 2\], got \[4, 2\]"),
        (lambda x, i, w: (x, i.short(), w), "topk_ids must be int32 or int64, got int16"),
        (lambda x, i, w: (x, i * 0 + 4, w), r"from -1 to 3, got 4 at \[0, 0\]"),
        (lambda x, i, w: (x, i * 0 - 2, w), "from -1 to 3, got -2"),
        (lambda x, i, w: (x, i.long() * 0 + 2**32, w), "got 4294967296"),
        (lambda x, i, w: (x, i, None), "topk_weights must be a tensor, got NoneType"),
        (lambda x, i, w: (x, i, i), "topk_weights must be floating, got int32"),
    ],
)
def test_a_refused_dispatch_leaves_the_group_usable(group, device, spoil, words):
    with pytest.raises(InvalidArgument, match=f"dispatch: .*{words}"):
        group.dispatch(*spoil(*make_tokens(0, 5, **OPTIONS).to(device)))
    assert_usable(group, device)


def test_a_refused_combine_leaves_the_batch_open(group, device):
    tokens = make_tokens(0, 5, **OPTIONS)
    batch = group.dispatch(*tokens.to(device))
    with ExpertGroup(device=device, backend=group.backend, **OPTIONS) as other:
        foreign = other.dispatch(*tokens.to(device))
    for arguments, words in [
        ((batch.x[1:], batch), "expert_out must have shape"),
        ((batch.x.half(), batch), "expert_out must be bfloat16, got float16"),
        ((batch.x, foreign), "batch must come from this group's dispatch"),
        ((batch, batch.x), "batch must be a Batch, got Tensor"),
    ]:
        with pytest.raises(InvalidArgument, match=f"combine: {words}"):
            group.combine(*arguments)
    check_sum(group.combine(run_experts(batch), batch), tokens, exact=True)


def test_a_closed_group_says_so(group, device):
    group.close()
    with pytest.raises(ValueError, match="apply: the group is closed"):
        assert_usable(group, device)


@pytest.mark.gpu
def test_works_on_the_current_stream(backend):
    options = {"num_experts": 16, "hidden": 512, "top_k": 4, "backend": backend}
    tokens = make_tokens(0, 200, **options)
    x, ids, weights = tokens.to("cuda")
    with ExpertGroup(**options) as group, torch.cuda.stream(torch.cuda.Stream()):
        with pytest.raises(InvalidArgument, match=r"x must be .*on cuda:0, got .*cpu"):
            group.dispatch(tokens.x, ids, weights)
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        batch = group.dispatch(late.copy_(x), ids, weights)
        out, late_out = run_experts(batch), torch.zeros_like(batch.x)
        torch.cuda._sleep(10**8)
        check_sum(group.combine(late_out.copy_(out), batch), tokens, exact=True)
