"""Each newer family in Bypath and in llama.cpp, on files that llama.cpp's own converter and quantiser wrote.

The weights are random. The vocabularies and chat templates are those in llama.cpp's source tree. It needs the `bench`
extra, and sentencepiece for the converter.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import CHECKOUT, THREADS, Table, mean_kl, new_parser

import bypath
from bypath.checkpoint.gguf.file import GgufFile, Part
from bypath.engine.runtime import Runtime
from bypath.evaluate.stickiness import FullScoring

sys.path.append(str(CHECKOUT / "tests"))
import families
import llama_cpp
import torch
from transformers.utils.chat_template_utils import render_jinja_template


class Vocabulary(NamedTuple):
    name: str  # of its file in llama.cpp's models folder
    template: str
    changes: dict = {}


QWEN, GEMMA4 = Vocabulary("qwen35", "Qwen3.5-4B"), Vocabulary("gemma-4", "google-gemma-4-31B-it")
# The tree lacks the other three vocabularies, so their pre-tokenizers run over others of the same kind.
VOCABULARIES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), QWEN),
    "gemma3": Vocabulary("llama-spm", "google-gemma-2-2b-it", {"add_space_prefix": False}),
    **dict.fromkeys(("gemma4_moe", "gemma4_e"), GEMMA4),
    "gpt_oss": Vocabulary("llama-bpe", "openai-gpt-oss-120b", {"pre": "gpt-4o"}),
    **dict.fromkeys(("lfm2", "lfm2_moe"), Vocabulary("llama-bpe", "LFM2.5-8B-A1B", {"pre": "lfm2"})),
}
# Every row is whole spans of 256 columns. llama.cpp also needs DeltaNet's keys and values to be of one size.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "initializer_range": 0.02,
}
WIDER = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "global_head_dim": 128}
WIDER |= {"num_experts": 32, "num_local_experts": 32, "num_experts_per_tok": 8, "top_k_experts": 8}
WIDER |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
OWN = {
    "qwen3_next": {"mlp_only_layers": [], "attention_bias": False},
    "gemma3": {"query_pre_attn_scalar": 64, "layer_types": None, "num_hidden_layers": 6},
    "gemma4_e": {"hidden_size_per_layer_input": 256},
    "gpt_oss": {"swiglu_limit": 7.0, "num_experts_per_tok": 4},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"routed_scaling_factor": 1.0, "num_experts_per_tok": 4},
}
TOKENS, LOGIT_DEVIATION, ROUTER_DEVIATION = 300, 2.2, 2.0
CHAT = [
    {"role": "user", "content": "What's 1234+56?\n\nनमस्ते, 東京!"},
    {"role": "assistant", "content": "It's 1290."},
    {"role": "user", "content": "  And iPhone/iPad's  price?"},
]
CONVERT = """
import json, runpy, sys
source, vocabulary, changes = sys.argv[1:4]
sys.path[:0] = [source, source + "/gguf-py"]
import gguf, conversion.base as base

def set_vocab(self):
    found = gguf.GGUFReader(vocabulary).fields
    values = {key: each.contents() for key, each in found.items() if key.startswith("tokenizer.ggml.")}
    for key, value in (values | json.loads(changes)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        self.gguf_writer.add_key_value(key, value, kind)

write = base.ModelBase.write
base.ModelBase.write = lambda self: (setattr(self, "set_vocab", lambda: set_vocab(self)), write(self))
sys.argv = ["convert", *sys.argv[4:]]
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def random_model(name, vocab):
    settings = families.FAMILIES[name][1]
    changes = WIDE | {key: value for key, value in WIDER.items() if key in settings} | OWN.get(name, {})
    changes |= {"vocab_size": vocab} | ({"vocab_size_per_layer_input": vocab} if name == "gemma4_e" else {})
    model = families.new_family(name, deviation=0.01, **changes)
    with torch.no_grad():
        # Gemma 4 does not scale its attention's scores, and its real norms are small to match.
        for key, gain in model.named_parameters():
            gain *= 0.125 if name.startswith("gemma4") and "k_norm" in key else 1
            # A trained router has favourites. One that does not would swap an expert of full weight at each near tie.
            if key.endswith((".gate.weight", "router.weight", "router.proj.weight")):
                gain *= ROUTER_DEVIATION / gain.std() / (1 if name.startswith("gemma4") else gain.shape[1] ** 0.5)
        model.lm_head.weight *= LOGIT_DEVIATION / model(torch.arange(100, 132)[None]).logits.std()
    return model


def converted(name, folder, arguments):
    """The files that llama.cpp makes of a random model, by their types."""
    vocabulary, models = VOCABULARIES[name], arguments.source / "models"
    with (path := models / f"ggml-vocab-{vocabulary.name}.gguf").open("rb") as file:
        vocab = len(GgufFile([Part(path.name, path.stat().st_size, file.read)]).metadata["tokenizer.ggml.tokens"])
    model = random_model(name, vocab)
    families.in_mxfp4(model, folder) if name == "gpt_oss" else model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * vocab}, "added_tokens": []}))
    changes = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.changes.items()}
    changes["tokenizer.chat_template"] = (models / "templates" / f"{vocabulary.template}.jinja").read_text()
    files = {"MXFP4" if name == "gpt_oss" else "F16": (first := folder / "first.gguf")}
    flags = [folder, "--outtype", "f16", "--outfile", first, *["--no-mtp"] * name.startswith("qwen")]
    quietly(sys.executable, "-c", CONVERT, arguments.source, path, json.dumps(changes), *flags)
    if name != "gpt_oss":
        files["Q4_K_M"] = folder / "second.gguf"
        quietly(arguments.programs / "llama-quantize", first, files["Q4_K_M"], "Q4_K_M", THREADS)
    return files


def quietly(*command):
    if (done := subprocess.run(command := [*map(str, command)], capture_output=True, check=False)).returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")


def same_ids(runtime, peer, name, source):
    """On llama.cpp's own test texts, and on a chat as transformers renders it."""
    texts = (source / "models" / "ggml-vocab-qwen35.gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    texts += [message["content"] for message in CHAT]
    encoder, template = runtime.encoder, runtime.encoder.template
    same = sum(list(encoder.encode(text)) == peer.tokenize(text.encode(), special=True) for text in texts)
    options = {"chat_template": template.text, "add_generation_prompt": True, **template.special_tokens}
    prompt = render_jinja_template([CHAT], **options)[0][0]
    return f"{same} of {len(texts)}", "yes" if encoder.chat(CHAT) == peer.tokenize(
        prompt.encode(), False, True
    ) else "no"


def own_logprobs(runtime, ids):
    runtime.finish([request := FullScoring(ids[:1], ids[1:])])
    return np.stack(request.distributions).astype(np.float32)


def compare(table, name, kind, path, source):
    runtime = Runtime(path, threads=THREADS)
    peer = llama_cpp.Llama(
        str(path), n_ctx=512, n_threads=THREADS, n_threads_batch=THREADS, logits_all=True, verbose=False
    )
    ids = np.random.default_rng(0).integers(300, 30000, TOKENS + 1).tolist()
    peer.eval(ids[:-1])
    theirs = torch.from_numpy(peer.scores[:TOKENS])
    logprobs = {"ours": own_logprobs(runtime, ids)}
    # By default, a file of floats is rounded to 8 bits.
    logprobs["stored"] = own_logprobs(Runtime(path, "f32", THREADS), ids) if kind == "F16" else logprobs["ours"]
    with torch.no_grad():
        exact = bypath.load(path)(torch.tensor([ids[:-1]])).logits[0]
    for key, logits in (("theirs", theirs), ("exact", exact)):
        logprobs[key] = logits.log_softmax(1).numpy()
    pairs = ("theirs", "stored"), ("theirs", "ours"), ("exact", "ours"), ("exact", "theirs")
    kls = [f"{mean_kl(logprobs[first], logprobs[second]):.4f}" for first, second in pairs]
    table.add(name, kind, *same_ids(runtime, peer, name, source), f"{exact.std():.1f}", *kls)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("programs", type=Path, help="the folder with its programs")
    parser.add_argument("--families", nargs="+", default=[*VOCABULARIES])
    arguments = parser.parse_args()
    families.FAMILIES["lfm2"] = ("lfm2", {"layer_types": ["conv", "full_attention"] * 2, "tie_word_embeddings": True})
    kls = "KL from llama.cpp, as stored", "By default", "Bypath from floats", "llama.cpp from floats"
    table = Table("llama_parity", arguments, "Family", "Type", "Same ids", "Same prompt", "Logits' deviation", *kls)
    for name in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            for kind, path in converted(name, Path(folder), arguments).items():
                compare(table, name, kind, path, arguments.source)
    table.save()
