"""Training a byte-level BPE tokenizer: GPT-2's pre-tokenizer and no normaliser, which other runtimes can read."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from bypath.data.chat_format import END_OF_TEXT, PLAIN_TEMPLATE
from bypath.errors import check_integer, log

LONGEST_WORD = 512  # the trainer's cost grows with the square of a word's length, and DNA is all one word


def write_tokenizer(texts: Iterable[str], vocab_size: int, chats: bool, folder: Path) -> None:
    """Train a tokenizer, and leave it as AutoTokenizer loads it."""
    settings: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    settings |= {"clean_up_tokenization_spaces": False} | ({"chat_template": PLAIN_TEMPLATE} if chats else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    (folder / "tokenizer.json").write_text(_train(texts, vocab_size).to_str(pretty=True), encoding="utf-8")


def _train(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Little text gives fewer tokens than `vocab_size`."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    check_integer("vocab_size", vocab_size, least=len(alphabet) + 1)
    log.info(f"Training a tokenizer of {vocab_size:,} tokens.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(LONGEST_WORD)])
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = words
    return tokenizer
