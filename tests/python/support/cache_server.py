"""Real cache servers, and a relay in front of one that sees and changes each message."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from in_process import run

# The calls, by docs/reference/formats.md.
CALLS = (
    *("ping", "lookup", "open_read", "open_write", "next", "arrived", "allocate", "shrink"),
    *("finish", "flush", "reset_counts", "stats", "report", "pin", "drop"),
)


class CacheServer:
    """A context manager. `options` are the command's, with `_` for `-`."""

    def __init__(self, capacity="16MiB", *, prefix=(), **options):
        self._folder = tempfile.TemporaryDirectory()  # A socket's path must be short.
        self.socket = Path(self._folder.name) / "socket"
        self.arguments = ["cache", "serve", "--socket", self.socket, "--capacity", capacity]
        for name, value in options.items():
            self.arguments += [f"--{name.replace('_', '-')}", value]
        self._command = [*prefix, sys.executable, "-m", "tokenferry", *map(str, self.arguments)]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True)
        with self.process.stdout:
            self.greeting = self.process.stdout.readline()
        assert self.greeting.startswith("Serving"), self.process.wait()

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stats(self):
        return json.loads(run("cache", "stats", "--socket", self.socket, "--json"))

    def pool(self, name):
        return self.stats()["tiers"]["pool"][name]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()


def send(connection, message, files=()):
    framed = struct.pack("<I", len(message)) + message
    sent = socket.send_fds(connection, [framed], files) if files else 0
    if framed[sent:]:
        connection.sendall(framed[sent:])


def receive(connection):
    """A message and its descriptors. Raises EOFError at the end."""
    head, files, _, _ = socket.recv_fds(connection, 4, 2, socket.MSG_WAITALL)
    if len(head) < 4:
        raise EOFError
    return connection.recv(struct.unpack("<I", head)[0], socket.MSG_WAITALL), files


def call_of(request):
    return CALLS[request[4 + 8 * struct.unpack_from("<I", request)[0]]]


class Relay:
    """`on_reply(call, reply)` runs before a client gets a reply, and may return another. The call
    of a connection's first reply is "greeting"."""

    def __init__(self, server, on_reply=lambda call, reply: None):
        self.on_reply, self._target = on_reply, str(server.socket)
        self.socket = server.socket.with_name(f"relay-{id(self)}")
        self._listener = socket.create_server(str(self.socket), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with (
            client,
            socket.socket(socket.AF_UNIX) as server,
            contextlib.suppress(OSError, EOFError),
        ):
            server.connect(self._target)
            greeted = False
            while True:
                request, _ = receive(client)
                send(server, request)
                reply, files = receive(server)
                try:
                    changed = self.on_reply(call_of(request) if greeted else "greeting", reply)
                    send(client, reply if changed is None else changed, files)
                finally:
                    for file in files:
                        os.close(file)
                greeted = True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.socket.unlink()
