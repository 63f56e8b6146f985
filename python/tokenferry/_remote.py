"""Carries the engine's requests to Valkey or Redis, through redis-py."""

import logging
import re
import ssl
import threading
from typing import Any
from urllib.parse import urlsplit

from tokenferry import _native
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

_Client = redis.Redis | redis.RedisCluster


class Remote:
    """The threads that serve a `RemoteQueue`. No message of theirs repeats the URL's password.

    A wrong URL or a refusal by the server is raised at once. A server that cannot be reached is
    only logged, since it may be back before it is needed.
    """

    def __init__(self, url: str) -> None:
        self._url = re.sub("^valkey", "redis", url.strip(), flags=re.IGNORECASE)
        self._timeout = _timeout_of(self._url)
        self.queue = _native.RemoteQueue(self._timeout)
        self._connecting = threading.Lock()
        self._client: _Client | None = None
        self._threads = [
            threading.Thread(target=self._serve, name="tokenferry-remote", daemon=True)
            for _ in range(self.queue.threads())
        ]
        try:
            self.client()
        except Exception as error:
            _raise_if_lasting(error)
            logging.getLogger("tokenferry").warning(
                "remote tier: %s (it costs only misses)", _cause(error)
            )

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self.queue.close()
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(self._timeout / len(self._threads))
        if self._client is not None:
            self._client.close()

    def client(self) -> _Client:
        with self._connecting:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> _Client:
        # The one retry replaces a connection that the server has closed while it was idle.
        options: dict[str, Any] = {
            "socket_timeout": self._timeout,
            "socket_connect_timeout": self._timeout,
            "socket_read_size": _READ_BYTES,
            "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        }
        client = redis.Redis.from_url(self._url, **options)
        try:
            # Every user may ask this, whatever the ACL.
            hello = client.execute_command("HELLO")
        except BaseException:
            client.close()
            raise
        if b"cluster" not in (hello.values() if isinstance(hello, dict) else hello):
            return client
        client.close()
        return redis.RedisCluster.from_url(self._url, require_full_coverage=False, **options)

    def _serve(self) -> None:
        while (request := self.queue.next()) is not None:
            try:
                request.finish(self._answer(request))
            except Exception as error:  # A server that sends rubbish can make a client raise any.
                request.fail(_cause(error))

    def _answer(self, request: _native.RemoteRequest) -> list[bytes]:
        pipeline = self.client().pipeline(transaction=False)
        data = request.data().data
        for name, offset, size in request.items():
            if request.kind == _native.RemoteKind.read:
                pipeline.getrange(name, offset, offset + size - 1)
            elif request.kind == _native.RemoteKind.write:
                pipeline.set(name, data[offset : offset + size])
            else:
                pipeline.unlink(name)
        # If it raised them itself, the client would quote the whole value in its message.
        replies = [
            # A value of another type is damage that the next write mends, not a failing server.
            b"damaged" if isinstance(reply, Exception) and "WRONGTYPE" in str(reply) else reply
            for reply in pipeline.execute(raise_on_error=False)
        ]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        if request.kind != _native.RemoteKind.read:
            if request.kind == _native.RemoteKind.write and not all(replies):
                raise redis.InvalidResponse("the server did not confirm a write")
            return []
        if not all(isinstance(reply, bytes) for reply in replies):
            raise redis.InvalidResponse(
                "the server answered a read with something other than bytes"
            )
        return replies


def _timeout_of(url: str) -> float:
    """Also checks the URL. The parser's own messages may quote a part of the password."""
    try:
        options = redis.connection.parse_url(url)
        if "path" in options or ("host" in options and re.fullmatch(r"/?\d*", urlsplit(url).path)):
            return float(options.get("socket_timeout", _TIMEOUT))
    except ValueError:
        pass
    raise InvalidArgument(
        f"{_OPERATION} must be a URL such as redis://user:password@host:6379/0, with a scheme of"
        " redis, rediss, valkey, valkeys or unix, and special characters percent-encoded"
    )


def _raise_if_lasting(error: Exception) -> None:
    """Raises for a failure to connect that waiting will not mend."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            raise AccessDenied(f"{_OPERATION}: the server refused: {_cause(link)}") from None
        if isinstance(link, ssl.SSLCertVerificationError) or (
            isinstance(link, ssl.SSLError) and "ALERT" in str(link.reason)
        ):
            raise AccessDenied(f"{_OPERATION}: TLS failed: {_cause(link)}") from None
        if isinstance(link, TypeError) and "keyword argument" in str(link):
            option = str(link).partition("keyword argument ")[2]
            raise InvalidArgument(f"{_OPERATION}: its scheme has no option {option}") from None
        link = link.__cause__ or link.__context__


def _cause(error: BaseException) -> str:
    """One printable line, though the words may be the server's."""
    return ascii(str(error)[:200] or type(error).__name__)[1:-1]
