"""A stock model's config, tensors and tokenizer as one GGUF file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from bypath.checkpoint.chat import chat_template
from bypath.checkpoint.source import stop_ids
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.files import atomic_file
from bypath.model.layers import rotary_frequencies

FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "f32": gguf.LlamaFileType.ALL_F32}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows a pre-tokenizer only by name. These are the names of the steps that we can recognise.
PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
}


class Vocabulary:
    """Read first, so that a tokenizer which llama.cpp would misread is refused before the model loads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = read_tokenizer(folder) if (folder / "tokenizer.json").is_file() else None
        if self.tokenizer is not None:
            self.described = json.loads(self.tokenizer.to_str())
            first = self.described["pre_tokenizer"] or {}
            self.name = PRE_TOKENIZERS.get(tuple(map(_step_name, first.get("pretokenizers", [first]))))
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
        writer.add_tokenizer_pre(self.name or "")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        writer.add_token_merges([" ".join(pair) for pair in self.described["model"]["merges"]])
        stops, starts = stop_ids(self.folder), tokenizer.encode("").ids
        writer.add_add_bos_token(bool(starts))
        if starts or stops:  # left out, llama.cpp would take an ordinary token for each
            writer.add_bos_token_id((starts + stops)[0])
            writer.add_eos_token_id((stops + starts)[0])
        if len(stops) > 1:
            writer.add_eot_token_id(stops[-1])
        with suppress(UsageError):  # it has none
            writer.add_chat_template(chat_template(self.folder).text)


def check_gguf(config: BypathConfig) -> None:
    """A model with norms on its queries and keys exports as Qwen3."""
    if config.qk_norm and (config.qkv_bias or config.output_bias):
        raise UsageError("llama.cpp's Qwen3 has no attention biases. Export with --format hf.")
    if config.qk_norm and (config.rope_parameters or {})["rope_type"] == "llama3":
        raise UsageError("llama.cpp has Llama 3's rope scaling only for Llama. Export with --format hf.")


def write_gguf(
    config: PreTrainedConfig, tensors: dict[str, Tensor], vocabulary: Vocabulary, precision: str, path: Path
) -> None:
    kind = config.model_type
    with atomic_file(path) as draft:
        writer = gguf.GGUFWriter(draft, kind)
        writer.add_file_type(FILE_TYPES[precision])
        _write_shape(writer, config)
        vocabulary.write(writer, config.vocab_size)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
        for name, tensor in tensors.items():
            if kind == "llama" and ("q_proj" in name or "k_proj" in name):  # its Llama rotates neighbouring features
                tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            stored = tensor.half() if precision == "f16" and tensor.ndim == 2 else tensor
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")) or name, stored.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _write_shape(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    rope, size = config.rope_parameters, config.head_dim
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / rotary_frequencies(config)).numpy())


def _step_name(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return step["pattern"].get("Regex", "") if step.get("type") == "Split" else ""
