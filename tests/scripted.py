"""Small models with real tokenizers, and a way to make one say exactly what a test needs."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from support import edit_json, new_model
from tokenizer_kinds import save_tokenizer

from bypath.checkpoint.tokenizer import continuing, read_tokenizer

# Like Granite's, it ignores tools and tool calls, which Bypath then writes itself.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_folders = tempfile.TemporaryDirectory(prefix="bypath-scripted-")


@cache
def text_model(kind, *special, routing="dense"):
    """The folder of a random chat model. It has more rows than tokens, as many real ones do."""
    folder = Path(tempfile.mkdtemp(dir=_folders.name), "tiny")
    save_tokenizer(kind, folder, chat_template=TEMPLATE, eos_token="<|im_end|>", extra_special_tokens=list(special))
    sizes = {"vocab_size": read_tokenizer(folder).get_vocab_size() + 9, "max_position_embeddings": 2048}
    new_model(routing, **sizes, bos_token_id=1, eos_token_id=2).save_pretrained(folder)
    return folder


@cache
def endless_model():
    """It never ends a turn, and takes minutes to fill its context."""
    folder = shutil.copytree(text_model("byte level"), Path(_folders.name, "endless", "tiny"))
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    edit_json(folder / "config.json", eos_token_id=None, max_position_embeddings=50_000)
    return folder


def script(runtime, monkeypatch, text, end="<|im_end|>"):
    """From now on, each request favours the tokens of `text`, or of its pieces, and then the end of the turn."""
    pieces = [text, end] if isinstance(text, str) else [*text, end]
    encoded = continuing(runtime.encoder.tokenizer).encode_batch(pieces, add_special_tokens=False)
    ids = [token for piece in encoded for token in piece.ids]
    deliver = type(runtime.scheduler)._deliver

    def favouring(request, logits, *rest):
        for row, token in zip(logits, ids[request.predicted :]):
            row[token] += 100
        return deliver(runtime.scheduler, request, logits, *rest)

    monkeypatch.setattr(runtime.scheduler, "_deliver", favouring)
    return ids


def prompts_of(runtime, monkeypatch):
    """A list that gets the ids of each prompt from now on."""
    prompts, make = [], runtime.text_generations
    monkeypatch.setattr(runtime, "text_generations", lambda ids, *rest: (prompts.append(ids), make(ids, *rest))[1])
    return prompts
