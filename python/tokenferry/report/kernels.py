"""Tells communication from computation, by the names in a profiler's trace."""

import re
from functools import lru_cache
from typing import NamedTuple

from tokenferry.report.model import ALLTOALL, COLLECTIVES, TRANSFERS, text

COMPUTE, UNKNOWN = "compute", "unknown"
LONGEST_NAME = 1000

_LIBRARY = re.compile(r"(?:nccl|rccl|msccl)(?:Dev|Sym\w?)?Kernel|^hcom_|^gloo:|^mpi:")
_ALLTOALL = re.compile(r"all_?to_?all|all2all|(^|::)a2a", re.IGNORECASE)
_PAIRWISE = re.compile(r"send|recv|receive", re.IGNORECASE)
_EXPERT_LIBRARIES = {
    "DeepEP": r"deep_ep::|dpsk::ep::|hybrid_ep::",
    "mori": r"mori::moe::|^mori_|^Ep(Dispatch|Combine)|^Convert(DispatchOutput|CombineInput)",
    "pplx": r"^(dispatch|combine)Kernel$",
    "UCCL-EP": r"uccl::(inter|intra)node",
    "NCCL EP and NIXL EP": r"^(nccl|nixl)_ep(::|_)",
    "Mooncake EP": r"mooncake::(dispatch|combine)|^mooncake_ep_",
    "FlashInfer and TensorRT-LLM": r"moe_?(a2a|alltoall)|moe_comm::",
    "Ascend": r"Moe(Distribute|LowLatency)(Dispatch|Combine)|NotifyDispatch"
    r"|(Dispatch|Combine)Normal",
}
_EXPERT_LIBRARY = re.compile("|".join(_EXPERT_LIBRARIES.values()), re.IGNORECASE)
_REDUCTION = re.compile(
    r"all_?reduce|all_?gather|reduce_?scatter|cross_device_reduce", re.IGNORECASE
)
_PRODUCT = re.compile(r"gemm|matmul|mega_?moe|FusedDeepMoe|DispatchFFNCombine", re.IGNORECASE)
# Inductor names a kernel after the operators around it, collectives too, but only computes in it.
_INDUCTOR = re.compile(r"triton_(poi|red|per|tem|for|spl|mix|unk)_|(cpp|cutlass)_fused_")
_NPU_HELPER = re.compile(r"^hccl|AicpuKernel", re.IGNORECASE)
_MATH_LIBRARY = re.compile(
    r"(^|::)(at|at_cuda_detail|c10|cub|thrust|rocprim|cutlass|flash|ck|ck_tile)::|^_ZN2at|cublas"
    r"|cudnn|^nvjet|^Cijk_|^aclnn"
)
_MOVES_DATA = re.compile(r"dispatch|combine|shmem|send|recv|exchange|barrier|p2p", re.IGNORECASE)
_MATH = re.compile(
    r"gemv|mma|conv|attn|attention|fmha|mla|norm|softmax|rotary|rope|[sg][ie]lu|glu|act_and_mul"
    r"|top_?k|sort|scan|cumsum|reduce|elementwise|embedding|quant|(?<!broad)cast|transpose|permute"
    r"|index|copy|fill|cache|sampl|logits|entropy|dropout|adam|multi_tensor|f(used_)?moe|grad"
    r"|moe_(align|sum)|fwd|bwd|forward|backward",
    re.IGNORECASE,
)
# Earlier releases pass each kernel, as a type, to one template.
_OURS = re.compile(r"tokenferry::(ep|kv|record|fabric)::((?:\w+::)*\w+)")


class Kernel(NamedTuple):
    kind: str
    name: str
    together: bool = False
    """Whether all ranks of a group run it at once."""
    waits: bool = False
    """Whether it does nothing but wait for other ranks."""


@lru_cache(maxsize=1 << 14)
def classify(name: str, collective: str = "") -> Kernel | None:
    """`collective` is what PyTorch says that an NCCL kernel ran. None is neither kind of work.

    Cut both to `LONGEST_NAME` first, since they are kept.
    """
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    bare = re.split(r"[<(]", name)[0]  # A template's arguments may name anything.
    if bare.startswith("tokenferry::") and (ours := _OURS.search(name)):
        return _ours(*ours.groups())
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
    # A product that is fused with its exchange hides it.
    if not (_PRODUCT.search(bare) or _INDUCTOR.match(bare)):
        if _EXPERT_LIBRARY.search(bare) or _ALLTOALL.search(bare):
            return Kernel(ALLTOALL, text(bare), together=True)
        if _REDUCTION.search(bare):
            return Kernel(COLLECTIVES, text(bare))
        if not _MATH_LIBRARY.search(bare) and (_MOVES_DATA.search(bare) or not _MATH.search(bare)):
            return Kernel(UNKNOWN, text(bare))
    return Kernel(COMPUTE, "")


def _ours(area: str, function: str) -> Kernel:
    """Grouping and summing count as AllToAll, as they do in tokenferry's own traces."""
    name = text(f"tokenferry::{area}::{function}")
    if area in ("kv", "record"):
        return Kernel(TRANSFERS, name)
    # A static exchange waits for the other ranks in these. The first two then move the rows.
    together = function in ("receive_static", "sum_static", "Await")
    return Kernel(ALLTOALL, name, together, waits=function == "Await")
