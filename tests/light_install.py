"""Run by `make test-light`, in an environment that has only `pip install .`, and from an empty cache."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from urllib.request import Request, urlopen

FIXTURES = Path(__file__).parent / "fixtures"
BYPATH = Path(sys.executable).with_name("bypath")
MOST_BYTES = 600e6
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"


def run(*arguments, status=0, piped=""):
    done = subprocess.run([BYPATH, *map(str, arguments)], input=piped, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def check_environment():
    assert not any(map(find_spec, ("torch", "transformers"))), "the light install has torch"
    size = sum(path.lstat().st_size for path in Path(sys.prefix).rglob("*"))
    assert size < MOST_BYTES, size
    print(f"The environment takes {size / 1e6:,.0f} MB.")


def check_stored_models():
    import bypath

    for version in (1, 3, 4, 5, 6, 7):
        expected = json.loads((FIXTURES / f"format_{version}" / "expected.json").read_text("utf-8"))
        engine = bypath.Engine(FIXTURES / f"format_{version}" / "run", "f32")
        scores = engine.score(expected["context"], expected["continuation"])
        assert max(abs(ours - stored) for ours, stored in zip(scores, expected["scores"], strict=True)) < 1e-3, version
    schema = {"$defs": {"a": {"enum": ["heron"]}}, "type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 1}
    (done,) = engine.generate(["A"], 40, json_schema=schema | {"maxItems": 1})
    assert (json.loads(done.text), done.finish_reason) == (["heron"], "stop")


def check_commands(scratch):
    for name in ("qmod_a", "slmoe_a"):
        model = shutil.copytree(FIXTURES / "golden" / name, scratch / name)
        words = {"type": "WordLevel", "vocab": {str(each): each for each in range(64)}, "unk_token": "0"}
        (model / "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "Whitespace"}}))
        done = json.loads(run("generate", model, "--prompt=5 6 7", "--max-new-tokens=4", "--ignore-eos", "--json"))
        assert len(done["token_ids"]) == 4
    assert run("generate", FIXTURES / "tiny.gguf", "--prompt=A heron", "--max-new-tokens=4").startswith("A heron")

    model = shutil.copytree(FIXTURES / "format_3" / "run", scratch / "chat")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    answer = run("chat", model, "--max-new-tokens=4", "--weights=int4", piped="Who?")
    with subprocess.Popen(
        [BYPATH, "serve", model, "--port=0", "--weights=int4"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.]+:\d+", line)))
            asked = {
                "model": "chat",
                "messages": [{"role": "user", "content": "Who?"}],
                "max_tokens": 4,
                "temperature": 0,
            }
            request = Request(
                f"{address}/v1/chat/completions", json.dumps(asked).encode(), {"Content-Type": "application/json"}
            )
            assert json.load(urlopen(request))["choices"][0]["message"]["content"].strip() == answer.strip() != ""
        finally:
            server.terminate()


def check_refusals(scratch):
    model, out = FIXTURES / "format_3" / "run", f"--out={scratch / 'out'}"
    for arguments in (
        ["train", out],
        ["compare", out],
        ["quantize", model, "--weights=int4", out],
        ["convert", model, "--depth=0.5", out],
        ["export", model, "--format=hf", out],
        ["generate", model, "--prompt=A", "--device=cuda"],
        ["generate", FIXTURES / "format_2" / "run", "--prompt=A"],
    ):
        (line,) = run(*arguments, status=2).splitlines()
        assert "pip install '.[train]'" in line, line
    done = subprocess.run([sys.executable, "-c", "import bypath; bypath.load"], capture_output=True, text=True)
    assert "pip install '.[train]'" in done.stderr.splitlines()[-1]
    assert not (scratch / "out").exists()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"BYPATH_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        check_environment()
        check_commands(Path(scratch))
        check_stored_models()
        check_refusals(Path(scratch))
    print("The light install runs, chats and serves.")
