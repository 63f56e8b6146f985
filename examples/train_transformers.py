"""Trains a MoE model with transformers' Trainer, its tokens exchanged by tokenferry.

    torchrun --nproc-per-node 2 examples/train_transformers.py MODEL runs
    torchrun --nproc-per-node 4 examples/train_transformers.py runs/checkpoint-4 runs --resume

It needs accelerate. The data are random tokens; put your own in their place.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.distributed.checkpoint import (
    load_optimizer_distributed,
    save_optimizer_distributed,
)
from transformers.trainer_utils import rotate_checkpoints

import tokenferry.integrations.transformers  # noqa: F401  # Registers the ep_implementation.

GLOBAL_BATCH = 8
COMPLETE = "complete"  # The file that is written last in a checkpoint.


class ResumableTrainer(Trainer):
    """Trainer saves only the weights of a model that is sharded at load time. This adds the
    optimiser and the schedule, in a form that any number of ranks can read."""

    optimizer: Any
    lr_scheduler: Any

    def __init__(self, model: Any, args: TrainingArguments, **others: Any) -> None:
        args.save_only_model = True  # Trainer's constructor insists.
        super().__init__(model, args, **others)
        args.save_only_model = False
        self._loaded_from = Path(model.name_or_path).resolve()

    def create_optimizer(self, *arguments: Any, **named: Any) -> Any:
        made = super().create_optimizer(*arguments, **named)
        # An adapter leaves the group without weight decay empty, and PyTorch cannot load that.
        made.param_groups[:] = [group for group in made.param_groups if group["params"]]
        return made

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:
            (folder / COMPLETE).unlink(missing_ok=True)  # An earlier run may have got this far.
        torch.distributed.barrier()
        # Older checkpoints must stay until this one is complete.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        torch.distributed.barrier()
        if self.args.should_save:
            for file in filter(Path.is_file, folder.rglob("*")):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            (folder / COMPLETE).touch()
            rotate_checkpoints(
                str(folder.parent), limit, self.state.best_model_checkpoint, use_mtime=True
            )

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_optimizer_distributed(self.model, self.optimizer.optimizer, f"{output_dir}/sharded")
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), f"{output_dir}/scheduler.pt")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            optimizer = self.optimizer.optimizer
            load_optimizer_distributed(self.model, optimizer, f"{checkpoint}/sharded")
            self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/scheduler.pt"))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint).resolve()
        adapter = (folder / "adapter_config.json").exists()
        if not adapter and folder != self._loaded_from:
            raise ValueError(f"to resume, load the model from {resume_from_checkpoint}")
        if not (folder / COMPLETE).exists():
            raise ValueError(f"{resume_from_checkpoint} is incomplete; resume from an earlier one")
        if adapter:  # Trainer can load that into a model from get_peft_model, but no other weights.
            super()._load_from_checkpoint(resume_from_checkpoint, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument("output", help="the folder for checkpoints")
    parser.add_argument("--resume", action="store_true", help="the model is such a checkpoint")
    options = parser.parse_args()
    ranks = int(os.environ["WORLD_SIZE"])

    parallel = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="tokenferry")
    model = AutoModelForCausalLM.from_pretrained(options.model, distributed_config=parallel)
    tokens = torch.randint(model.config.vocab_size, (64, 32), generator=torch.manual_seed(0))
    arguments = TrainingArguments(
        options.output,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=max(1, GLOBAL_BATCH // ranks),
        activation_checkpointing=True,
        max_steps=8,
        save_steps=4,
        logging_steps=1,
        use_cpu=not torch.accelerator.is_available(),
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = ResumableTrainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=options.model if options.resume else None)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
