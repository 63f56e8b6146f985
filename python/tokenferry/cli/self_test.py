"""Small checks of each rank's device against plain PyTorch."""

from typing import Any

import torch

from tokenferry._ranks import Ranks
from tokenferry.errors import Error
from tokenferry.experts import Batch, ExpertGroup
from tokenferry.kv import KVStore

_REPORT_BYTES = 400


def run(device: str, ranks: int) -> list[dict[str, Any]]:
    """Collective. Each result is rank 0's, or that of the first rank that failed."""
    results = []
    for part, test in (("experts", _experts), ("kv", _kv)):
        try:
            passed, detail = test(device)
        except (Error, RuntimeError, AssertionError) as error:  # PyTorch asserts that it has CUDA.
            passed, detail = False, str(error)
        mine = (bytes([passed]) + detail.encode())[:_REPORT_BYTES].ljust(_REPORT_BYTES)
        joined = Ranks(None, torch.device("cpu"), None).gather(mine)
        rank = min(range(ranks), key=lambda index: joined[index * _REPORT_BYTES])
        report = joined[rank * _REPORT_BYTES :][:_REPORT_BYTES]
        passed, detail = bool(report[0]), report[1:].decode(errors="replace").strip()
        results.append(
            {
                "backend": torch.device(device).type,
                "part": part,
                "passed": passed,
                "detail": detail if passed else f"rank {rank}: {detail}",
            }
        )
    return results


def _experts(device: str) -> tuple[bool, str]:
    """Small whole numbers, so that every sum is exact."""
    x = torch.randint(-4, 5, (100, 520), device=device).bfloat16()
    ids = torch.randint(-1, 8, (100, 2), device=device)
    weights = torch.randint(1, 3, (100, 2), device=device).float()

    def scale_by_id(batch: Batch) -> torch.Tensor:
        factors = batch.offsets.new_tensor(batch.experts).repeat_interleave(batch.counts)
        return batch.x * factors[:, None]

    with ExpertGroup(num_experts=8, hidden=520, top_k=2, device=device, timeout=60) as group:
        y = group.apply(x, ids, weights, scale_by_id)
        link = "shared host memory" if group.stats()["through_host"] else "device memory"
    expected = x.float() * (weights * ids.clamp(min=0)).sum(1, keepdim=True)
    if not torch.equal(y.float(), expected):
        return False, "the sums differ from PyTorch's"
    return True, f"ranks trade rows in {link}"


def _kv(device: str) -> tuple[bool, str]:
    pages = [torch.randn(64, 16, 576, device=device).bfloat16() for _ in range(4)]
    tokens, order = list(range(512)), torch.randperm(64)
    saved = [layer[order[:32]] for layer in pages]
    with KVStore(pages, model="self-test", capacity="64MiB") as store:
        store.save(tokens, order[:32]).wait()
        with store.lookup(tokens) as hit:
            store.load(hit, order[32:]).wait()
        pinned = store.stats()["pinned"]
    if not all(torch.equal(a[order[32:]], b) for a, b in zip(pages, saved, strict=True)):
        return False, "the restored pages differ from the saved ones"
    return True, "a 64 MiB pool is " + (
        "locked in memory" if pinned else "not locked: see ulimit -l"
    )
