"""A model folder's tokenizer, read without transformers, whose import takes seconds."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders

from bypath.errors import UsageError
from bypath.files import read_json

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise UsageError(f"{folder} has no tokenizer.json, so it works with token ids only, not with text.")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"{path} is damaged ({error}). Copy or download it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def special_tokens(folder: Path) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    named = {name: value for name, value in tokenizer_settings(folder).items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """How many bytes of text each id stands for. A special token stands for none."""
    vocabulary = tokenizer.get_vocab()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
    byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    for token, index in vocabulary.items():
        if byte_level:
            sizes[index] = len(token)
        else:  # SentencePiece's spelling of a lone byte, and of a space
            sizes[index] = 1 if re.fullmatch("<0x[0-9A-F]{2}>", token) else len(token.replace("▁", " ").encode())
    for index, added in tokenizer.get_added_tokens_decoder().items():
        sizes[index] = 0 if added.special else len(added.content.encode())
    return sizes


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.is_file() else {}
