"""A model folder's tokenizer, read without transformers, whose import takes seconds."""

import json
import re
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from bypath.checkpoint.snapshot import TEMPLATE_FILES, TOKENIZER_FILES, Folder, SmallFile
from bypath.errors import UsageError
from bypath.files import read_json

# For these model types, transformers passes over the class that the tokenizer's settings name.
IGNORE_TOKENIZER_CLASS = ("granite", "granitemoe", "mistral", "mixtral", "qwen2")
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Folder) -> Tokenizer:
    """tokenizer.json, and the tokens that only the files beside it list. As transformers reads them."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise UsageError(f"{folder} has no tokenizer.json, so it works with token ids only, not with text.")
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"{path} is damaged ({error}). Copy or download it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _follow_llama_settings(tokenizer, folder)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    try:
        tokenizer.add_tokens([token for token in _listed_tokens(folder) if token.content not in known])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The added tokens in {folder} are malformed ({error!r}). Copy its files again.") from error
    return tokenizer


def copy_tokenizer(source: Folder, target: Path) -> None:
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            (target / name).write_bytes((source / name).read_bytes())


def tokenizer_settings(folder: Folder) -> dict[str, Any]:
    """As in transformers, special_tokens_map.json counts only in older folders, which lack added_tokens_decoder."""
    settings = _json_or_nothing(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _json_or_nothing(folder / "special_tokens_map.json")
    return settings


def special_tokens(folder: Folder) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    settings = tokenizer_settings(folder)
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings |= extra
    texts = {name: _content(settings.get(name)) for name in (*NAMED_TOKENS, *settings) if name.endswith("_token")}
    return {name: text for name, text in texts.items() if isinstance(text, str) and text}


def eos_id(folder: Folder) -> int | None:
    """The id of the tokenizer's end token. The tokenizer itself is read only if its settings do not say."""
    text, listed = special_tokens(folder).get("eos_token"), tokenizer_settings(folder).get("added_tokens_decoder")
    if text is None or not (folder / "tokenizer.json").is_file():
        return None
    for index, token in listed.items() if isinstance(listed, dict) else ():
        if _content(token) == text and index.isdecimal():
            return int(index)
    return read_tokenizer(folder).token_to_id(text)


def template_texts(folder: Folder) -> dict[str, str]:
    """The chat templates, by name. Files win over the tokenizer's settings."""
    paths = {name: folder / file for name, file in TEMPLATE_FILES.items() if (folder / file).is_file()}
    try:
        texts = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    except UnicodeError as error:
        raise UsageError(f"The chat template of {folder} is not UTF-8 text ({error}).") from error
    stored = texts or tokenizer_settings(folder).get("chat_template")
    if isinstance(stored, list):
        stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    return {name: text for name, text in named.items() if isinstance(text, str) and text}


def start_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before a text: its BOS, or nothing."""
    encoding = tokenizer.encode("a")
    mask = encoding.special_tokens_mask
    return encoding.ids[: mask.index(0)] if 0 in mask else []


@lru_cache(maxsize=4)
def continuing(tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer for text that goes on from earlier text, and so must not get SentencePiece's dummy space."""
    if not "".join(tokenizer.encode("a", add_special_tokens=False).tokens).startswith(("▁", "Ġ")):
        return tokenizer
    described = json.loads(tokenizer.to_str())
    steps = [described["normalizer"], described["pre_tokenizer"]]
    for step in filter(None, steps):
        steps += step.get("normalizers", []) + step.get("pretokenizers", [])
        if step["type"] == "Prepend":
            step |= {"type": "Sequence", "normalizers": []}
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    return Tokenizer.from_str(json.dumps(described))


def byte_characters() -> list[str]:
    """How a byte-level tokenizer writes each byte: itself if it is visible, else the next character past 255."""
    spare = map(chr, count(256))
    return [chr(byte) if byte != 32 and chr(byte).isprintable() else next(spare) for byte in range(256)]


BYTE_OF = {character: byte for byte, character in enumerate(byte_characters())}


def is_byte_level(tokenizer: Tokenizer) -> bool:
    return "ByteLevel" in repr(tokenizer.decoder)  # it may be one step of a sequence


def byte_level_bytes(token: str) -> bytes:
    """An added token may hold characters from outside the byte alphabet, and then stands for itself."""
    return bytes(map(BYTE_OF.__getitem__, token)) if BYTE_OF.keys() >= set(token) else token.encode()


def lone_byte(token: str) -> bytes | None:
    """The byte that SentencePiece spells as <0xE2>."""
    return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else None


def token_spellings(tokenizer: Tokenizer) -> list[bytes]:
    """The bytes that each id stands for, which may be part of a character."""
    vocabulary, byte_level = tokenizer.get_vocab(), is_byte_level(tokenizer)
    spellings = [b""] * (max(vocabulary.values()) + 1)
    for token, index in vocabulary.items():
        if byte_level:
            spellings[index] = byte_level_bytes(token)
        else:
            spellings[index] = lone_byte(token) or token.replace("▁", " ").encode()
    for index, added in tokenizer.get_added_tokens_decoder().items():
        spellings[index] = added.content.encode()
    return spellings


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """How many bytes of text each id stands for. A special token stands for none."""
    sizes = np.array([len(spelling) for spelling in token_spellings(tokenizer)], np.int64)
    sizes[[index for index, added in tokenizer.get_added_tokens_decoder().items() if added.special]] = 0
    return sizes


def _follow_llama_settings(tokenizer: Tokenizer, folder: Folder) -> None:
    """For Llama's class, transformers takes where a space is added from the settings, and not from tokenizer.json."""
    settings, config = tokenizer_settings(folder), _json_or_nothing(folder / "config.json")
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or is_byte_level(tokenizer) or config.get("model_type") in IGNORE_TOKENIZER_CLASS:
        return
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(adds_space))]
    tokenizer.decoder = decoders.Sequence(steps)


def _listed_tokens(folder: Folder) -> list[AddedToken]:
    """In the order in which transformers adds them, since that gives them their ids."""
    settings = tokenizer_settings(folder)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = [*special_tokens(folder).values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
    numbered = settings.get("added_tokens_decoder")
    if numbered is None:
        older = _json_or_nothing(folder / "added_tokens.json")
        numbered = {index: {"content": text, "normalized": text not in special} for text, index in older.items()}
    tokens = {}
    for _, fields in sorted(numbered.items(), key=lambda entry: int(entry[0])):
        options = {name: fields[name] for name in TOKEN_OPTIONS if name in fields}
        if fields["content"] in special:
            options["special"] = True
        tokens[fields["content"]] = AddedToken(fields["content"], **options)
    return [*tokens.values(), *(AddedToken(text, special=True) for text in special if text not in tokens)]


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _json_or_nothing(path: Path | SmallFile) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def configured_stops(folder: Folder) -> list[int]:
    """Those of generation_config.json if it has any, else those of config.json."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        settings = read_json(path) if path.is_file() else {}
        inner = settings["text_config"] if isinstance(settings.get("text_config"), dict) else {}
        if (stored := settings.get("eos_token_id", inner.get("eos_token_id"))) is not None:
            ids = stored if isinstance(stored, list) else [stored]
            if not all(type(each) is int for each in ids):
                raise UsageError(f"eos_token_id in {path} must be an id or a list of ids, not {stored!r}.")
            return ids
    return []
