"""A spread model under the usual training tools: each is right, or stops and says what to do."""

import copy
import io
import math
import warnings
from functools import partial

import published_models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from published_models import with_one_listed_expert
from ranks import run_ranks
from safetensors.torch import load, save
from tiny_models import assert_same, make_model, prompt
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from training import as_under_torchrun, history, make_trainer

from tokenferry import InvalidArgument, _native
from tokenferry.integrations.transformers import load_spread, spread_experts


def refused(words):
    return pytest.raises(InvalidArgument, match=f'{words}.*ep_implementation="tokenferry"')


def spread(name="qwen3_moe", group=None):
    model = make_model(name)
    spread_experts(model, group, timeout=60)
    return model


def loss_of(model, rank):
    ids = prompt(rank, 9, "cpu")
    return model(ids, labels=ids, use_cache=False).loss


def mean_loss(plain):
    ranks = dist.get_world_size()
    return sum(loss_of(plain, rank) for rank in range(ranks)) / ranks


def own_part(name, whole):
    if ".experts." not in name:
        return whole
    return whole.narrow(0, *_native.expert_run(len(whole), dist.get_world_size(), dist.get_rank()))


def assert_same_gradients(model, plain):
    expected = {n: own_part(n, p.grad) for n, p in plain.named_parameters() if p.requires_grad}
    assert_same({n: p.grad for n, p in model.named_parameters() if p.requires_grad}, expected)


class Task(nn.Module):
    """As Lightning's modules, it puts a prefix before every name."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *inputs, **named):
        return self.net(*inputs, **named)


def ddp_and_clipping(rank, name):
    plain, model = make_model(name), spread(name)
    DistributedDataParallel(model)  # A second wrapper must not scale twice.
    wrapped = DistributedDataParallel(Task(model))
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, plain)]
    for norm_type in (2.0, math.inf, 1.0):
        with wrapped.no_sync():
            loss_of(wrapped, rank).backward()
        loss_of(wrapped, rank).backward()
        (2 * mean_loss(plain)).backward()
        assert_same_gradients(model, plain)
        norms = [clip_grad_norm_(one.parameters(), 0.1, norm_type) for one in (model, plain)]
        assert_same(*norms)
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    heads = [torch.empty_like(model.lm_head.weight) for _ in range(dist.get_world_size())]
    dist.all_gather(heads, model.lm_head.weight.detach())
    assert all(torch.equal(head, heads[0]) for head in heads)

    loss_of(wrapped, rank).backward()
    if rank == 0:
        model.model.layers[1].mlp.experts.down_proj.grad.fill_(math.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


def ddp_by_hand(rank):
    """A caller who hides the experts from DDP gets their summed gradients, and scales them."""
    plain, model = make_model("qwen3_moe"), spread()
    experts = {name: p for name, p in model.named_parameters() if ".experts." in name}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(experts))
    wrapped = DistributedDataParallel(model)
    loss_of(wrapped, rank).backward()
    for weight in experts.values():
        weight.grad /= 2
    mean_loss(plain).backward()
    assert_same_gradients(model, plain)
    own = [weight.grad for weight in experts.values()]
    assert_same(nn.utils.get_total_norm(own), torch.cat([one.flatten() for one in own]).norm())


def ddp_refusals(rank):
    wrapped = DistributedDataParallel(make_model("qwen3_moe"))
    with spread_experts(wrapped.module), refused("after the call"):
        loss_of(wrapped, rank)
    model = spread()
    for name, weight in model.named_parameters():
        weight.requires_grad_(".experts." in name)
    with refused("only experts are trained"):
        DistributedDataParallel(model)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def state_dicts(rank, folder):
    plain, model = make_model("qwen3_moe"), spread()
    state = model.state_dict()
    assert_same(dict(state), {n: own_part(n, one) for n, one in plain.state_dict().items()})
    copies = [
        through_a_file(state),
        copy.deepcopy(state),
        {name: one.detach().cpu().clone() for name, one in state.items()},
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)),
    ]
    for own in copies:
        first = [own]
        dist.broadcast_object_list(first)
        if rank > 0:
            with refused("experts of rank 0 of 2"):
                model.load_state_dict(first[0])
        with pytest.raises(RuntimeError, match="size mismatch"):
            make_model("qwen3_moe").load_state_dict(own, strict=False)
    for own in (copies[0], copies[1], load(save(state))):
        for weight in model.parameters():
            weight.data.zero_()
        model.load_state_dict(own)
        assert_same(loss_of(model, rank), loss_of(plain, rank))
    model.load_state_dict(copies[1], assign=True)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}

    for write in (
        lambda: dcp.save(state, checkpoint_id=folder / "dcp"),
        lambda: dcp.async_save(state, checkpoint_id=folder / "dcp").result(),
        lambda: dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder / "dcp")).result(),
    ):
        with pytest.raises(dcp.CheckpointException, match="only one rank's experts"):
            write()
    for saver, given in ((model, None), (model.model, None), (model, state)):
        with refused("only this rank's experts"):
            saver.save_pretrained(folder / "partial", state_dict=given)
    assert not (folder / "partial").exists()

    gathered = dict(state)
    for name in (name for name in state if ".experts." in name):
        parts = [torch.empty_like(state[name]) for _ in range(2)]
        dist.all_gather(parts, state[name])
        gathered[name] = torch.cat(parts)
    model.save_pretrained(folder / "whole", state_dict=gathered)
    dist.barrier()
    assert_same(type(plain).from_pretrained(folder / "whole").state_dict(), plain.state_dict())


def fsdp(rank):
    mesh = init_device_mesh("cpu", (2,))
    with refused("sharded already"):
        spread_experts(fully_shard(make_model("qwen3_moe"), mesh=mesh))
    model = fully_shard(spread(), mesh=mesh)
    with refused("FSDP"):
        model.state_dict()
    with refused("FSDP"):
        loss_of(model, rank)

    plain, model = make_model("qwen3_moe"), spread()
    experts = {p for name, p in model.named_parameters() if ".experts." in name}
    fully_shard(model, mesh=mesh, ignored_params=experts)
    loss_of(model, rank).backward()
    for weight in experts:
        weight.grad /= 2
    mean_loss(plain).backward()
    gradients = ([weight.grad for weight in one.parameters()] for one in (model, plain))
    assert_same(*map(nn.utils.get_total_norm, gradients))


def optimisers(rank):
    model = make_model("qwen3_moe")
    early = torch.optim.AdamW(model.parameters())
    spread_experts(model)
    loss_of(model, rank).backward()
    with refused("made before the call"):
        early.step()
    with warnings.catch_warnings(action="ignore"):
        from torch.distributed.optim import ZeroRedundancyOptimizer
    with refused("ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD).step()

    model.zero_grad()
    for name, weight in model.named_parameters():
        weight.requires_grad_(".experts." not in name)
    loss_of(model, rank).backward()
    head = model.lm_head.weight.detach().clone()
    early.step()  # With frozen experts it misses nothing.
    assert not torch.equal(head, model.lm_head.weight)


def overflows(rank, model):
    wrapped = DistributedDataParallel(model)
    for fused in (False, True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for overflow in (True, False):
            head = model.lm_head.weight.detach().clone()
            scaler.scale(loss_of(wrapped, rank)).backward()
            if overflow and rank == 0:
                next(model.model.layers[1].mlp.experts.parameters()).grad.fill_(math.inf)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert (scaler.get_scale(), torch.equal(head, model.lm_head.weight)) == (2, overflow)


def a_rank_without_a_listed_expert(rank, folder):
    plain, model = with_one_listed_expert(), with_one_listed_expert()
    with spread_experts(model, timeout=60) as handle:
        handle.save_pretrained(folder / "listed")
        assert_same(published_models.read_tensors(folder / "listed"), dict(plain.state_dict()))
        wrapped = DistributedDataParallel(model)
        loss_of(wrapped, rank).backward()
        mean_loss(plain).backward()
        assert_same(*(clip_grad_norm_(one.parameters(), 0.1) for one in (model, plain)))
        overflows(rank, model)


def bare_experts(rank):
    plain, experts = (make_model("qwen3_moe").model.layers[1].mlp.experts for _ in range(2))
    inputs = torch.randn(2, 32) + rank, torch.tensor([[0, 7, 3], [1, 2, 4]]), torch.rand(2, 3)
    with spread_experts(experts, timeout=60):
        assert len(experts.down_proj) == len(plain.down_proj) // 2
        assert_same(experts(*inputs), plain(*inputs))


def with_pytorch(rank, folder):
    overflows(rank, spread())
    a_rank_without_a_listed_expert(rank, folder)
    bare_experts(rank)
    ddp_and_clipping(rank, "deepseek_v3")
    ddp_by_hand(rank)
    ddp_refusals(rank)
    state_dicts(rank, folder)
    fsdp(rank)
    optimisers(rank)


def test_the_tools_of_pytorch_are_right_or_refused(tmp_path):
    run_ranks(2, with_pytorch, tmp_path)


def lora(rank, folder):
    from peft import LoraConfig, PeftModel, get_peft_model

    def on_experts():
        return LoraConfig(r=2, target_modules=[], target_parameters=["mlp.experts.down_proj"])

    def on_attention(model):
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return get_peft_model(model, config)

    adapted = get_peft_model(make_model("qwen3_moe"), on_experts())
    with pytest.raises(InvalidArgument, match="adapter on the experts"):
        spread_experts(adapted)
    spread_experts(adapted.merge_and_unload()).close()
    with pytest.raises(InvalidArgument, match="adapter on the experts"):
        get_peft_model(spread(), on_experts())
    for saved in ("experts", "mlp"):
        config = partial(LoraConfig, target_modules=["q_proj"], modules_to_save=[saved])
        with pytest.raises(InvalidArgument, match="adapter on the experts"):
            get_peft_model(spread(), config())
        with pytest.raises(InvalidArgument, match=r"adapter on the experts|must hold just"):
            spread_experts(get_peft_model(make_model("qwen3_moe"), config()))
    biased = with_one_listed_expert(mlp_bias=True)
    with spread_experts(biased), refused('bias="all"'):
        config = LoraConfig(target_modules=["q_proj"], bias="all")
        get_peft_model(biased, config).save_pretrained(folder / "biased")

    plain, first = (on_attention(make_model("qwen3_moe")) for _ in range(2))
    spread_experts(first)
    mean_loss(plain).backward()
    for model in (first, on_attention(spread())):
        wrapped = DistributedDataParallel(model)
        loss_of(wrapped, rank).backward()
        assert_same_gradients(model, plain)
    first.save_pretrained(folder / f"adapter{rank}")
    loaded = PeftModel.from_pretrained(make_model("qwen3_moe"), folder / f"adapter{rank}")
    assert_same(loss_of(loaded, rank), loss_of(plain, rank))


def accelerate_checkpoints(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(spread())
    with refused("accelerate's save_state"):
        accelerator.save_state(folder)
    with refused("accelerate's save_model"):
        accelerator.save_model(model, folder)
    assert not list(folder.iterdir())
    (folder / "model.safetensors").write_bytes(save(model.module.state_dict()))
    with refused("accelerate's load_state"):
        accelerator.load_state(folder)


def with_transformers(rank, folder):
    as_under_torchrun()
    transformers.logging.set_verbosity_error()
    lora(rank, folder)
    plain = make_model("qwen3_moe")
    assert_same(*(history(make_trainer(one, folder)) for one in (spread(), plain)))
    with refused("Trainer's checkpoints"):
        make_trainer(spread(), folder, save_strategy="epoch").train()
    listed = with_one_listed_expert()
    with spread_experts(listed), refused("Trainer's checkpoints"):
        make_trainer(listed, folder, save_strategy="epoch").train()
    plain.save_pretrained(folder / "whole")  # Only rank 0 writes.
    dist.barrier()
    with refused("resume_from_checkpoint"):
        make_trainer(spread(), folder).train(resume_from_checkpoint=str(folder / "whole"))
    accelerate_checkpoints(folder / f"accelerate{rank}")


def test_trainer_and_lora_are_right_or_refused(tmp_path):
    run_ranks(2, with_transformers, tmp_path)


def loaded_and_saved(rank, folder):
    """Experts in an `nn.ModuleList` have other names on each rank."""
    for name in ("listed", "llama4"):
        load_plainly = partial(
            transformers.AutoModelForCausalLM.from_pretrained, trust_remote_code=True
        )
        with load_spread(folder / name, device="cpu", trust_remote_code=True) as loaded:
            plain, model = load_plainly(folder / name), loaded.model
            wrapped = DistributedDataParallel(model)
            loss_of(wrapped, rank).backward()
            mean_loss(plain).backward()
            assert_same(*(clip_grad_norm_(one.parameters(), 0.5) for one in (model, plain)))
            for one in (model, plain):
                torch.optim.SGD(one.parameters(), lr=1).step()
            with refused("only this rank's experts"):
                model.save_pretrained(folder / "partial")
            loaded.save_pretrained(folder / f"trained_{name}")
        dist.barrier()
        if rank == 0:
            assert_same(load_plainly(folder / f"trained_{name}").state_dict(), plain.state_dict())


@pytest.mark.slow
def test_a_model_from_load_spread_trains_and_saves(tmp_path):
    published_models.write_listed(tmp_path / "listed")
    published_models.write_llama4(tmp_path / "llama4")
    run_ranks(2, loaded_and_saved, tmp_path, variables={"HF_MODULES_CACHE": str(tmp_path)})


def on_more_ranks(rank):
    ddp_and_clipping(rank, "gpt_oss")  # Its experts do not divide among the ranks.
    ddp_and_clipping(rank, "mixtral")  # Two ranks have none.
    pair, _ = dist.new_subgroups(2)
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    model = spread(group=pair)
    with refused("must have the experts' ranks"):
        DistributedDataParallel(model)
    assert not DistributedDataParallel(model, process_group=replicas).parameters_to_ignore


@pytest.mark.slow
def test_ddp_with_uneven_experts_and_with_subgroups():
    run_ranks(4, on_more_ranks)


def test_one_rank_has_the_whole_model_and_refuses_nothing(tmp_path):
    model = spread()
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
