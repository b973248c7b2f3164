"""llama.cpp as a peer: a stock Llama checkpoint as GGUF, quantised by llama.cpp itself, driven through its C API."""

import ctypes
import time
from typing import NamedTuple

import llama_cpp
import numpy as np
from common import THREADS, work_folder

from bypath.export.run import export

FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
_silence = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_silence, None)
llama_cpp.llama_backend_init()


class Rates(NamedTuple):
    prefill: float
    decode: float


def gguf_file(source, quantisation):
    whole, path = (work_folder() / f"{source.rpartition('/')[2]}.{kind}.gguf" for kind in ("f32", quantisation))
    if not path.exists():
        whole.unlink(missing_ok=True)
        export(source, "gguf", whole, None, False, "f32")
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[quantisation]
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {source}.")
        whole.unlink()
    return path


class LlamaPeer:
    def __init__(self, path, context, flash_attention=True, sequences=1):
        model_settings, settings = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), model_settings)
        settings.n_ctx = settings.n_batch = context
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(context, 0, 1)

    def time(self, prompt, steps, sample=np.argmax):
        started = time.perf_counter()
        token = int(sample(self._feed(prompt, 0, 1)))
        prefilled = time.perf_counter()
        for step in range(steps):
            token = int(sample(self._feed([token], len(prompt) + step, 1)))
        return Rates(len(prompt) / (prefilled - started), steps / (time.perf_counter() - prefilled))

    def generate(self, prompts, new_tokens):
        """Greedily, all the prompts in one batch a step."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        entries = [
            (token, at, number, at == len(ids) - 1)
            for number, ids in enumerate(prompts)
            for at, token in enumerate(ids)
        ]
        for step in range(new_tokens):
            tokens = self._decode(entries).argmax(1).tolist()
            entries = [(token, len(prompts[number]) + step, number, True) for number, token in enumerate(tokens)]

    def score(self, prompt, continuation):
        return self.distributions(prompt, continuation)[range(len(continuation)), continuation].tolist()

    def distributions(self, prompt, continuation):
        """Logprobs, [continuation, vocab]."""
        logits = self._feed(prompt + continuation[:-1], 0, len(continuation))
        logits = logits - logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _feed(self, ids, position, predictions):
        if not position:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        return self._decode([(token, position + at, 0, at >= len(ids) - predictions) for at, token in enumerate(ids)])

    def _decode(self, entries):
        """Each entry is a token, its position, its sequence, and whether it gets logits."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = entry
            batch.n_seq_id[at] = 1
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed.")
        predictions = sum(entry[3] for entry in entries)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (predictions, self.vocab))
