"""The "torch" back end of `ExpertGroup`: the engine routes on the host, and PyTorch moves rows."""

from tokenferry.experts._torch.group import TorchGroup

__all__ = ["TorchGroup"]
