"""An adapter's folder: its settings, its weights' file, and what it says of its base.

A folder of experts is nothing but `experts/NAME/`, each a whole adapter. So one is added or removed by moving it.
"""

import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from bypath.checkpoint.snapshot import Shard
from bypath.checkpoint.tokenizer import configured_stops
from bypath.errors import UsageError, check_choice, check_integer, check_number
from bypath.files import digest_of, file_identity, read_json

CONFIG, WEIGHTS, RECORD, EXPERTS = "adapter_config.json", "adapter_model.safetensors", "bypath.json", "experts"
UNFINISHED = "training/unfinished"  # in a folder of experts, until the last has been trained
FORMAT_VERSION = 1  # of the record, and of the planner's file beside it
MOST_RANK = 1024
# PEFT's settings that we compute, or that only its training reads. Any other must be off, a future one too.
KNOWN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
    *("modules_to_save", "ensure_weight_tying"),  # which are refused by their tensors, if they have any
}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base


class AdapterFolder:
    """Its weights are held open, so saving it again changes nothing for whoever is using it."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, read_json(path / CONFIG)
        self.record = read_json(path / RECORD) if (path / RECORD).is_file() else {}
        try:
            self._check()
        except UsageError as error:
            raise UsageError(f"The adapter {path} cannot run. {error}") from error
        self.file = Shard(path / WEIGHTS)
        self.stop_ids = frozenset(configured_stops(path))  # a base model may not stop where its template ends a turn
        self.key = digest_of([file_identity(self.file.state), self.settings])

    @property
    def is_for_bypath_class(self) -> bool:
        """Whether it was trained on `BypathForCausalLM`, whose names and weights are not the stock model's."""
        if self.record:
            return self.record["model_type"] == "bypath"
        # PEFT copies a model's tags into the card.
        card = self.path / "README.md"
        is_tagged = card.is_file() and re.search(rb"(?m)^- bypath\r?$", card.read_bytes())
        named = [*(self.settings.get("target_parameters") or ()), *(self.settings.get("modules_to_save") or ())]
        return bool(is_tagged) or any(".moe." in f".{name}" or name == "planner" for name in named)

    @property
    def picks_layers(self) -> bool:
        """Otherwise it has every layer's matrix of each kind that it has at all."""
        settings, modules = self.settings, self.settings.get("target_modules") or []
        if (
            isinstance(modules, str)
            or settings.get("exclude_modules")
            or settings.get("layers_to_transform") is not None
        ):
            return True
        return any(re.search(r"(^|\.)\d+\.", name) for name in (*modules, *(settings.get("target_parameters") or ())))

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """Of a module or a parameter, by its whole name."""
        rank, alpha = (
            next((value for key, value in self._pattern(name).items() if re.match(rf"(.*\.)?({key})$", target)), usual)
            for name, usual in (("rank_pattern", self.settings["r"]), ("alpha_pattern", self.settings["lora_alpha"]))
        )
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _pattern(self, name: str) -> dict[str, Any]:
        return self.settings.get(name) or {}

    def _check(self) -> None:
        settings = self.settings
        check_choice("peft_type", settings.get("peft_type"), ["LORA"])
        check_choice("task_type", settings.get("task_type") or "CAUSAL_LM", ["CAUSAL_LM"])
        check_choice("bias", settings.get("bias", "none"), ["none"])
        check_choice("init_lora_weights", settings.get("init_lora_weights", True), PLAIN_STARTS)
        if unknown := [name for name, value in settings.items() if value and name not in KNOWN_SETTINGS]:
            raise UsageError(f"It sets {unknown[0][:40]}, which Bypath does not compute. Merge it with PEFT instead.")
        try:
            for rank in (settings.get("r"), *self._pattern("rank_pattern").values()):
                check_integer("Its rank", rank, most=MOST_RANK)
            for alpha in (settings.get("lora_alpha"), *self._pattern("alpha_pattern").values()):
                check_number("Its lora_alpha", alpha)
            for key in (*self._pattern("rank_pattern"), *self._pattern("alpha_pattern")):
                re.compile(f"({key})")
            for name in ("target_modules", "target_parameters", "modules_to_save"):
                "".join(settings.get(name) or ())
        except (AttributeError, TypeError, re.error) as error:
            raise UsageError(f"Its targets or patterns are not as PEFT writes them ({error}).") from error
        if self.record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UsageError(f"It has format_version {self.record['format_version']}; upgrade Bypath to read it.")
        if self.record and not self.record.keys() >= {"model_type", "shape", "location", "sha256"}:
            raise UsageError(f"Its {RECORD} is damaged. Copy it again.")
        if not (self.path / WEIGHTS).is_file():
            raise UsageError(f"It has no {WEIGHTS}. Other formats can run code, so Bypath does not open them.")


def expert_folders(path: Path) -> dict[str, Path]:
    """By name. It is empty for any other folder."""
    return {unquote(file.parent.name): file.parent for file in sorted(path.glob(f"{EXPERTS}/*/{CONFIG}"))}


def expert_folder(path: Path, name: str) -> Path:
    """A name is a user's text, and must not become a path of its own."""
    return path / EXPERTS / quote(name, safe="").replace(".", "%2E")


def first_adapter(path: Path) -> Path | None:
    """The folder itself if it is an adapter, or its first expert."""
    return path if (path / CONFIG).is_file() else next(iter(expert_folders(path).values()), None)
