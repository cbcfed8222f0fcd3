"""Listens for HTTP and gRPC on one event loop, until told to stop."""

import asyncio
import contextlib
import math
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import grpc
import uvicorn
import uvloop

from stoker.errors import OptionError
from stoker.runtime.host import libc
from stoker.serve.auth import Guard
from stoker.serve.errors import ServerError
from stoker.serve.grpc_service import Service
from stoker.serve.http_app import create_app
from stoker.serve.http_connections import KEEP_ALIVE_SECONDS, Connection
from stoker.serve.limits import Limits
from stoker.serve.models import Repository

# Requests end by their deadline; this is the time left after it for their replies to be sent.
_SEND_SECONDS = 1
_SWEEP_SECONDS = 0.25
# Threads for the gRPC calls that have no place: probes, and those that are being refused.
_SPARE_THREADS = 256
_M_ARENA_MAX = -8
_TRIM_SECONDS = 1
_GRPC_WAITS = ("server_handshake_timeout", "keepalive_time", "keepalive_timeout", "http2.ping_timeout")


@dataclass(frozen=True)
class Tls:
    """A certificate chain and its key, as PEM files."""

    certificate: Path
    key: Path

    def __post_init__(self) -> None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise OptionError(
                f"Cannot use '{self.certificate}' and '{self.key}' for TLS: {error}. "
                "Give a PEM certificate and its unencrypted PEM key."
            ) from None


@dataclass(frozen=True)
class Endpoints:
    """Where a server listens. A port of 0 is chosen by the system."""

    host: str
    http_port: int
    grpc_port: int
    tls: Tls | None = None

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def run(repository: Repository, endpoints: Endpoints, guard: Guard, announce: Callable[[Endpoints], None]) -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests that were accepted."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with listen(repository, endpoints, guard) as bound:
            announce(bound)
            trimming = asyncio.create_task(_return_free_memory())
            await stop.wait()
            trimming.cancel()

    # glibc would give each of gRPC's threads a heap of its own, which stays as large as the largest request in it.
    libc.mallopt(_M_ARENA_MAX, 2)
    uvloop.run(main())


@contextlib.asynccontextmanager
async def listen(repository: Repository, endpoints: Endpoints, guard: Guard) -> AsyncIterator[Endpoints]:
    """Serves while the block runs, and gives it the ports in use. Closes `repository` at the end."""
    allowed = repository.limits.timeout + _SEND_SECONDS
    with contextlib.closing(repository), _bind(endpoints, endpoints.http_port, "--port") as listener:
        service = Service(repository, guard)
        grpc_server, grpc_port = _grpc_server(service, repository.limits, endpoints)
        http_server = _http_server(repository, endpoints.tls, guard, allowed)
        grpc_server.start()
        serving_http = asyncio.create_task(http_server.serve([listener]))
        sweeping = asyncio.create_task(_cut_off_overdue(http_server, service, allowed))
        try:
            yield replace(endpoints, http_port=listener.getsockname()[1], grpc_port=grpc_port)
        finally:
            http_server.should_exit = True
            await asyncio.gather(serving_http, asyncio.to_thread(grpc_server.stop(allowed).wait))
            sweeping.cancel()


async def _return_free_memory() -> None:
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(libc.malloc_trim, 0)


async def _cut_off_overdue(http_server: uvicorn.Server, service: Service, seconds: float) -> None:
    """Ends the exchanges whose clients stall, which cannot be told that their deadline has passed."""
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        service.cut_off_overdue(seconds)
        for connection in list(http_server.server_state.connections):
            assert isinstance(connection, Connection)
            connection.cut_off_if_overdue(seconds)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again once HTTP has drained, which cuts off gRPC's requests."""
        yield


def _bind(endpoints: Endpoints, port: int, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in endpoints.host else socket.AF_INET
    try:
        return socket.create_server((endpoints.host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ServerError(f"Cannot listen on {endpoints.address(port)}: {error}. Change --host or {option}.") from None


def _http_server(repository: Repository, tls: Tls | None, guard: Guard, grace: float) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(repository, guard),
        http=cast(type[Connection], partial(Connection, unfinished={})),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(grace),
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    return _HttpServer(config)


def _grpc_server(service: Service, limits: Limits, endpoints: Endpoints) -> tuple[grpc.Server, int]:
    # gRPC does not say why it cannot bind, so the port is tried first.
    _bind(endpoints, endpoints.grpc_port, "--grpc-port").close()
    milliseconds = min(math.ceil((limits.timeout + _SEND_SECONDS) * 1000), 2**31 - 1)
    options = [
        ("grpc.max_receive_message_length", limits.max_request_bytes),
        # A client that stalls before a call has begun, in its handshake or its headers, answers no ping.
        *((f"grpc.{name}_ms", milliseconds) for name in _GRPC_WAITS),
        # By default a second server could take the same port, and half of the requests with it.
        ("grpc.so_reuseport", 0),
    ]
    threads = service.most_calls + _SPARE_THREADS
    server = grpc.server(ThreadPoolExecutor(threads), [service.handler()], None, options, threads)
    address, tls = endpoints.address(endpoints.grpc_port), endpoints.tls
    if tls is None:
        return server, server.add_insecure_port(address)
    credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
    return server, server.add_secure_port(address, credentials)
