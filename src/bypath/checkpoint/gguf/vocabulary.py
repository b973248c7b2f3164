"""A GGUF file's tokenizer as tokenizer.json, with its chat templates and its end tokens."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from bypath.checkpoint.gguf.file import GgufFile
from bypath.errors import UsageError
from bypath.files import write_json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows a pre-tokenizer only by name. From the steps that we know to their names, the usual one first.
PRE_TOKENIZERS = {
    ("words",): ("gpt-2", "olmo", "mpt", "phi-2"),
    ("digits", "words"): ("smollm", "refact", "starcoder"),
    (_WORDS % r"\p{N}", "bytes"): ("qwen2", "deepseek-r1-qwen"),
    (_WORDS % r"\p{N}{1,3}", "bytes"): ("llama-bpe", "llama3", "llama-v3", "falcon3", "dbrx", "smaug-bpe"),
}
LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")  # which add a BOS, and keep known words whole
# llama.cpp also stops at these, since many files do not list them.
END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")
NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.kind = file, file.get("tokenizer.ggml.model", str, "none")
        self.tokens: list[str] = self._list("tokens", str)
        self.types = self._list("token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        if len(self.types) != len(self.tokens):
            raise UsageError(f"The tokenizer of {file.path} is damaged: it has not one type for each token.")
        while self.types and self.types[-1] == TokenType.UNUSED:  # rows that only pad the embedding
            del self.tokens[-1], self.types[-1]
        defaults = SENTENCEPIECE_IDS if self.kind == "llama" else {}
        ids = {
            name: self._get(f"{name}_token_id", int, defaults.get(name, -1)) for name in (*NAMED_TOKENS, "eot", "eom")
        }
        self.ids = {name: index for name, index in ids.items() if 0 <= index < len(self.tokens)}
        try:
            self.tokenizer = None if self.kind in ("none", "no_vocab") else self._build()
        except UsageError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"The tokenizer of {file.path} is damaged: {error}.") from error

    def stop_ids(self) -> list[int]:
        named = [self.ids[name] for name in ("eos", "eot", "eom") if name in self.ids]
        return list(dict.fromkeys(named + [index for index, text in enumerate(self.tokens) if text in END_TOKENS]))

    def write(self, folder: Path) -> None:
        if self.tokenizer is None:
            return
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(pretty=True), encoding="utf-8")
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings |= {theirs: self.tokens[self.ids[name]] for name, theirs in NAMED_TOKENS.items() if name in self.ids}
        # So that a start finds the end token's id without reading the whole tokenizer.
        added = self.tokenizer.get_added_tokens_decoder()
        settings["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        texts = {name: text for name, key in keys.items() if (text := self.file.get(key, str, ""))}
        if texts:
            listed = [{"name": name, "template": text} for name, text in texts.items()]
            settings["chat_template"] = listed if "tool_use" in texts else texts["default"]
        write_json(folder / "tokenizer_config.json", settings)

    def _build(self) -> Tokenizer:
        if self.kind not in ("gpt2", "llama"):
            raise UsageError(f"{self.file.path} has a tokenizer of the kind {self.kind[:40]}, which Bypath lacks.")
        vocabulary, pre = {text: index for index, text in enumerate(self.tokens)}, self._get("pre", str, "default")
        tokenizer = self._byte_level(vocabulary, pre) if self.kind == "gpt2" else self._sentencepiece(vocabulary)
        ends = self.stop_ids()
        special = {index for index, kind in enumerate(self.types) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
        added = sorted({*special, *ends, *(at for at, kind in enumerate(self.types) if kind == TokenType.USER_DEFINED)})
        tokenizer.add_tokens(
            [AddedToken(self.tokens[at], normalized=False, special=at in special or at in ends) for at in added]
        )
        if self._get("add_bos_token", bool, self.kind == "llama" or pre in LIKE_LLAMA3) and "bos" in self.ids:
            bos = {"id": "start", "ids": [self.ids["bos"]], "tokens": [self.tokens[self.ids["bos"]]]}
            tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[bos])
        return tokenizer

    def _byte_level(self, vocabulary: dict[str, int], pre: str) -> Tokenizer:
        if not (steps := next((steps for steps, names in PRE_TOKENIZERS.items() if pre in names), None)):
            raise UsageError(f"{self.file.path} names the pre-tokenizer {pre[:40]}, which Bypath does not know.")
        merges = [tuple(merge.split(" ")) for merge in self._list("merges", str)]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre in LIKE_LLAMA3))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(_pre_tokenizer, steps)])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, vocabulary: dict[str, int]) -> Tokenizer:
        """It joins the two neighbours that make the best-scored piece. As merges, that is every split of a piece."""
        scores = self._list("scores", float) or [0.0] * len(self.tokens)
        pieces = [at for at, kind in enumerate(self.types) if kind == TokenType.NORMAL]
        merges = [
            (text[:cut], text[cut:])
            for text in (self.tokens[at] for at in sorted(pieces, key=lambda at: -scores[at]))
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in vocabulary and text[cut:] in vocabulary
        ]
        unknown = self.tokens[self.ids["unknown"]] if "unknown" in self.ids else None
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
        spaces = int(self._get("add_space_prefix", bool, True))
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend("▁")] * spaces, normalizers.Replace(" ", "▁")]
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", spaces, 0)]
        )
        return tokenizer

    def _get(self, key: str, kind: type, default: Any) -> Any:
        return self.file.get(f"tokenizer.ggml.{key}", kind, default)

    def _list(self, key: str, kind: type) -> list[Any]:
        values = self._get(key, list, [])
        if values and not isinstance(values[0], kind):
            raise UsageError(f"tokenizer.ggml.{key} in {self.file.path} is not a list of {kind.__name__}.")
        return values


def _pre_tokenizer(step: str) -> pre_tokenizers.PreTokenizer:
    if step in ("words", "bytes"):
        return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=step == "words")
    if step == "digits":
        return pre_tokenizers.Digits(individual_digits=True)
    return pre_tokenizers.Split(Regex(step), "isolated")
