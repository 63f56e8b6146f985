"""`tokenferry launch` and `tokenferry store`: an elastic job's ranks, and the store they share."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Annotated

import torch.distributed as dist
import typer

from tokenferry.cli.plan import count_option
from tokenferry.errors import InvalidArgument

_GRACE_S = 10


def launch(
    program: Annotated[list[str], typer.Argument(help="A Python file, and its arguments.")],
    ranks: Annotated[int, count_option("On this host.")],
    restarts: Annotated[int, count_option("Of each rank, after it has failed.", low=0)] = 3,
    store: Annotated[
        str | None, typer.Option(help="HOST:PORT of `tokenferry store`, for several hosts.")
    ] = None,
    world_size: Annotated[int | None, count_option("With --store: ranks on all hosts.")] = None,
    first_rank: Annotated[int, count_option("With --store: this host's first.", low=0)] = 0,
) -> None:
    """Run the ranks of an elastic job. A rank that fails is restarted, and the others run on."""
    size = world_size or ranks
    if first_rank + ranks > size:
        raise InvalidArgument(
            f"launch: --first-rank plus --ranks must be at most --world-size = {size}, got"
            f" {first_rank + ranks}"
        )
    if store is None and size > ranks:
        raise InvalidArgument("launch: a job on several hosts needs --store")
    server = None if store else serve_store("127.0.0.1", 0)
    host, port = ("127.0.0.1", server.port) if server else _address("launch: --store", store)
    shared = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": ranks,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # Otherwise rank 0 would be the store's server.
    }
    defaults: dict[str, object] = {"OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // ranks)}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if server else {}

    with ExitStack() as stack:

        def start(local: int, again: bool) -> subprocess.Popen[bytes]:
            own = {"RANK": first_rank + local, "LOCAL_RANK": local}
            # The others are past `init_process_group`, so that call must not wait for them.
            own |= {"TORCH_GLOO_LAZY_INIT": 1} if again else {}
            variables = {**defaults, **os.environ, **shared, **own}
            return subprocess.Popen(
                [sys.executable, *program], env={key: str(v) for key, v in variables.items()}
            )

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        running: dict[int, subprocess.Popen[bytes]] = {}
        stack.callback(_stop, running)
        for local in range(ranks):
            running[local] = start(local, again=False)
        left, finished = dict.fromkeys(running, restarts), False
        while running:
            time.sleep(0.05)
            for local, process in list(running.items()):
                if (code := process.poll()) is None:
                    continue
                del running[local]
                finished |= code == 0
                if code == 0:
                    continue
                again = left[local] > 0 and not finished
                how = f"signal {-code}" if code < 0 else f"status {code}"
                print(
                    f"tokenferry: rank {first_rank + local} ended with {how}"
                    + ("; restarting it" if again else ""),
                    file=sys.stderr,
                )
                if again:
                    left[local] -= 1
                    running[local] = start(local, again=True)
    raise typer.Exit(0 if finished else 1)


def store(
    listen: Annotated[str, typer.Option(help="HOST:PORT, on the job's private network.")],
) -> None:
    """Serve the store of one elastic job on several hosts, until Ctrl-C."""
    host, port = _address("store: --listen", listen)
    server = serve_store(host, port)
    print(f"Listening on {host}:{server.port}", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        signal.pause()


def serve_store(host: str, port: int) -> dist.TCPStore:
    """Left to itself, PyTorch's server would listen on every interface."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address[:2], family=family, backlog=4096)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _address(name: str, text: str | None) -> tuple[str, int]:
    host, _, port = (text or "").rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgument(f"{name} must be HOST:PORT, got {text!r}")
    return host.strip("[]"), int(port)


def _stop(running: dict[int, subprocess.Popen[bytes]]) -> None:
    for process in running.values():
        process.terminate()
    deadline = time.monotonic() + _GRACE_S
    for process in running.values():
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
