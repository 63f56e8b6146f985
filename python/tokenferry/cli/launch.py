"""Starts a command's ranks, or joins those that torchrun or mpiexec started."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed as dist

# Imported later, as transformers does, this would keep the default group's threads alive until
# the interpreter ends, and they can then abort the process.
import torch.distributed.nn
import typer

from tokenferry import _native
from tokenferry.cli.failure import LAUNCH_FOLDER, report_failure
from tokenferry.cli.output import native_output_to_stderr
from tokenferry.errors import Error, InvalidArgument


class DeviceChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


DeviceOption = Annotated[DeviceChoice, typer.Option(help="auto is CUDA where there is a GPU.")]


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    device: torch.device
    mpi: Any = None


def other_accelerator(choice: DeviceChoice) -> torch.device | None:
    """What `auto` means to a command that can do without a native back end, where that has none."""
    if choice != DeviceChoice.AUTO or _native.cuda_info().gpus:
        return None
    return torch.accelerator.current_accelerator(check_available=True)


def pick_device(choice: DeviceChoice, rank: int = 0) -> torch.device:
    """Ranks take the GPUs in turn, and share them if there are too few."""
    if choice == DeviceChoice.CPU:
        return torch.device("cpu")
    cuda = _native.cuda_info()
    if cuda.gpus and torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    if choice == DeviceChoice.CUDA:
        raise InvalidArgument(f"--device cuda: {cuda.problem or 'PyTorch sees no GPU'}")
    return torch.device("cpu")


@contextmanager
def ranks(
    wanted: int | None,
    default: int,
    choice: DeviceChoice,
    mpi: bool = False,
    any_device: bool = False,
) -> Iterator[Rank]:
    """Yields this process's rank. A process that has to start the ranks exits when they have."""
    with ExitStack() as stack:
        world = _mpi_world() if mpi else None
        folder = os.environ.get(LAUNCH_FOLDER)
        if world is not None:
            index, count = world.rank, world.size
            own = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenferry-"))
            name = bytearray(own.encode().ljust(4096, b"\0"))
            world.Bcast(name)
            folder = name.rstrip(b"\0").decode()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            index, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            index, count = 0, wanted or default
            if count > 1:
                raise typer.Exit(_start(count))
        if wanted not in (None, count):
            raise InvalidArgument(f"--ranks is {wanted}, but the launcher started {count}")

        stack.enter_context(native_output_to_stderr())
        here = count if folder else int(os.environ.get("LOCAL_WORLD_SIZE", count))
        torch.set_num_threads(
            max(1, min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // here))
        )
        local_rank = index if folder else int(os.environ.get("LOCAL_RANK", index))
        device = pick_device(choice, local_rank)
        if any_device and (other := other_accelerator(choice)):
            module = torch.get_device_module(other)
            device = torch.device(other.type, local_rank % module.device_count())
            module.set_device(device)
        if folder is None and count > 1:
            dist.init_process_group("gloo")
        else:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # One host: listen nowhere else.
            store = dist.FileStore(f"{folder}/store", count) if folder else dist.HashStore()
            dist.init_process_group("gloo", store=store, rank=index, world_size=count)
            del store
        yield Rank(index, count, device, world)
        dist.barrier()
        dist.destroy_process_group()
        if world is not None:
            world.Barrier()  # Rank 0's folder goes next.


def _mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"--mpi needs mpi4py and an MPI library: {error}") from error
    return MPI.COMM_WORLD


def _start(count: int) -> int:
    """Runs this command line once for each rank, and stops them all when one fails."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="tokenferry-") as folder, ExitStack() as stack:
        processes = []
        for index in range(count):
            variables = {LAUNCH_FOLDER: folder, "RANK": str(index), "WORLD_SIZE": str(count)}
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenferry", *sys.argv[1:]],
                env=os.environ | variables,
                close_fds=False,  # A file argument may be a shell's /dev/fd pipe.
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.05)
        if not any(codes):
            return 0
        failure = Path(folder) / "failure"
        index, code = next((index, code) for index, code in enumerate(codes) if code)
        if code > 0 and failure.exists():
            print(failure.read_text(), file=sys.stderr)
        else:
            how = f"signal {-code}" if code < 0 else f"status {code}"
            report_failure(f"rank {index} ended with {how}")
        return max(code, 1)
