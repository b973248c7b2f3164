"""The model card that a save leaves as README.md. It names no file of the machine that it was written on."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import ModelCardData

from bypath.config import BypathConfig
from bypath.errors import printable
from bypath.files import atomic_file

MARK = "<!-- Bypath rewrites this card at every save, unless you remove this line. -->"
USAGE = """\
## Use

Install Bypath from its source, with `pip install .` in a clone of its repository. That is enough for the engine;
the transformers model needs `pip install '.[train]'`. Then:

```python
import bypath
import bypath.hf
from transformers import AutoModelForCausalLM

source = "."  # this folder, or its id on the hub
engine = bypath.Engine(source)  # the CPU engine
model = AutoModelForCausalLM.from_pretrained(source)  # or bypath.load(source)
```"""


@dataclass(frozen=True)
class Origin:
    """What a model was made from."""

    derived: bool = False
    hub_id: str | None = None
    licence: dict[str, str] = field(default_factory=dict)  # the license* fields of the base model's card
    notices: dict[str, bytes] = field(default_factory=dict)  # its LICENSE and NOTICE files, by name
    card_read: bool = False  # offline, or in a bare folder, there is no card to read


def write_card(
    folder: Path,
    config: BypathConfig,
    budget: dict[str, float],
    origin: Origin,
    scores: Sequence[str] = (),
    stock_class: str | None = None,
) -> None:
    """`scores` are lines of Markdown. `stock_class` is transformers' own, if the model was saved as that."""
    _write(folder, origin, _text(config, budget, origin, scores, stock_class))


def write_adapter_card(folder: Path, rank: int, origin: Origin, scores: Sequence[str]) -> None:
    sections = [
        _header("peft", origin),
        "# A LoRA adapter",
        f"It has a rank of {rank}, on every matrix within its base's layers. {_provenance(origin)}",
        " ".join(scores),
        "`bypath chat` and `bypath serve` take this folder as a model, and so does PEFT's `AutoPeftModelForCausalLM`.",
    ]
    _write(folder, origin, "\n\n".join(sections) + "\n")


def _header(library: str, origin: Origin) -> str:
    fields = {"library_name": library, "pipeline_tag": "text-generation", "base_model": origin.hub_id}
    return f"---\n{ModelCardData(**fields | origin.licence).to_yaml()}\n---\n{MARK}"  # type: ignore[arg-type]


def _write(folder: Path, origin: Origin, card_text: str) -> None:
    """A README.md that somebody else wrote stays."""
    files = {name: text for name, text in origin.notices.items() if not os.path.lexists(folder / name)}
    card = folder / "README.md"
    if not os.path.lexists(card) or (card.is_file() and MARK.encode() in card.read_bytes()):
        files[card.name] = card_text.encode()
    for name, content in files.items():
        with atomic_file(folder / name) as temp_path:
            temp_path.write_bytes(content)


def _text(
    config: BypathConfig, budget: dict[str, float], origin: Origin, scores: Sequence[str], stock_class: str | None
) -> str:
    counts = {"Stored": "total", "Used by a token, at least": "active_min", "At most": "active_max"}
    sections = [
        _header("transformers" if stock_class else "bypath", origin),
        "# A language model tuned with Bypath" if stock_class else "# A Bypath language model",
        f"It has {config.num_hidden_layers} layers of width {config.hidden_size}, and a context of "
        f"{config.max_position_embeddings:,} tokens. {_provenance(origin)}",
        "## Routing",
        "\n".join(f"- {line}" for line in describe_routing(config)),
        "## Budget",
        "| Parameters | |\n|---|---|\n" + "\n".join(f"| {label} | {budget[key]:,} |" for label, key in counts.items()),
        "## Scores",
        "\n".join(scores) or "These weights have not been scored. `bypath eval` scores them causally.",
        f"## Use\n\nIt is a stock `{stock_class}`, which transformers loads by itself." if stock_class else USAGE,
    ]
    return "\n\n".join(sections) + "\n"


def describe_routing(config: BypathConfig) -> list[str]:
    lines = []
    if config.depth_layers:
        lines.append(f"Depth: layers {config.depth_layers} each run about {config.depth_capacity:.1%} of the tokens.")
    if config.dropped_layers:
        lines.append(f"Depth: no token runs layers {config.dropped_layers}.")
    if config.has_whole_experts():
        lines.append(f"Experts: one of {config.num_experts}, each a whole model, serves a response.")
    elif config.num_experts:
        lines.append(f"Experts: {config.experts_per_plan} of {config.num_experts} serve a whole response.")
    if config.has_pools():
        pools = config.spec().ffns("neuron_pool").values()
        chosen, neurons = sum(pool.top_k for pool in pools), sum(pool.experts for pool in pools)
        lines.append(f"Neurons: each prompt chooses {chosen:,} from pools of {neurons:,}.")
    if config.num_token_experts:
        lines.append(f"Experts: each token runs {config.experts_per_token} of {config.num_token_experts} in a layer.")
    return lines or ["None: this model is dense."]


def _provenance(origin: Origin) -> str:
    if not origin.derived:
        return "It has no base model."
    base = origin.hub_id or "another model"
    if licence := origin.licence.get("license_name") or origin.licence.get("license"):
        return f"It was made from {base}, whose licence is {_as_text(licence)}."
    if origin.notices:
        return f"It was made from {base}, whose terms are in {' and '.join(map(_as_text, sorted(origin.notices)))}."
    finding = "states no licence" if origin.card_read else "could not be read, so its licence is unknown"
    return f"It was made from {base}, whose card {finding}. Check its terms before you share this one."


def _as_text(name: str) -> str:
    """A stranger's words, in a form in which Markdown finds no markup and no link."""
    is_plain = re.fullmatch(r"[A-Za-z0-9 ,.+-]*", name) and "www." not in name.lower()
    return name if is_plain else f"`{' '.join(printable(name).replace('`', ' ').split())}`"
