"""Tells communication from computation, by the names in a profiler's trace."""

import re
from functools import lru_cache
from typing import NamedTuple

from tokenferry.report.model import ALLTOALL, COLLECTIVES, text

COMPUTE = "compute"

_LIBRARY = re.compile(r"(?:nccl|rccl|msccl)(?:Dev|Sym\w?)?Kernel|^hcom_|^gloo:|^mpi:")
_ALLTOALL = re.compile(r"all_?to_?all|all2all|^a2a", re.IGNORECASE)
_PAIRWISE = re.compile(r"send|recv|receive", re.IGNORECASE)
# DeepEP under its two names and its hybrid branch; pplx; FlashInfer and TensorRT-LLM; Ascend.
_EXPERT_LIBRARY = re.compile(
    r"deep_ep::|dpsk::ep::|hybrid_ep::|^(dispatch|combine)Kernel$|moe_?(a2a|alltoall)"
    r"|MoeDistribute(Dispatch|Combine)",
    re.IGNORECASE,
)
_REDUCTION = re.compile(
    r"all_?reduce|all_?gather|reduce_?scatter|cross_device_reduce", re.IGNORECASE
)
_PRODUCT = re.compile(r"gemm|matmul", re.IGNORECASE)
_NPU_HELPER = re.compile(r"^hccl|AicpuKernel", re.IGNORECASE)


class Kernel(NamedTuple):
    kind: str
    name: str
    together: bool = False
    """Whether all ranks of a group run it at once."""


@lru_cache(maxsize=1 << 14)
def classify(name: str, collective: str = "") -> Kernel | None:
    """`collective` is what PyTorch says that an NCCL kernel ran. None is neither kind of work."""
    # A template's arguments may name anything.
    bare = re.split(r"[<(]", name.replace("(anonymous namespace)::", "").removeprefix("void "))[0]
    if _LIBRARY.search(bare):
        shown = text(f"nccl:{collective}" if collective else re.sub(r"_+\d[\d_]*$", "", bare))
        operation = collective or bare
        # NCCL runs an all-to-all as SendRecv.
        if _ALLTOALL.search(operation) or (not collective and "_SendRecv" in bare):
            return Kernel(ALLTOALL, shown, together=True)
        if _PAIRWISE.search(operation) or (_PAIRWISE.search(bare) and operation == "coalesced"):
            return Kernel(ALLTOALL, shown)
        return Kernel(COLLECTIVES, shown)
    if _NPU_HELPER.search(bare):
        return None
    if not _PRODUCT.search(bare):  # A product that is fused with its exchange hides it.
        if _EXPERT_LIBRARY.search(bare) or _ALLTOALL.search(bare):
            return Kernel(ALLTOALL, text(bare), together=True)
        if _REDUCTION.search(bare):
            return Kernel(COLLECTIVES, text(bare))
    return Kernel(COMPUTE, "tokenferry" if "tokenferry::" in bare else "")
