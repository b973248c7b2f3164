"""Real servers: a process as users start it, and one in a thread for tests that must reach inside."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import openai
import pytest
import uvicorn
from support import edit_json

from bypath.engine.runtime import Runtime
from bypath.serve.app import build_app
from bypath.serve.run import Connection, listen

TEMPLATE = "{{ opening | default('') }}{% for each in messages %}{{ each.content }}\n{% endfor %}"


@pytest.fixture(scope="session")
def chat_model(trained, tmp_path_factory):
    """It is greedy unless asked, has a long context, and a template under which it writes its usual prose."""
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("served") / "tiny")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    edit_json(folder / "generation_config.json", do_sample=False)
    edit_json(folder / "config.json", max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="session")
def launch(chat_model):
    @contextmanager
    def launched(*flags, model=chat_model, **environment):
        command = [sys.executable, "-m", "bypath", "serve", model, "--port", "0", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
            try:
                line = process.stdout.readline()
                assert line, process.stderr.read()
                yield process, line.split()[-1]
            finally:
                process.kill()

    return launched


@pytest.fixture(scope="session")
def url(launch):
    with launch() as (process, address):
        threading.Thread(target=process.stderr.read, daemon=True).start()  # or its log would fill the pipe
        yield address


@pytest.fixture(scope="session")
def client(url):
    return openai.OpenAI(base_url=url, api_key="ignored", max_retries=0, timeout=60)


@pytest.fixture
def inside(chat_model):
    """Start a server in this process. Returns its runtime and a client."""
    with ExitStack() as stack:

        def start(queue=16, model=chat_model, key=None, origins=(), is_loopback=True, **options):
            runtime, listener = Runtime(model, threads=1, **options), stack.enter_context(listen("127.0.0.1", 0))
            app = build_app(runtime, "tiny", key, queue, origins, is_loopback)
            server = uvicorn.Server(uvicorn.Config(app, http=Connection, log_config=None))
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            return runtime, openai.OpenAI(base_url=address, api_key="ignored", max_retries=0, timeout=60)

        yield start


@pytest.fixture
def held_back(monkeypatch):
    def hold(runtime):
        """The engine runs a step for each release of the result, and otherwise one a second."""
        steps, run = threading.Semaphore(0), runtime.backend.step
        monkeypatch.setattr(runtime.backend, "step", lambda chunks: (steps.acquire(timeout=1), run(chunks))[1])
        return steps

    return hold
