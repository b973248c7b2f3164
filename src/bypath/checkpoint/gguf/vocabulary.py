"""A GGUF file's tokenizer as tokenizer.json, with its chat templates and its end tokens."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from bypath.checkpoint.gguf.file import GgufFile
from bypath.errors import UsageError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKED_WORDS = (_WORDS % r"\p{N}").replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
# A word is capitals and then small letters, with at least one of either, and may end in a contraction.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = "|".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
) + (r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")
# llama.cpp knows a pre-tokenizer only by name. From the steps that we know to their names, the usual one first.
PRE_TOKENIZERS = {
    ("words",): ("gpt-2", "olmo", "mpt", "phi-2"),
    ("digits", "words"): ("smollm", "refact", "starcoder"),
    (_WORDS % r"\p{N}", "bytes"): ("qwen2", "deepseek-r1-qwen"),
    (_WORDS % r"\p{N}{1,3}", "bytes"): ("llama-bpe", "llama3", "llama-v3", "falcon3", "dbrx", "smaug-bpe", "lfm2"),
    (_MARKED_WORDS, "bytes"): ("qwen35",),
    (_CASED_WORDS, "bytes"): ("gpt-4o",),
}
LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2")  # which add a BOS, and keep known words whole
# llama.cpp stops at the tokens with these ids in the metadata. Where one is missing, it looks for these texts.
END_KEYS = {
    **dict.fromkeys(("eos", "eot", "eom"), ()),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# It also stops at all of these, whatever the metadata says.
END_TOKENS = {
    *("<|eot_id|>", "<|eot|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
}
# What llama.cpp would do to a text, and Bypath does not.
TOKENIZER_OFF = ("normalizer.lowercase", "normalizer.strip_accents")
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
        ids = {name: self._get(f"{name}_token_id", int, defaults.get(name, -1)) for name in (*NAMED_TOKENS, *END_KEYS)}
        self.ids = {name: index for name, index in ids.items() if 0 <= index < len(self.tokens)}
        try:
            self.tokenizer = None if self.kind in ("none", "no_vocab") else self._build()
        except UsageError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"The tokenizer of {file.path} is damaged: {error}.") from error

    def stop_ids(self) -> list[int]:
        texts = END_TOKENS | {text for name, usual in END_KEYS.items() if name not in self.ids for text in usual}
        found = {text: index for index, text in enumerate(self.tokens) if text in texts}
        if "</s>" in found and self.types[found["</s>"]] == TokenType.NORMAL:  # in Qwen's, it is HTML's tag
            del found["</s>"]
        if found.keys() & {"<|call|>", "<|calls|>"}:  # in Harmony, a turn has several messages
            found.pop("<|end|>", None)
        return list(dict.fromkeys([*(self.ids[name] for name in END_KEYS if name in self.ids), *found.values()]))

    def suppressed(self) -> dict[str, list[int]]:
        """As generation_config.json says it."""
        return {"suppress_tokens": ids} if (ids := self._list("suppress_tokens", int)) else {}

    def files(self) -> dict[str, str]:
        if self.tokenizer is None:
            return {}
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
        return {"tokenizer.json": self.tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}

    def _build(self) -> Tokenizer:
        if self.kind not in ("gpt2", "llama", "gemma4"):
            raise UsageError(f"{self.file.path} has a tokenizer of the kind {self.kind[:40]}, which Bypath lacks.")
        if key := next((key for key in TOKENIZER_OFF if self._get(key, object, None)), None):
            raise UsageError(f"{self.file.path} sets tokenizer.ggml.{key}, which Bypath does not support.")
        vocabulary, pre = {text: index for index, text in enumerate(self.tokens)}, self._get("pre", str, "default")
        tokenizer = self._byte_level(vocabulary, pre) if self.kind == "gpt2" else self._sentencepiece(vocabulary)
        if self._get("normalizer.nfc", bool, False):
            tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [tokenizer.normalizer])])
        ends = self.stop_ids()
        special = {index for index, kind in enumerate(self.types) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
        added = sorted({*special, *ends, *(at for at, kind in enumerate(self.types) if kind == TokenType.USER_DEFINED)})
        tokenizer.add_tokens(
            [AddedToken(self.tokens[at], normalized=False, special=at in special or at in ends) for at in added]
        )
        adds = {"bos": self.kind == "llama" or pre in LIKE_LLAMA3, "eos": False}
        adds = {name: self._get(f"add_{name}_token", bool, usual) for name, usual in adds.items()}
        adds["bos"] |= self.kind == "gemma4"  # its first files say otherwise by mistake, and llama.cpp overrules them
        if names := [name for name in adds if adds[name] and name in self.ids]:
            tokens = [{"id": name, "ids": [self.ids[name]], "tokens": [self.tokens[self.ids[name]]]} for name in names]
            template = [each for each in ("bos", "$A", "eos") if each in ("$A", *names)]
            tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=tokens)
        return tokenizer

    def _byte_level(self, vocabulary: dict[str, int], pre: str) -> Tokenizer:
        if not (steps := next((steps for steps, names in PRE_TOKENIZERS.items() if pre in names), None)):
            raise UsageError(f"{self.file.path} names the pre-tokenizer {pre[:40]}, which Bypath does not know.")
        tokenizer = Tokenizer(models.BPE(vocabulary, self._listed_merges(), ignore_merges=pre in LIKE_LLAMA3))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(_pre_tokenizer, steps)])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, vocabulary: dict[str, int]) -> Tokenizer:
        merges = self._listed_merges() if self.kind == "gemma4" else self._scored_merges(vocabulary)
        unknown = self.tokens[self.ids["unknown"]] if "unknown" in self.ids else None
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
        spaces = int(self._get("add_space_prefix", bool, self.kind == "llama"))
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend("▁")] * spaces, normalizers.Replace(" ", "▁")]
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", spaces, 0)]
        )
        return tokenizer

    def _listed_merges(self) -> list[Any]:
        return [tuple(merge.split(" ")) for merge in self._list("merges", str)]

    def _scored_merges(self, vocabulary: dict[str, int]) -> list[Any]:
        """SentencePiece joins the two neighbours that make the best-scored piece. That is every split of a piece."""
        scores = self._list("scores", float) or [0.0] * len(self.tokens)
        pieces = [at for at, kind in enumerate(self.types) if kind == TokenType.NORMAL]
        return [
            (text[:cut], text[cut:])
            for text in (self.tokens[at] for at in sorted(pieces, key=lambda at: -scores[at]))
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in vocabulary and text[cut:] in vocabulary
        ]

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
