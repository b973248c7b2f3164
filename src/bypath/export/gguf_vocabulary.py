"""A tokenizer as GGUF metadata."""

import json
from typing import Any

import gguf
from tokenizers import Tokenizer

from bypath.checkpoint.gguf.vocabulary import PRE_TOKENIZERS
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.source import stop_ids
from bypath.checkpoint.tokenizer import read_tokenizer, special_tokens, start_ids, template_texts
from bypath.errors import UsageError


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
        other_stops = [index for index in reversed(stops) if index != last[0]]
        for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops):
            add(index)
        for name, add in (("unk_token", writer.add_unk_token_id), ("pad_token", writer.add_pad_token_id)):
            for index in ids.get(name, ()):
                add(index)


def _step_name(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return step["pattern"].get("Regex", "") if step.get("type") == "Split" else ""
