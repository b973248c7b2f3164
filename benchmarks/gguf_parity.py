"""GGUF files in our engine and in llama.cpp: the token ids, the chat prompt, and the KL between their predictions."""

import argparse
from pathlib import Path

import llama_cpp
import numpy as np
from common import THREADS, mean_kl, print_row
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from llama_peer import LlamaPeer

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime
from bypath.evaluate.stickiness import FullScoring

PROMPT, WINDOW, CHARACTERS = 32, 256, 100_000
CHAT = [
    {"role": "user", "content": "Who wrote Middlemarch?"},
    {"role": "assistant", "content": "George Eliot, in 1871."},
    {"role": "user", "content": "Café au lait,  or tea?\n"},
]


def their_chat_prompt(vocabulary):
    end, start = (
        vocabulary.detokenize([each], special=True).decode()
        for each in (vocabulary.token_eos(), vocabulary.token_bos())
    )
    prompt = Jinja2ChatFormatter(vocabulary.metadata["tokenizer.chat_template"], end, start)(messages=CHAT).prompt
    return vocabulary.tokenize(prompt.encode(), add_bos=False, special=True)


def kl(runtime, peer, window):
    runtime.finish([request := FullScoring(window[:PROMPT], window[PROMPT:])])
    theirs = peer.distributions(window[:PROMPT], window[PROMPT:])
    return mean_kl(theirs, np.stack(request.distributions))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="of chat models")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8")[:CHARACTERS]
    print_row("File", "MB", "Imported", "Same ids", "Same chat prompt", "KL from llama.cpp")
    for path in arguments.files:
        runtime, peer = Runtime(path, threads=THREADS), LlamaPeer(path, WINDOW)
        vocabulary = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        ids = read_tokenizer(runtime.folder).encode(text).ids
        starts = np.linspace(0, len(ids) - WINDOW, arguments.windows, dtype=int)
        print_row(
            path.name,
            *(f"{size / 1e6:,.0f}" for size in (path.stat().st_size, runtime.backend.weight_bytes.total)),
            f"{ids == vocabulary.tokenize(text.encode())}, {len(ids):,}",
            bypath.Engine(path).chat_prompt(CHAT) == their_chat_prompt(vocabulary),
            f"{np.mean([kl(runtime, peer, ids[start : start + WINDOW]) for start in starts]):.4f}",
        )
