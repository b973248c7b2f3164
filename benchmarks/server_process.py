"""`bypath serve` in a process of its own, and a client light enough to share its cores."""

import json
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit


@contextmanager
def serving(model, *flags):
    """Yields the process and its port."""
    command = [sys.executable, "-m", "bypath", "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, urlsplit(process.stdout.readline().split()[-1]).port
        finally:
            process.terminate()


@contextmanager
def posted(port, body, path="/v1/completions"):
    """Yields the connection, with the request sent."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        sent = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, sent, {"Content-Type": "application/json"})
        yield connection
