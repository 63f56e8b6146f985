"""Carries the engine's requests to Valkey or Redis, through redis-py."""

import logging
import math
import re
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from tokenferry import _native
from tokenferry._workers import Workers
from tokenferry.errors import AccessDenied, Error, InvalidArgument

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError:
    raise Error("KVStore: remote needs redis-py: pip install 'tokenferry[remote]'") from None

_OPERATION = "KVStore: remote"
_TIMEOUT = 2.0
_READ_BYTES = 1 << 20
_LISTED = 256  # Names in one request.
_RESHAPED = "the cluster's primaries or their slots changed during the scan"
# Every value gets an expiry, since the `volatile-` policies evict no others.
_DEFAULT_TTL = 365 * 24 * 3600
# Some proxies hang up on a command that they lack, so a connection sends no HELLO and no CLIENT.
_PLAIN_HANDSHAKE: dict[str, Any] = {"protocol": 2} | (
    {"driver_info": None}
    if hasattr(redis, "DriverInfo")
    else {"lib_name": None, "lib_version": None}
)

_Client = redis.Redis | redis.RedisCluster
_Command = tuple[Any, ...]


class Remote:
    """The threads that serve a `RemoteQueue`. No message of theirs repeats the URL's password.

    A wrong URL, a refusal by the server, or a server that could never hold a chunk is raised at
    start-up. A server that cannot be reached is only logged, since it may be back before it is
    needed.
    """

    def __init__(self, url: str, sealed: bool = True) -> None:
        self._url, self._timeout, self._ttl = _parse(url)
        self.queue = _native.RemoteQueue(self._timeout)
        self._trial_name = f"{_native.remote_prefix(sealed)}trial"
        self._connecting = threading.Lock()
        self._clients: dict[tuple[bool, int], _Client] = {}
        self._cluster = False
        loops = [self._beat, *[self._serve] * self.queue.threads()]
        self._workers = Workers("tokenferry-remote", *loops)
        self._reached = False
        try:
            self.client()
            self._reached = True
        except Exception as error:
            self._close_clients()
            _raise_if_lasting(error)
            self.queue.down_at_start = _timed_out(error)
            _warn(f"{_cause(error)} (it costs only misses)")

    def start(self) -> None:
        """For when the store is made, and so the size of a chunk is known."""
        if self._reached:
            self._check_writes(self.queue.largest_value)
        self._workers.start()

    def close(self) -> None:
        self.queue.close()
        self._workers.join(self._timeout / (self.queue.threads() + 1))
        self._close_clients()

    def client(self) -> _Client:
        """A client that has just read from the server. So many names lead to every node of a small
        cluster, and show that it is one."""
        _raise_first(self._send([("GETRANGE", f"{self._trial_name}{n}", 0, 0) for n in range(64)]))
        return self._client_for(0, self._cluster)

    def _check_writes(self, size: int) -> None:
        """Managed servers hide their limits, so this sends a value of a chunk's size. With XX, and
        a name that nothing has, the server stores nothing."""

        def write(size: int) -> None:
            value = memoryview(bytes(size))
            commands: list[_Command] = [("SET", self._trial_name, value, "EX", 1, "XX")]
            if self._ttl is not None:
                commands.append(("EXPIRE", self._trial_name, 1))
            _raise_first(self._send(commands, size))

        try:
            try:
                write(size)
                return
            except (redis.TimeoutError, redis.OutOfMemoryError):
                raise
            except Exception as error:
                refusal = _cause(error)
            write(1)
        except Exception as error:
            _raise_if_unsuitable(error)
            # It may be full for now, or this store may be meant only to read.
            _warn(f"a trial write failed: {_cause(error)}")
            return
        raise InvalidArgument(
            f"{_OPERATION}: the server must take values of {size} bytes, the size of a chunk. Raise"
            " its proto-max-bulk-len and client-query-buffer-limit, or lower chunk_tokens. The"
            f" trial ended with: {refusal}"
        )

    def _client_for(self, size: int, cluster: bool) -> _Client:
        """The engine judges what takes too long. A socket's timeout only frees the thread after
        that, but it covers the sending of a whole value, so large requests need their own client.
        """
        doublings = math.ceil(math.log2(self.queue.timeout_for(size + 1) / self._timeout))
        with self._connecting:
            key = (cluster, doublings)
            if key not in self._clients:
                self._clients[key] = self._connect(cluster, min(self._timeout * 2**doublings, 1e9))
            return self._clients[key]

    def _connect(self, cluster: bool, timeout: float) -> _Client:
        # The one retry replaces a connection that the server has closed while it was idle.
        options = _PLAIN_HANDSHAKE | {
            "socket_timeout": timeout,
            "socket_connect_timeout": self._timeout,
            "socket_read_size": _READ_BYTES,
            "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        }
        if urlsplit(self._url).scheme == "rediss":
            options["redis_connect_func"] = _greet
        if cluster:
            return redis.RedisCluster.from_url(self._url, require_full_coverage=False, **options)
        return redis.Redis.from_url(self._url, **options)

    def _close_clients(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    def _send(self, commands: Sequence[_Command], size: int = 0) -> list[Any]:
        """The replies, with errors among them. Were it to raise those, the client would quote a
        whole value in its message."""
        client = self._client_for(size, self._cluster)
        pipeline = client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        moved = any(isinstance(reply, redis.exceptions.MovedError) for reply in replies)
        if moved and isinstance(client, redis.Redis):
            self._client_for(size, cluster=True)  # It raises for a proxy in front of a cluster.
            self._cluster = True
            return self._send(commands, size)
        return replies

    def _beat(self) -> None:
        while self.queue.heartbeat():
            pass

    def _serve(self) -> None:
        while (request := self.queue.next()) is not None:
            while request.awaited():
                try:
                    request.finish(self._answer(request))
                except Exception as error:  # Rubbish from a server can make a client raise any.
                    # A socket's clock also runs while this thread waits for the GIL. So the request
                    # is sent again, unless the engine's time is up too.
                    if not _timed_out(error):
                        request.fail(_cause(error) + _hint(request, error))

    def _answer(self, request: _native.RemoteRequest) -> list[bytes]:
        if request.kind == _native.RemoteKind.read:
            return self._read(request)
        if request.kind == _native.RemoteKind.erase:
            _raise_first(self._send([("UNLINK", name) for name, _, _ in request.items()]))
            return []
        if request.kind == _native.RemoteKind.list:
            return [self._list(request.items()[0][0])]
        if request.kind == _native.RemoteKind.measure:
            sizes = self._send([("STRLEN", name) for name, _, _ in request.items()])
            return [b"0" if "WRONGTYPE" in str(n) else b"%d" % _raise_first([n])[0] for n in sizes]
        data, ttl = request.data().data, self._ttl or _DEFAULT_TTL
        writes = [("SET", name, data[at : at + n], "EX", ttl) for name, at, n in request.items()]
        if not all(_raise_first(self._send(writes, request.size()))):
            raise redis.InvalidResponse("the server did not confirm a write")
        return []

    def _list(self, position: str) -> bytes:
        """A position is the number of a cluster's node, its cursor, and a digest of the slots."""
        client = self._client_for(0, self._cluster) if position else self.client()
        nodes: list[Any] = [client]
        members = 0
        if isinstance(client, redis.RedisCluster):
            members = _slot_digest(client, refresh=not position)
            primaries = sorted(client.get_primaries(), key=lambda node: node.name)
            nodes = [client.get_redis_connection(node) for node in primaries]
        number, cursor, before = map(int, (position or f"0 0 {members}").split())
        if before != members:
            raise redis.InvalidResponse(_RESHAPED)
        root = _native.remote_root()
        cursor, names = nodes[number].scan(cursor, match=f"{root}*", count=_LISTED)
        number += cursor == 0
        # The client hears of a failover or a moved slot only if it asks for a value there.
        last = number == len(nodes) and isinstance(client, redis.RedisCluster)
        if last and _slot_digest(client, refresh=True) != before:
            raise redis.InvalidResponse(_RESHAPED)
        following = b"%d %d %d" % (number, cursor, members) if number < len(nodes) else b""
        return b"\n".join([following, *(n for n in set(names) if re.fullmatch(rb"[\w:]+", n))])

    def _read(self, request: _native.RemoteRequest) -> list[bytes]:
        items = request.items()
        commands: list[_Command] = [("GETRANGE", name, at, at + n - 1) for name, at, n in items]
        if self._ttl is not None and request.renews:
            # A lookup and a save both start with a value's first bytes, and then rely on the rest.
            # A read-only server refuses this, and still serves hits.
            commands += [("EXPIRE", name, self._ttl) for name, at, _ in items if at == 0]
        replies = [
            # A value of another type is damage that the next write mends, not a failing server.
            b"damaged" if isinstance(reply, Exception) and "WRONGTYPE" in str(reply) else reply
            for reply in self._send(commands, request.size())[: len(items)]
        ]
        if not all(isinstance(reply, bytes) for reply in _raise_first(replies)):
            raise redis.InvalidResponse(
                "the server answered a read with something other than bytes"
            )
        return replies


def _parse(url: str) -> tuple[str, float, int | None]:
    """The URL for redis-py, and the timeout and the time to live that were taken out of it. The
    parser's own messages may quote a part of the password."""
    url = re.sub("^valkey", "redis", url.strip(), flags=re.IGNORECASE)
    try:
        options = redis.connection.parse_url(url)
    except ValueError:
        options = {}
    if not (
        "path" in options or ("host" in options and re.fullmatch(r"/?\d*", urlsplit(url).path))
    ):
        raise InvalidArgument(
            f"{_OPERATION} must be a URL such as redis://user:password@host:6379/0, with a scheme"
            " of redis, rediss, valkey, valkeys or unix, and special characters percent-encoded"
        )
    address, _, query = url.partition("?")
    pairs = [(pair.partition("=")[0], pair) for pair in query.split("&")]
    ttl = options.get("ttl", "") if "ttl" in dict(pairs) else None
    if ttl is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", ttl):
        raise InvalidArgument(
            f"{_OPERATION}: ttl must be whole seconds from 1 to 999999999, got {ttl!r}"
        )
    rest = "&".join(pair for name, pair in pairs if name not in ("socket_timeout", "ttl"))
    timeout = float(options.get("socket_timeout", _TIMEOUT))
    return f"{address}?{rest}", timeout, None if ttl is None else int(ttl)


def _slot_digest(client: Any, refresh: bool) -> int:
    if refresh:
        client.nodes_manager.initialize()
    slots = client.nodes_manager.slots_cache
    return hash(tuple((slot, slots[slot][0].name) for slot in sorted(slots)))


def _raise_first(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _timed_out(error: Exception) -> bool:
    return any(isinstance(link, redis.TimeoutError) for link in _chain(error))


def _greet(connection: Any) -> None:
    """A TLS server sends its session tickets after the handshake. Unless a reply has been read
    behind them, the client takes them for stray data and drops the connection."""
    connection.on_connect()
    connection.send_command("PING")
    with suppress(redis.ResponseError):  # Any reply will do, and a user need not have PING.
        connection.read_response()


def _raise_if_lasting(error: Exception) -> None:
    """Raises for a failure to connect or to read that waiting will not mend."""
    for link in _chain(error):
        if isinstance(link, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            raise AccessDenied(f"{_OPERATION}: the server refused: {_cause(link)}") from None
        if isinstance(link, ssl.SSLCertVerificationError) or (
            isinstance(link, ssl.SSLError) and "ALERT" in str(link.reason)
        ):
            raise AccessDenied(f"{_OPERATION}: TLS failed: {_cause(link)}") from None
        if isinstance(link, TypeError) and "keyword argument" in str(link):
            option = str(link).partition("keyword argument ")[2]
            raise InvalidArgument(f"{_OPERATION}: its scheme has no option {option}") from None
    _raise_if_unsuitable(error)


def _raise_if_unsuitable(error: Exception) -> None:
    if not isinstance(error, redis.ResponseError):
        return
    # The server goes on to quote the command's arguments, which may be a password.
    if lacking := re.search(r"(unknown|unsupported) command( ['`]\w+['`])?", str(error), re.ASCII):
        raise InvalidArgument(
            f"{_OPERATION}: the server must store values, but answered: {lacking[0]}. If it is a"
            " Sentinel, give the address of the primary instead"
        ) from None
    if re.search("DB index|SELECT is not allowed", str(error)):
        raise InvalidArgument(
            f"{_OPERATION}: the server must have the URL's database, but answered: {_cause(error)}"
        ) from None


def _hint(request: _native.RemoteRequest, error: Exception) -> str:
    """A server hangs up on a value above its limit, which is 1 MiB at the least."""
    hung_up = any(isinstance(e, BrokenPipeError | ConnectionResetError) for e in _chain(error))
    if hung_up and request.kind == _native.RemoteKind.write and request.size() > 1 << 20:
        return " (is a chunk larger than the server's proto-max-bulk-len?)"
    return ""


def _warn(message: str) -> None:
    logging.getLogger("tokenferry").warning("remote tier: %s", message)


def _cause(error: BaseException) -> str:
    """One printable line, though the words may be the server's."""
    return ascii(str(error)[:200] or type(error).__name__)[1:-1]
