"""Runs the ranks of an elastic job, which may be killed, frozen, woken and started again."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from hosts import INTERFACE, Hosts
from ranks import CONTEXT

from tokenferry import Error
from tokenferry.cli.supervise import serve_store
from tokenferry.experts._elastic import liveness

STORE_PORT = 29400
_context = CONTEXT


class Job:
    """`hosts` has the ranks of each test host. `store` is "file", or "tcp" for a server in this
    process: on the loopback interface, or else on one more test host."""

    def __init__(self, ranks, hosts=None, store="file", stall=5.0):
        self.size, self._kind, self._stall = ranks, store, stall
        self._homes = [host for host, count in enumerate(hosts or [ranks]) for _ in range(count)]
        self._spans = hosts is not None
        self._processes, self._readers = {}, {}

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            count = self._homes[-1] + 1 + (self._kind == "tcp")
            self.hosts = stack.enter_context(Hosts(count)) if self._spans else None
            self._address = None
            if self._kind == "tcp":
                thread = threading.Thread(target=self._serve, args=[count - 1])
                thread.start()
                thread.join()
            stack.callback(self._end)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start(self, function, *arguments, ranks=None):
        """Runs `function(rank, *arguments)`. A rank that has run before is a restarted one."""
        for rank in range(self.size) if ranks is None else ranks:
            again = rank in self._processes
            if again:
                self.kill(rank)
            self._readers[rank], writer = CONTEXT.Pipe(duplex=False)
            place = (self.size, self.folder, self._address, self.hosts, self._homes[rank])
            place += (os.environ.get("TOKENFERRY_TRANSPORT", ""),)
            self._processes[rank] = _context.Process(
                target=_main, args=(rank, place, again, self._stall, writer, function, arguments)
            )
            self._processes[rank].start()
            writer.close()

    def result(self, rank):
        """What the rank returns, the `Error` that it raises, or None if it has died."""
        assert wait([self._readers[rank]], 180), f"rank {rank} hangs"
        try:
            failure, result = self._readers[rank].recv()
        except EOFError:
            return None
        assert failure is None, f"rank {rank}: {failure}"
        return result

    def kill(self, rank):
        self._processes[rank].kill()
        self._processes[rank].join()

    def wake(self, rank):
        if self._processes[rank].is_alive():
            os.kill(self._processes[rank].pid, signal.SIGCONT)

    def frozen(self, rank):
        try:
            return ") T " in Path(f"/proc/{self._processes[rank].pid}/stat").read_text()
        except OSError:
            return False

    def settled(self, rank):
        """Whether the rank has a result, has died or is frozen."""
        return self._readers[rank].poll() or self.frozen(rank)

    def expect_mark(self, rank, members):
        """Waits until the rank touches the file that says with which members it has worked."""
        file = self.folder / f"{rank} in {members}"
        file.unlink(missing_ok=True)
        until(lambda: file.exists() or self.settled(rank), file.name)
        assert file.exists(), self.result(rank)

    def _serve(self, host):
        if self.hosts:
            self.hosts.enter(host)
        address = self.hosts.address(host) if self.hosts else "127.0.0.1"
        self._server = serve_store(address, STORE_PORT if self.hosts else 0)
        self._address = (address, self._server.port)

    def _end(self):
        for rank in self._processes:
            self.kill(rank)
        self._server = None


def forking_ranks(function, *arguments):
    """Runs `function` in a process whose jobs fork it, so their ranks need import nothing."""
    with ProcessPoolExecutor(1, CONTEXT, _fork_from_here) as process:
        return process.submit(function, *arguments).result()


def _fork_from_here():
    global _context
    warnings.filterwarnings("ignore", ".*store runs inside")  # Ranks inherit the server's socket.
    _context = multiprocessing.get_context("fork")
    torch.set_num_threads(1)


def until(done, what="the condition"):
    deadline = time.monotonic() + 180
    while not done():
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.02)


def strike(kind):
    """Kills or freezes this process."""
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[kind])


def _main(rank, place, again, stall, writer, function, arguments):
    size, folder, address, hosts, home, transport = place
    try:
        if hosts:
            hosts.move_in(home)
        os.environ["TOKENFERRY_TRANSPORT"] = transport
        os.environ.pop("TOKENFERRY_PLATFORM", None)
        os.environ["TOKENFERRY_TUNING"] = f"{folder}/tuning.json"
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if hosts else "lo"
        os.environ["TORCH_GLOO_LAZY_INIT"] = str(int(again))
        liveness.SUSPECT_SILENCE_S = stall  # A busy machine may stall a healthy rank.
        torch.set_num_threads(1)
        store = dist.TCPStore(*address) if address else dist.FileStore(f"{folder}/store", -1)
        timeout = timedelta(seconds=120)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        writer.send((None, function(rank, *arguments)))
    except Error as error:
        writer.send((None, error))
    except BaseException:
        writer.send((traceback.format_exc(), None))
    time.sleep(600)
