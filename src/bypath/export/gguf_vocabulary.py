"""A tokenizer, its end tokens and the settings for sampling, as GGUF metadata."""

import json
from typing import Any

import gguf
from tokenizers import Tokenizer

from bypath.checkpoint.gguf.settings import SAMPLING_KEYS
from bypath.checkpoint.gguf.vocabulary import END_KEYS, END_TOKENS, PRE_TOKENIZERS
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.source import generation_settings, stop_ids
from bypath.checkpoint.tokenizer import read_tokenizer, special_tokens, start_ids, template_texts
from bypath.errors import UsageError, log


class Vocabulary:
    """Read first, so that a tokenizer which llama.cpp would misread is refused before the model loads."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.tokenizer = read_tokenizer(folder) if (folder / "tokenizer.json").is_file() else None
        if self.tokenizer is not None:
            self.described = json.loads(self.tokenizer.to_str())
            first = self.described["pre_tokenizer"] or {}
            self.name, *_ = PRE_TOKENIZERS.get(tuple(map(_step_name, first.get("pretokenizers", [first]))), [""])
            normaliser = (self.described["normalizer"] or {}).get("type")
            if not self.name or self.described["model"]["type"] != "BPE" or normaliser not in (None, "NFC"):
                raise UsageError(
                    "GGUF export knows the byte-level tokenizers of Bypath, GPT-2, SmolLM, Qwen and Llama 3, and this "
                    "is none of them. Export with --format hf, and use llama.cpp's own converter on that."
                )

    def write(self, writer: gguf.GGUFWriter, size: int) -> None:
        _write_sampling(writer, generation_settings(self.folder))
        if (tokenizer := self.tokenizer) is None:
            writer.add_tokenizer_model("none")
            return
        tokens, kinds = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
        added = tokenizer.get_added_tokens_decoder()
        for token, index in tokenizer.get_vocab().items():
            if index < size:
                tokens[index], kinds[index] = token, gguf.TokenType.NORMAL
                if index in added:
                    kinds[index] = gguf.TokenType.CONTROL if added[index].special else gguf.TokenType.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.name)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        writer.add_token_merges([" ".join(pair) for pair in self.described["model"]["merges"]])
        self._write_special_ids(writer, tokenizer, size)
        if templates := template_texts(self.folder):
            writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])

    def _write_special_ids(self, writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
        named = {name: tokenizer.token_to_id(text) for name, text in special_tokens(self.folder).items()}
        ids = {name: [index] for name, index in named.items() if index is not None and index < size}
        starts, stops = start_ids(tokenizer), [index for index in stop_ids(self.folder) if index < size]
        # A chat template reads these two as bos_token and eos_token. Left out, each would be an ordinary token.
        first, last = starts + ids.get("bos_token", []), ids.get("eos_token", []) + stops
        writer.add_add_bos_token(bool(starts))
        if first or last:
            writer.add_bos_token_id((first + last)[0])
            writer.add_eos_token_id((last + first)[0])

        # llama.cpp knows some end tokens by their text, and has only two keys for the others.
        def is_known(index: int) -> bool:
            return tokenizer.id_to_token(index) in END_TOKENS.union(*END_KEYS.values())

        others = sorted((index for index in reversed(stops) if index != last[0]), key=is_known)
        for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others):
            add(index)
        if lost := [index for index in others[2:] if not is_known(index)]:
            log.warning(f"GGUF has no room for so many end tokens. The export will not stop at the ids {lost}.")
        for name, add in (("unk_token", writer.add_unk_token_id), ("pad_token", writer.add_pad_token_id)):
            for index in ids.get(name, ()):
                add(index)


def _write_sampling(writer: gguf.GGUFWriter, settings: dict[str, Any]) -> None:
    if not settings.get("do_sample"):  # transformers then passes over all but the penalty
        greedy = {"temperature": 0} if settings.get("do_sample") is False else {}
        settings = {"repetition_penalty": settings.get("repetition_penalty")} | greedy
    elif settings.get("temperature") is None:
        settings = settings | {"temperature": 1}
    for key, name in SAMPLING_KEYS.items():
        if isinstance(settings.get(name), int | float):
            writer.add_float32(f"general.sampling.{key}", settings[name])
    if isinstance(settings.get("top_k"), int):
        writer.add_int32("general.sampling.top_k", settings["top_k"])


def _step_name(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return step["pattern"].get("Regex", "") if step.get("type") == "Split" else ""
