"""Test hosts: network namespaces on this machine, joined by links of their own."""

import ctypes
import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tokenferry._ucx import wheel_library

INTERFACE = "wire"
"""Each host's one link."""

needs_ucx = pytest.mark.skipif(not wheel_library(), reason="needs PyPI's libucx")
either_transport = pytest.mark.usefixtures("transport")
"""For a test of several hosts: it runs over UCX, and among the slow tests over Gloo."""


def both_transports(test):
    """The same, with neither among the slow tests."""
    transports = [pytest.param("ucx", marks=needs_ucx), "collective"]
    return pytest.mark.parametrize("transport", transports, indirect=True)(either_transport(test))


_CLONE_NEWNET = 0x40000000
_CLONE_NEWNS = 0x20000
_MS_RDONLY = 1
_MS_SLAVE_TREE = 0x84000
_ETH_P_ALL = 3
_SO_RCVBUFFORCE = 33


def _run(line):
    done = subprocess.run(line.split(), capture_output=True, text=True)
    if done.returncode != 0:
        raise OSError(f"{line}: {done.stderr.strip()}")
    return done.stdout


class Hosts:
    """`count` hosts, each of which sends at `rate` ("1gbit") if that is given. It is a context
    manager, and skips the test where namespaces cannot be made. Ranks can take it as an argument.
    """

    def __init__(self, count, rate=None):
        prefix = f"tokenferry-{secrets.token_hex(4)}"
        self._names = [f"{prefix}-{host}" for host in range(count)]
        self._switch = f"{prefix}-switch"
        self._rate = rate
        self._made = []

    def __enter__(self):
        if not (shutil.which("ip") and shutil.which("tc")):
            pytest.skip("test hosts need iproute2")
        try:
            self._add(self._names[0])
        except OSError as error:
            pytest.skip(f"network namespaces cannot be made: {error}")
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        while self._made:
            _run(f"ip netns delete {self._made.pop()}")

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def enter(self, host):
        """Moves this thread, and those that it starts, to the host."""
        with Path("/var/run/netns", self._names[host]).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def move_in(self, host):
        """Enters the host and gives it its own /sys, where UCX looks for interfaces, as `command`
        does. Only for a process of its own."""
        self.enter(host)
        libc = ctypes.CDLL(None, use_errno=True)
        if (
            libc.unshare(_CLONE_NEWNS) != 0
            or libc.mount(b"", b"/", None, ctypes.c_ulong(_MS_SLAVE_TREE), None) != 0
            or libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(_MS_RDONLY), None) != 0
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def command(self, host, line):
        """The command line that runs `line` on the host."""
        return ["ip", "netns", "exec", self._names[host], *map(str, line)]

    def shape(self, rate):
        """Sets the rate at which each host sends."""
        bucket = f"tbf rate {rate} burst 256kb latency 20ms"
        for name in self._names:
            _run(f"tc -n {name} qdisc replace dev {INTERFACE} root {bucket}")

    def cut(self, host):
        """Takes the host's link down. No peer is told."""
        _run(f"ip -n {self._names[host]} link set {INTERFACE} down")

    def sent_bytes(self):
        """What has left each host so far, with the headers of its packets."""
        shown = (_run(f"ip -n {name} -json -stats link show {INTERFACE}") for name in self._names)
        return [json.loads(one)[0]["stats64"]["tx"]["bytes"] for one in shown]

    @contextmanager
    def capture(self, host):
        """Yields a bytearray, which after the block holds every frame on the host's link."""

        def listen():
            self.enter(host)
            return socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)

        def read():
            while True:
                last = ended.is_set()
                with suppress(TimeoutError):
                    while True:
                        frames.extend(tap.recv(1 << 17))
                if last:
                    return

        frames, ended = bytearray(), threading.Event()
        with ThreadPoolExecutor(1) as visitor, visitor.submit(listen).result() as tap:
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
            tap.settimeout(0.05)
            tap.bind((INTERFACE, _ETH_P_ALL))
            reading = visitor.submit(read)
            try:
                yield frames
            finally:
                ended.set()
            reading.result()

    def _add(self, name):
        _run(f"ip netns add {name}")
        self._made.append(name)

    def _build(self):
        def join(name, other, port):
            _run(f"ip -n {name} link add {INTERFACE} type veth peer name {port} netns {other}")

        for name in self._names[1:]:
            self._add(name)
        if len(self._names) == 2:
            join(*self._names, INTERFACE)
        else:
            self._add(self._switch)
            _run(f"ip -n {self._switch} link add name fabric up type bridge")
            for host, name in enumerate(self._names):
                join(name, self._switch, f"port{host}")
                _run(f"ip -n {self._switch} link set port{host} master fabric up")
        for host, name in enumerate(self._names):
            _run(f"ip -n {name} address add {self.address(host)}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} addrgenmode none")  # No chatter of IPv6.
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
        if self._rate:
            self.shape(self._rate)
        # The kernel marks a link as running up to a second later, and UCX ignores it until then.
        deadline = time.monotonic() + 30
        for name in self._names:
            while "state UP" not in _run(f"ip -n {name} link show {INTERFACE}"):
                assert time.monotonic() < deadline, f"the link of {name} did not come up"
                time.sleep(0.02)
