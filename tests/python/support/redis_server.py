"""Real Valkey or Redis servers on loopback, and a relay in front of one that misbehaves."""

import contextlib
import shutil
import socket
import subprocess
import threading
import time

import pytest

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def wait_until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "waited too long"
        time.sleep(0.01)


class Server:
    """A context manager. `settings` are the server's, with `_` for `-`. `admin` is a client."""

    def __init__(self, folder, *, tls=False, sentinel=False, **settings):
        redis = pytest.importorskip("redis")
        if PROGRAM is None:
            pytest.skip("neither valkey-server nor redis-server is installed")
        self.port, self.bus_port = free_ports(2)
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        folder = folder / f"server-{self.port}"
        folder.mkdir()
        self.socket = folder / "s"
        settings |= {
            "bind": "127.0.0.1",
            "save": "",
            "unixsocket": "s",
            "cluster_port": self.bus_port,
        }
        settings |= {"port": 0, "tls_port": self.port} if tls else {"port": self.port}
        self._command = [PROGRAM]
        if sentinel:
            (folder / "sentinel.conf").touch()
            self._command += ["sentinel.conf", "--sentinel"]
        for name, value in settings.items():
            self._command += [f"--{name.replace('_', '-')}"]
            self._command += value if isinstance(value, list) else [str(value)]
        self.admin = redis.Redis(unix_socket_path=str(self.socket))
        self.start()

    def start(self):
        self.socket.unlink(missing_ok=True)
        self.process = subprocess.Popen(
            self._command, cwd=self.socket.parent, stdout=subprocess.DEVNULL
        )
        wait_until(lambda: self.socket.exists() or self.process.poll() is not None)
        assert self.admin.ping()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.admin.connection_pool.disconnect()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


@contextlib.contextmanager
def cluster(folder, count):
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Server(folder, cluster_enabled="yes")) for _ in range(count)]
        for index, node in enumerate(nodes):
            slots = (16384 * index // count, 16384 * (index + 1) // count - 1)
            node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other in nodes[:index]:
                node.admin.execute_command(
                    "CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port
                )

        def ready(node):
            return b"cluster_state:ok" in node.admin.execute_command("CLUSTER", "INFO")

        wait_until(lambda: all(map(ready, nodes)))
        yield nodes


class Relay:
    """Passes a server's replies through `alter`, and requests through `alter_request`. Both take
    and return bytes, and hang up by raising OSError."""

    def __init__(self, server):
        self.alter = self.alter_request = bytes
        self._target = ("127.0.0.1", server.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._target)
                for way in (
                    (client, server, lambda b: self.alter_request(b)),
                    (server, client, lambda b: self.alter(b)),
                ):
                    threading.Thread(target=self._pass, args=way, daemon=True).start()

    @staticmethod
    def _pass(source, target, alter):
        with source:
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 20):
                    target.sendall(alter(data))
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
