"""INT8 rows on one rank. `check_everything` sends them between ranks and hosts."""

import pytest
import torch
from ep_reference import make_tokens, quantise_to_int8
from ep_scenarios import FP8, OPTIONS, check_int8

from tokenferry import Error, ExpertGroup, InvalidArgument


@pytest.fixture
def group(device, backend):
    with ExpertGroup(device=device, backend=backend, **OPTIONS) as made:
        yield made


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("hidden", [1, 131, 7168])
def test_the_values_match_pytorchs_rounding(device, backend, dtype, hidden):
    check_int8(0, 1, device, {"backend": backend}, dtype=dtype, hidden=hidden, expert_alignment=4)


def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(group, device):
    x = torch.ones(3, 200, dtype=torch.bfloat16, device=device)
    x[0, 5], x[2, 199] = torch.inf, torch.nan
    ids = torch.tensor([[0, -1, -1, -1]] * 3, device=device)
    batch = group.dispatch(x, ids, ids.float(), wire_dtype=torch.int8)
    values = batch.x * batch.scales
    assert not values[::2].isfinite().any()
    torch.testing.assert_close(values[1], x[1].float())


def test_a_pair_must_agree_with_its_type(group, device):
    x, ids, weights = make_tokens(0, 5, **OPTIONS).to(device)
    values, scales = quantise_to_int8(x)
    with pytest.raises(InvalidArgument, match="x's scales must"):
        group.dispatch((values, scales.repeat(1, 2)), ids, weights)
    with pytest.raises(InvalidArgument, match="x's values must"):
        group.dispatch((values, scales), ids, weights, wire_dtype=FP8)


def test_a_backward_pass_is_refused(group, device):
    x, ids, weights = make_tokens(0, 5, **OPTIONS).to(device)
    batch = group.dispatch(x.requires_grad_(), ids, weights, wire_dtype=torch.int8)
    with pytest.raises(Error, match="rows sent in INT8 have no gradient"):
        group.combine(batch.x.bfloat16(), batch).sum().backward()


def test_a_compiled_graph_gives_the_same(device):
    tokens = make_tokens(0, 5, **OPTIONS).to(device)
    with ExpertGroup(device=device, static=True, **OPTIONS) as group, torch.no_grad():

        def layer(*tokens):
            return group.apply(
                *tokens, lambda b: (b.x * b.scales).bfloat16(), wire_dtype=torch.int8
            )

        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(*tokens), layer(*tokens))
