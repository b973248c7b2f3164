"""Starting the server, and stopping it once its running requests have finished."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
import sys
from pathlib import Path
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from bypath.engine.runtime import Runtime
from bypath.engine.saved_prefixes import SavedPrefixes
from bypath.errors import UsageError, check_integer, log, printable
from bypath.serve import guard
from bypath.serve.app import build_app
from bypath.serve.guard import MOST_BODY_BYTES
from bypath.serve.protocol import MOST_CHOICES

# A step takes the GIL many times, and waits this long each time for a thread that is busy with a large request.
SWITCH_SECONDS = 0.0005


class Connection(H11Protocol):
    """Drops a client that stops reading. It would keep its answer in memory, and hold up a shutdown."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any byte which the client does not take pauses writing

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop = self.loop.call_later(guard.STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._drop.cancel()
        super().resume_writing()


class Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            os._exit(
                128 + sig
            )  # a file that is half saved is never read, and cancelling each task would print its traceback
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping once the running requests have finished. Ctrl-C stops at once.")
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    check_integer("--port", port, least=0, most=65535)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def serve(
    listener: socket.socket,
    runtime: Runtime,
    name: str,
    api_key: str | None,
    most_queued: int,
    origins: list[str],
    prefixes: Path | None,
) -> None:
    host, port, *_ = listener.getsockname()
    is_loopback = ipaddress.ip_address(host).is_loopback
    if saved := SavedPrefixes(runtime, prefixes) if prefixes else None:
        saved.load()
    app = build_app(runtime, name, api_key, most_queued, origins, is_loopback, saved)
    if api_key is None and not is_loopback:
        log.warning("Anyone who can reach this machine can use the server. Set BYPATH_API_KEY.")
    log.info(
        f"Limits: {runtime.longest_request:,} tokens of context, {MOST_BODY_BYTES:,} bytes of body, "
        f"n up to {MOST_CHOICES}, {most_queued} choices running or waiting."
    )
    server = Server(uvicorn.Config(app, http=Connection, log_level="warning", access_log=False, lifespan="on"))
    gc.freeze()  # a full collection stops every thread, and would go through all that was imported
    sys.setswitchinterval(SWITCH_SECONDS)
    # After shutting down, uvicorn raises the signal again for the handler that it found. The default would kill.
    signal.signal(signal.SIGTERM, server.handle_exit)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Serving {printable(name)} at {address}/v1", flush=True)
    log.info(f"Its chat page is {address}/")
    server.run([listener])
