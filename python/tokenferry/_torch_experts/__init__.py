"""The "torch" back end of `ExpertGroup`: the engine routes on the host, and PyTorch moves rows."""

from tokenferry._torch_experts.group import TorchGroup

__all__ = ["TorchGroup"]
