"""Runs a function on several ranks, each a process of its own."""

import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from hosts import INTERFACE, Hosts
from paths import SUPPORT

# A fork server imports PyTorch once, and has started neither threads nor CUDA.
os.environ["PYTHONPATH"] = os.pathsep.join(  # It does not take over sys.path.
    filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")])
)
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "tokenferry", "pytest", "tiny_models"])


_hosts = None


def own_hosts():
    """In a rank that `run_ranks` put on a test host, the `Hosts`."""
    return _hosts


def run_ranks(
    count, function, *arguments, lost=(), variables=None, group_timeout=120, hosts=None, rate=None
):
    """Returns what `function(rank, *arguments)` does on each rank, or None for the `lost` ranks,
    which are expected to die or hang.

    `hosts=[2, 1]` puts ranks 0 and 1 on one test host and rank 2 on another; each sends at `rate`.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rig = hosts and stack.enter_context(Hosts(len(hosts), rate))
        homes = [host for host, ranks in enumerate(hosts or [count]) for _ in range(ranks)]
        assert len(homes) == count, f"hosts={hosts} must add up to {count} ranks"
        # The fork server keeps the environment of the first test that used it.
        variables = {"TOKENFERRY_TRANSPORT": os.environ.get("TOKENFERRY_TRANSPORT", "")} | (
            variables or {}
        )
        setting = (count, folder, variables, group_timeout, rig, homes)
        processes, pending = [], {}
        for rank in range(count):
            reader, writer = CONTEXT.Pipe(duplex=False)
            processes.append(
                CONTEXT.Process(target=_main, args=(rank, setting, writer, function, arguments))
            )
            processes[-1].start()
            writer.close()
            if rank not in lost:
                pending[reader] = rank
        results = [None] * count
        deadline = time.monotonic() + 600
        try:
            while pending:
                ready = wait(pending, deadline - time.monotonic())
                assert ready, f"ranks {sorted(pending.values())} hang"
                for reader in ready:
                    rank = pending.pop(reader)
                    failure, results[rank] = reader.recv()
                    assert failure is None, f"rank {rank}: {failure}{_other_failures(pending)}"
        finally:
            for process in processes:
                process.kill()
                process.join()
        return results


def _other_failures(pending):
    """The first rank to fail may only have lost the one that is to blame."""
    time.sleep(2)
    told = []
    for reader in wait(pending, 0):
        with suppress(EOFError):
            told.append(f"\nrank {pending[reader]}: {reader.recv()[0]}")
    return "".join(told)


def _main(rank, setting, writer, function, arguments):
    global _hosts
    count, folder, variables, group_timeout, _hosts, homes = setting
    try:
        if _hosts:
            _hosts.move_in(homes[rank])
        os.environ.pop("TOKENFERRY_PLATFORM", None)
        os.environ["TOKENFERRY_TUNING"] = f"{folder}/tuning.json"
        os.environ.update(variables, GLOO_SOCKET_IFNAME=INTERFACE if _hosts else "lo")
        torch.set_num_threads(1)
        if torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(f"{folder}/store", count),
            rank=rank,
            world_size=count,
            timeout=timedelta(seconds=group_timeout),
        )
        dist.barrier()
        writer.send((None, function(rank, *arguments)))
    except BaseException:
        writer.send((traceback.format_exc(), None))
    time.sleep(600)  # An exit would be a fault to the ranks that are still at work.
