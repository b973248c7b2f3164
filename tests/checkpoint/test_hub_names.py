"""Naming a model as people do, against a mock hub on loopback."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from gguf_files import SHAPE, exported, rewritten
from huggingface_hub import constants
from support import new_model

import bypath
from bypath.checkpoint.gguf.remote import choose
from bypath.checkpoint.hub import HubName
from bypath.checkpoint.source import open_source
from bypath.errors import UsageError

NAMES = ["m-BF16.gguf", "m-F16.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_XL.gguf", "m.q4_k_m.gguf", "mmproj-Q5_0.gguf"]
NAMES += [f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)] + ["m_Q2_K.gguf"]


class Handler(BaseHTTPRequestHandler):
    """One repository, owner/repo."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.split("/", 5)[-1]
        if "/owner/repo" not in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": each, "size": len(data), "oid": "0" * 40} for each, data in hub.files.items()
            ]
            return self.answer(200, json.dumps(listed).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": each} for each in hub.files]
            return self.answer(200, json.dumps({"id": "owner/repo", "sha": hub.commit, "siblings": siblings}).encode())
        if (data := hub.files.get(name)) is None:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit}
        if self.command == "GET":
            hub.asked.append((name, start))
            data = hub.spoil(data)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, data[start:], headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # whoever reads only a header hangs up
            self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return exported(new_model("dense", **SHAPE), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def hub(plain, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.files, server.asked, server.spoil = dict.fromkeys(NAMES[:6], plain.read_bytes()), [], bytes
        server.commit = "c" * 40
        server.blobs = lambda: sorted((tmp_path / "hub").glob("*/blobs/*"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("owner/repo", ["m.q4_k_m.gguf"]),
        ("hf.co/owner/repo:latest", ["m.q4_k_m.gguf"]),
        ("https://huggingface.co/owner/repo:q8_0", ["m-Q8_0.gguf"]),
        ("owner/repo:q2_k", ["m_Q2_K.gguf"]),
        ("owner/repo:F16", ["m-F16.gguf"]),
        ("owner/repo:Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("owner/repo:Q6_K", NAMES[6:8]),
        ("owner/repo/Q6_K/m-Q6_K-00002-of-00002.gguf", NAMES[6:8]),
        ("https://huggingface.co/owner/repo/blob/main/m-BF16.gguf", ["m-BF16.gguf"]),
    ],
)
def test_which_file_a_name_means(name, chosen):
    assert choose(HubName.parse(name), NAMES) == chosen


@pytest.mark.parametrize("name", ["owner/repo:Q5_0", "owner/repo:Q4_K", "owner/repo:K_M", "owner/repo/other.gguf"])
def test_a_name_that_means_no_file_gets_the_choices(name):
    with pytest.raises(UsageError, match=r"Name one of these.*m-Q8_0\.gguf"):
        choose(HubName.parse(name), NAMES)


def test_only_the_chosen_file_is_fetched_once_and_it_then_works_offline(hub, plain, monkeypatch):
    hub.files["config.json"] = b'{"model_type": "llama"}'  # as many such repositories have
    expected = bypath.Engine(plain, threads=1).score([1, 2], [3, 4])
    assert bypath.Engine("owner/repo", threads=1).score([1, 2], [3, 4]) == expected
    assert {name for name, _ in hub.asked} == {"config.json", "m.q4_k_m.gguf"}
    hub.asked.clear()
    hub.commit = "d" * 40  # a later upload must not hide the copy
    hub.files["m.q4_k_m.gguf"] += b"new"
    path = open_source("owner/repo:Q4_K_M").path
    assert bypath.load("owner/repo").origin.hub_id == "owner/repo" and "m.q4_k_m.gguf" not in dict(hub.asked)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {open_source(name).path for name in ("owner/repo", "owner/repo:q4_k_m", "owner/repo/m.q4_k_m.gguf")} == {
        path
    }
    with pytest.raises(UsageError, match="HF_HUB_OFFLINE"):
        open_source("owner/repo:Q8_0")


def test_a_split_file_comes_whole(hub, plain, tmp_path):
    rewritten(plain, tmp_path / "m-Q2_K.gguf", split_max_tensors=8)
    hub.files |= {f"Q2_K/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    assert len(open_source("owner/repo:Q2_K").shards) == 3


def test_an_interrupted_download_goes_on_from_where_it_stopped(hub, plain, monkeypatch):
    def interrupted(url, file, **options):
        file.write(plain.read_bytes()[:100_000])
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("bypath.checkpoint.gguf.remote.http_get", interrupted)
        open_source("owner/repo:Q8_0")
    assert open_source("owner/repo:Q8_0").path.read_bytes() == plain.read_bytes()
    assert hub.asked[-1] == ("m-Q8_0.gguf", 100_000) and len(hub.blobs()) == 1


def test_a_damaged_download_is_not_kept(hub):
    hub.spoil = lambda data: data[:-9] + b"x" + data[-8:]
    with pytest.raises(UsageError, match="damaged on its way"):
        open_source("owner/repo:Q8_0")
    assert not hub.blobs()


def test_what_cannot_run_is_refused_before_its_weights_are_downloaded(hub, plain, tmp_path):
    hub.files["m-Q8_0.gguf"] = rewritten(plain, tmp_path / "m.gguf", {"general.architecture": "rwkv7"}).read_bytes()
    with pytest.raises(UsageError, match="architecture rwkv7"):
        open_source("owner/repo:Q8_0")
    assert not hub.blobs()
    with pytest.raises(UsageError, match="least that would do"):
        bypath.Engine("owner/repo:F16", memory_bytes=10**6)
    assert not hub.blobs()
    hub.files = {"config.json": b'{"model_type": "rwkv7"}', "model.safetensors": bytes(99)}
    with pytest.raises(UsageError, match="rwkv7"):
        open_source("owner/repo")
    assert "model.safetensors" not in dict(hub.asked)
    with pytest.raises(UsageError, match="no such model"):
        open_source("owner/other:Q8_0")


def test_fit_downloads_no_weights(hub, plain, command):
    figures = json.loads(command("fit", "owner/repo:Q8_0", "--json").out)
    assert figures["fits"] and figures["disk_bytes"] > figures["download_bytes"] == plain.stat().st_size
    assert not hub.blobs()
    hub.files = {name: (plain.parent / name).read_bytes() for name in ("config.json", "model.safetensors")}
    figures = json.loads(command("fit", "owner/repo", "--json").out)
    assert figures["download_bytes"] == len(hub.files["model.safetensors"]) and "model.safetensors" not in dict(
        hub.asked
    )
    assert open_source("owner/repo").has_weights
    assert json.loads(command("fit", "owner/repo", "--json").out)["download_bytes"] == 0
