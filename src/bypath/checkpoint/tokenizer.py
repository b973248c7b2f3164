"""A model folder's tokenizer, read without transformers, whose import takes seconds."""

import re
from itertools import count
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


def byte_characters() -> list[str]:
    """How a byte-level tokenizer writes each byte: itself if it is visible, else the next character past 255."""
    spare = map(chr, count(256))
    return [chr(byte) if byte != 32 and chr(byte).isprintable() else next(spare) for byte in range(256)]


def token_spellings(tokenizer: Tokenizer) -> list[bytes]:
    """The bytes that each id stands for, which may be part of a character."""
    vocabulary, byte_of = tokenizer.get_vocab(), {each: byte for byte, each in enumerate(byte_characters())}
    spellings = [b""] * (max(vocabulary.values()) + 1)
    byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    for token, index in vocabulary.items():
        if byte_level:
            spellings[index] = bytes(byte_of.get(character, ord("?")) for character in token)
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's spelling of a lone byte, and of a space
            spellings[index] = bytes.fromhex(token[3:5])
        else:
            spellings[index] = token.replace("▁", " ").encode()
    for index, added in tokenizer.get_added_tokens_decoder().items():
        spellings[index] = added.content.encode()
    return spellings


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """How many bytes of text each id stands for. A special token stands for none."""
    sizes = np.array([len(spelling) for spelling in token_spellings(tokenizer)], np.int64)
    sizes[[index for index, added in tokenizer.get_added_tokens_decoder().items() if added.special]] = 0
    return sizes


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.is_file() else {}
