"""Starting the server, and stopping it once its running requests have finished."""

import ipaddress
import logging
import signal
import socket

import uvicorn

from bypath.engine.runtime import Runtime
from bypath.errors import UsageError, check_integer
from bypath.serve.app import build_app
from bypath.serve.guard import MOST_BODY_BYTES
from bypath.serve.protocol import MOST_CHOICES

log = logging.getLogger("bypath")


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
    names: list[str],
    api_key: str | None,
    most_queued: int,
    origins: list[str],
) -> None:
    host, port, *_ = listener.getsockname()
    is_loopback = ipaddress.ip_address(host).is_loopback
    app = build_app(runtime, names, api_key, most_queued, origins, is_loopback)
    if api_key is None and not is_loopback:
        log.warning("Anyone who can reach this machine can use the server. Set BYPATH_API_KEY.")
    log.info(
        f"Limits: {runtime.longest_request:,} tokens of context, {MOST_BODY_BYTES:,} bytes of body, "
        f"n up to {MOST_CHOICES}, {most_queued} choices running or waiting."
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, lifespan="on"))
    # After shutting down, uvicorn raises the signal again for the handler that it found. The default would kill.
    signal.signal(signal.SIGTERM, server.handle_exit)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Serving {names[0]} at {address}/v1", flush=True)
    log.info(f"Its chat page is {address}/")
    server.run([listener])
