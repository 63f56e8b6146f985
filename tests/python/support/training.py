"""Runs transformers' Trainer in a rank of `run_ranks`."""

import os

import torch
import torch.distributed as dist
import transformers

GLOBAL_BATCH = 8


def as_under_torchrun():
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    transformers.logging.disable_progress_bar()


def make_trainer(model, folder, kind=None, **options):
    """A step has the same data on any number of ranks."""
    tokens = torch.randint(256, (64, 13), generator=torch.Generator().manual_seed(0))
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": GLOBAL_BATCH // 2 // dist.get_world_size(),
        "learning_rate": 1e-3,
        "max_grad_norm": 0.5,
        "max_steps": 3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    model.gradient_checkpointing_enable()
    arguments = transformers.TrainingArguments(str(folder), **(defaults | options))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = (kind or transformers.Trainer)(model, arguments, train_dataset=data)
    assert trainer.accelerator.num_processes == dist.get_world_size()
    return trainer


def history(trainer, resume=None):
    """Trains, and returns each step's loss and gradient norm."""
    trainer.train(resume_from_checkpoint=resume)
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return torch.tensor([[step["loss"], step["grad_norm"]] for step in steps])
