"""What a run keeps on disk: the model at the top of its folder, and its own files under training/.

All that a resume needs is one file, replaced atomically. A kill at any moment leaves the old one or the new.
"""

import json
import os
import platform
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

import bypath
from bypath.checkpoint.adapters.folder import RECORD as ADAPTER_RECORD
from bypath.checkpoint.adapters.folder import expert_folders
from bypath.checkpoint.save import MODEL_FILES, write_chat_settings, write_model
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.tokenizer import read_tokenizer, start_ids
from bypath.data.experts import RECORD as EXPERTS_RECORD
from bypath.data.survey import Survey
from bypath.errors import UsageError
from bypath.files import atomic_file, atomic_model, make_writable, read_json, write_json
from bypath.model.card import write_adapter_card, write_card
from bypath.model.causal_lm import BypathForCausalLM
from bypath.outputs import claimed_folder, refuse_to_replace
from bypath.train.migration import STATE_VERSION, migrate, migrate_tokenizer
from bypath.train.recipes import as_experts, has_ffn_clusters
from bypath.train.settings import BUDGETS, RECORD_KEY, Settings
from bypath.train.setup import Setup
from bypath.train.sharding import placed_like, whole
from bypath.train.step import Stepper

# These change where and how fast a run goes, not what it learns. The data is checked by its hashes instead.
FREE_ON_RESUME = {
    *("data", "tokenizer", "device", "precision", "compile", "checkpointing", "parallel", "micro_rows"),
    *("save_every", "validations", "validation_rows", "trackers"),
}
DATA_SETTINGS = ("columns", "hub_characters")  # which --accept-data lets change


@dataclass
class Clock:
    step: int = 0
    seconds: float = 0.0  # spent in steps
    extended_at: int = 0  # the step at which the budget last grew
    branched_at: int | None = None  # the first step in which whole experts moved apart


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._claim = ExitStack()
        self.further_files: dict[str, bytes] = {}  # by name, to save with the model
        self.record = folder / "training" / "run.json"
        self.metrics = folder / "training" / "metrics.jsonl"
        self.state = folder / "training" / "state.safetensors"

    def claim(self, settings: Settings, resume: bool) -> None:
        """Keep other commands out, until `release`. A resumed run may name its own tokenizer."""
        sources = replace(settings, tokenizer=None).sources() if resume and self.state.is_file() else settings.sources()
        self._claim.enter_context(claimed_folder(self.folder, sources, must_be_empty=False))

    def release(self) -> None:
        self._claim.close()

    def check_free(self, resume: bool) -> None:
        """Refuse a folder in which training would overwrite something."""
        if self.state.is_file():
            if not resume:
                raise UsageError(
                    f"{self.folder} already holds a run. Add --resume to continue it, or choose another --out."
                )
        elif (self.folder / EXPERTS_RECORD).is_file() or expert_folders(self.folder):
            raise UsageError(
                f"{self.folder} holds experts. Resume it with the options that began it, or choose another --out."
            )
        elif any(any(self.folder.glob(name)) for name in ("*config.json", "*.safetensors", "tokenizer.json")):
            raise UsageError(f"{self.folder} already holds a model. Choose another --out; --from continues a model.")
        else:
            # A run that was stopped before its first save leaves its record, which comes before its metrics.
            own = [] if self._holds_record() else [path.name for path in (self.record, self.metrics)]
            refuse_to_replace(self.folder, [*MODEL_FILES, ADAPTER_RECORD, *(f"training/{name}" for name in own)])

    def _holds_record(self) -> bool:
        try:
            return "bypath" in read_json(self.record)[RECORD_KEY]["versions"]
        except (UsageError, KeyError, TypeError):
            return False

    def with_stored_recipe(self, settings: Settings) -> Settings:
        """What `settings` leave open is as the stored run had it, whatever today's defaults are."""
        if not self.state.is_file():
            return settings
        stored = Settings.from_flat(self._stored()["settings"])
        if any(getattr(settings, key) not in (None, getattr(stored, key)) for key in ("routing", "size")):
            return settings  # another model altogether, which read_clock refuses
        has_budget = any(getattr(settings, name) is not None for name in BUDGETS)
        given = FREE_ON_RESUME | set(BUDGETS if has_budget else ())
        open_ = {key: getattr(stored, key) for key, value in vars(settings).items() if value is None}
        kept = {key: value for key, value in open_.items() if key not in given}
        model = as_experts(settings.model) if has_ffn_clusters(stored.model) else settings.model
        return replace(settings, **kept, model=stored.model | model)

    def own_tokenizer(self) -> Snapshot | None:
        """That of the stored run, unless it was killed within its first save."""
        needed = (self.state, self.folder / "config.json", self.folder / "tokenizer.json")
        if not all(path.is_file() for path in needed):
            return None
        return migrate_tokenizer(Snapshot(self.folder), self._stored()["settings"]["vocab_size"])

    def read_clock(self, setup: Setup, accept_data: bool) -> Clock:
        """Where the stored run stands, if it is this very run, or this one with a smaller budget. Else the start."""
        if not self.state.is_file():
            return Clock()
        stored = self._stored()
        self._check_data(stored, setup, accept_data)
        now = setup.settings.flat()
        changes = [
            f"{key} was {was!r} and is {now.get(key)!r}"
            for key, was in stored["settings"].items()
            if key not in (*FREE_ON_RESUME, *BUDGETS, *DATA_SETTINGS * accept_data) and now.get(key) != was
        ]
        if changes:
            raise UsageError(
                f"The settings have changed since this run began: {'; '.join(changes)}. Give the old values to go on, "
                f"or start a new run from this model with --from {self.folder} and another --out."
            )
        clock, before = Clock(**stored["clock"]), Settings.from_flat(stored["settings"])
        if all(getattr(before, name) == now[name] for name in BUDGETS):
            return clock
        steps, minutes = setup.steps(setup.settings), setup.settings.minutes or 0
        if steps is not None and steps == setup.steps(before):
            return clock
        if (steps <= clock.step) if steps else (60 * minutes <= clock.seconds):
            raise UsageError(
                f"The run in {self.folder} has taken {clock.step:,} steps in {clock.seconds / 60:.2g} minutes, "
                "which uses up this budget. Give a larger one to extend it."
            )
        return replace(clock, extended_at=clock.step)

    def _check_data(self, stored: dict[str, Any], setup: Setup, accept_data: bool) -> None:
        then, now, found = stored["hashes"], setup.hashes, setup.text
        remedy = (
            "add --accept-data to go on with the data as it is now, and the run's own weights, optimizer and tokenizer"
        )
        if "base" in then.keys() & now.keys() and then["base"] != now["base"]:
            raise UsageError(
                f"{setup.settings.start_from} has changed since this run began. Restore it, or start a new run."
            )
        if accept_data:
            if not self.own_tokenizer() and then["tokenizer"] != now["tokenizer"]:
                raise UsageError(f"The run's tokenizer is missing from {self.folder}. Restore it, or start a new run.")
        elif "files" in then:
            if any(then[name] != now[name] for name in ("files", "tokenizer", "templates")):
                raise UsageError(
                    f"The data or the tokenizer has changed since this run began. Restore it, or {remedy}."
                )
        else:
            has_new_marks = found.chats or start_ids(read_tokenizer(setup.corpus.tokenizer_folder))
            is_same = (then["texts"], then["tokenizer"]) == (list(found.text_hashes), now["tokenizer"])
            if not is_same or (stored["is_of_first_release"] and has_new_marks):
                raise UsageError(
                    "An earlier release began this run, and kept only a hash of the text as it read it, which was "
                    "tidied. Either the data has changed, or it is now read differently; Bypath cannot tell which. "
                    f"If the files are the ones that you mean, {remedy}."
                )
        # A record gives the size that the tokenizer reached, and the command that began the run gives its limit.
        limit, size = now["most_tokens"], stored["settings"]["vocab_size"]
        if limit and not stored["settings"].get("tokenizer"):
            if limit < size or limit not in (size, then.get("most_tokens") or limit):
                raise UsageError(f"vocab_size was {size} and is {limit}, but a run keeps its tokenizer. Leave it out.")
            now["most_tokens"] = then.get("most_tokens")

    def _stored(self) -> dict[str, Any]:
        try:
            with safe_open(self.state, "pt") as state:
                stored = json.loads((state.metadata() or {})["run"])
        except (SafetensorError, KeyError) as error:
            raise UsageError(
                f"{self.state} is damaged, or is not a run's state ({error}). "
                "Choose another --out; --from continues from a model alone."
            ) from error
        if stored["version"] > STATE_VERSION:
            raise UsageError(f"{self.state} has version {stored['version']}; upgrade Bypath to resume it.")
        return migrate(stored)

    def begin(self, settings: Settings, found: Survey, clock: Clock) -> None:
        if not make_writable(self.record.parent):
            raise UsageError(f"Cannot write to {self.folder}. Choose another --out.")
        if not os.path.lexists(ignored := self.folder / ".gitignore"):  # the hub's uploads obey it too
            ignored.write_text("/training/\n.draft-*\n", encoding="utf-8")
        versions = {"bypath": bypath.__version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in ("torch", "transformers", "tokenizers")}
        names = (source.name if source.is_from_hub else str(source.path.absolute()) for source in found.sources)
        files = dict(zip(names, found.file_hashes))
        accepted = self._accepted(files) if clock.step else []
        record = {"versions": versions, "file_sha256": files, "accepted_sha256": accepted}
        write_json(self.record, settings.flat() | {RECORD_KEY: record})
        kept = [row for row in self.read_metrics() if row["step"] <= clock.step and clock.step]
        with atomic_file(self.metrics) as temp_path:
            temp_path.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")

    def _accepted(self, files: dict[str, str]) -> list[str]:
        """The hashes of files that took the place of others midway. What they hold out may have been trained on."""
        before = read_json(self.record)[RECORD_KEY] if self._holds_record() else {}
        then, now = set(before.get("file_sha256", {}).values()), set(files.values())
        return sorted({*before.get("accepted_sha256", ()), *(now - then if then - now else ())})

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with suppress(ValueError):  # a kill can leave half a line
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    def save(self, stepper: Stepper, clock: Clock, setup: Setup, bits_per_byte: float) -> None:
        """Every process must call this; the first one writes."""
        weights = {name: _on_host(tensor) for name, tensor in _changing(stepper).items()}
        tensors = {f"model/{name}": tensor for name, tensor in weights.items()}
        for name, parameter in stepper.model.named_parameters():
            for optimizer in stepper.optimizers:
                for key, value in optimizer.state.get(parameter, {}).items():
                    tensors[f"{name}/{key}"] = _on_host(value)
        if stepper.hardware.rank:
            return
        run = {
            "version": STATE_VERSION,
            "clock": asdict(clock),
            "settings": stepper.settings.flat(),
            "hashes": setup.hashes,
        }
        scores = [
            f"After {clock.step:,} steps it scores {bits_per_byte:.3f} bits per byte, causally, on held-out text.",
            "`bypath eval BASE MODEL` sets such a score beside the base's."
            if setup.base
            else "`bypath compare` sets such a score beside a dense twin's.",
        ]
        try:
            with atomic_file(self.state) as temp_path:
                save_file(tensors, temp_path, {"run": json.dumps(run)})
            self._write_result(stepper.model, weights, setup, scores)
        except OSError as error:
            raise UsageError(f"{error} The last checkpoint is whole, and --resume goes on from it.") from error

    def _write_result(
        self, model: BypathForCausalLM, weights: dict[str, Tensor], setup: Setup, scores: list[str]
    ) -> None:
        tokenizer, lora = setup.corpus.tokenizer_folder, setup.base and setup.base.lora
        with atomic_model(self.folder) as temp:
            for name, content in self.further_files.items():
                (temp / name).write_bytes(content)
            if lora:
                lora.write(weights, temp)
                write_chat_settings(model, tokenizer, temp)
            else:
                stock_class = write_model(model, weights, tokenizer, temp)
        if lora:
            write_adapter_card(self.folder, lora.rank, model.origin, scores)
        else:
            write_card(self.folder, model.config, model.parameter_budget(), model.origin, scores, stock_class)

    def restore(self, stepper: Stepper) -> None:
        tensors = load_file(self.state)
        stored = {name: placed_like(own, tensors[f"model/{name}"]) for name, own in _changing(stepper).items()}
        stepper.model.load_state_dict(stored, strict=not stepper.settings.lora)
        names = {parameter: name for name, parameter in stepper.model.named_parameters()}
        for optimizer in stepper.optimizers:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                index: {
                    key.partition("/")[2]: placed_like(parameter, value.clone())
                    for key, value in tensors.items()
                    if key.startswith(names[parameter] + "/")
                }
                for index, parameter in enumerate(parameters)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _changing(stepper: Stepper) -> dict[str, Tensor]:
    """Under an adapter, the base is neither saved nor restored."""
    state = stepper.model.state_dict()
    return {name: tensor for name, tensor in state.items() if ".lora_" in name or not stepper.settings.lora}


def _on_host(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).to("cpu", copy=True, memory_format=torch.contiguous_format)
