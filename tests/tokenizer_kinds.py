"""Small tokenizers of each kind that models come with."""

import json
from functools import cache

from support import prose
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

KINDS = ["byte level", "sentencepiece", "metaspace", "unigram"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(kind, folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(_described(kind), encoding="utf-8")
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return folder


@cache
def _described(kind):
    """The kind called sentencepiece has the form of Llama 2, with a normaliser, and metaspace that of Mistral."""
    if kind == "byte level":
        tokenizer = _trained(pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.ByteLevel.alphabet())
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer.to_str()

    learnt = json.loads(_trained(pre_tokenizers.Metaspace(), [*map(chr, range(33, 127))]).to_str())["model"]
    pieces = [*learnt["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    if kind == "unigram":
        model = models.Unigram([(piece, 0 if piece in SPECIAL else -1) for piece in pieces], 0, byte_fallback=True)
    else:
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        model = models.BPE(vocabulary, [*map(tuple, learnt["merges"])], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    if kind == "sentencepiece":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "unigram":
        tokenizer.normalizer = normalizers.NFKC()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(text, normalized=kind == "unigram", special=True) for text in SPECIAL])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def _trained(pre_tokenizer, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    lines = prose(200).replace("🏮", "").splitlines()
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=len(alphabet) + 60, **options))
    return tokenizer
