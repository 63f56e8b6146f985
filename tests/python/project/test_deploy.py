"""The command lines of the systemd unit and the DaemonSet run as the manual says."""

import re
import shlex
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from in_process import run
from paths import ROOT
from redis_server import wait_until
from tiered import Engine, prompt

from tokenferry._arguments import size

UNIT = (ROOT / "deploy/tokenferry-cache.service").read_text().replace("\\\n", "")
POD = yaml.safe_load((ROOT / "deploy/daemonset.yaml").read_text())["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
DEPLOYED = {
    "systemd": (
        shlex.split(re.search("^ExecStart=(.*)", UNIT, re.MULTILINE)[1]),
        re.search("^MemoryMax=(.*)", UNIT, re.MULTILINE)[1] + "iB",
    ),
    "kubernetes": (CONTAINER["command"], CONTAINER["resources"]["limits"]["memory"] + "B"),
}
POOL = 32 * 2**20


def small(command, folder):
    """The arguments, with small sizes and with paths in `folder`."""
    assert Path(command[0]).name == "tokenferry"
    line = re.sub("/run/tokenferry|/var/cache(?=/tokenferry)", folder, shlex.join(command[1:]))
    return shlex.split(re.sub(r"(?<=capacity[ =])\w+", str(POOL), line))


@contextmanager
def serving(arguments):
    command = [sys.executable, "-m", "tokenferry", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("Serving")
            yield server
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize("manager", DEPLOYED)
def test_the_server_holds_its_pool_and_is_replaced_under_a_running_engine(manager, key_file):
    command, limit = DEPLOYED[manager]
    capacity = re.search(r"--capacity[ =](\w+)", shlex.join(command))[1]
    assert size("test", "limit", limit) > size("test", "capacity", capacity)
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        socket, tokens = Path(folder) / "socket", prompt(1, 4)
        with serving(small(command, folder)) as server:
            status = Path(f"/proc/{server.pid}/status").read_text()
            assert int(re.search(r"RssShmem:\s*(\d+) kB", status)[1]) * 1024 >= POOL
            assert stat.S_IMODE(socket.stat().st_mode) == 0o660
            run(*small(CONTAINER["readinessProbe"]["exec"]["command"], folder))
            engine = Engine(cache=socket, key_file=key_file)
            engine.save(tokens)
        with engine:
            assert engine.found(tokens) == 0
            with serving(small(command, folder)):
                wait_until(lambda: engine.found(tokens) == 4)
                assert engine.restore(tokens) == 4
