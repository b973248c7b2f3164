"""Training a byte-level BPE tokenizer: GPT-2's pre-tokenizer and no normaliser, which other runtimes can read."""

from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from bypath.checkpoint.chat import ChatTemplate
from bypath.errors import check_integer
from bypath.files import atomic_file, write_json

END_OF_TEXT = "<|endoftext|>"
PLAIN_CHAT = ChatTemplate(
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}",
    {"eos_token": END_OF_TEXT},
)


def train_tokenizer(texts: Iterable[str], vocab_size: int, chats: bool, folder: Path) -> None:
    """Write a tokenizer that AutoTokenizer loads. Little text gives fewer tokens than `vocab_size`."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    check_integer("vocab_size", vocab_size, least=len(alphabet) + 1)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    if chats:
        settings["chat_template"] = PLAIN_CHAT.text
    write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})
    with atomic_file(folder / "tokenizer.json") as draft:
        tokenizer.save(str(draft))
