"""Every setting of a run, in one flat namespace: the trainer's own, and the fields of BypathConfig."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from bypath.checkpoint.adapters.folder import MOST_RANK
from bypath.data.corpus import HELD_OUT_SHARE
from bypath.errors import Count, Positive, Share, UsageError, check_choice, check_fields, check_integer, check_number
from bypath.fields import ModelFields
from bypath.files import read_json
from bypath.train.migration import migrate_settings

BUDGETS = ("steps", "tokens", "minutes", "epochs", "flops")
MODEL_KEYS = [name for name in ModelFields.__annotations__ if name != "format_version"]
RECORD_KEY = "provenance"  # what a run's own record adds to its settings


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the size or the machine. docs/training.md explains each setting."""

    data: Sequence[str] = ()
    columns: Sequence[str] = ()
    conversations: bool | None = None
    tokenizer: str | None = None
    start_from: str | None = None
    lora: Count | None = None  # the rank
    expert_column: str | None = None
    routing: str | None = None
    size: str | None = None
    steps: Count | None = None
    tokens: Count | None = None
    minutes: Positive | None = None
    epochs: Positive | None = None
    flops: Positive | None = None
    seed: int = 0
    held_out_share: float = HELD_OUT_SHARE
    hub_characters: Count | None = None

    copying_start: bool | None = None
    row_length: int | None = None
    batch_rows: Count | None = None
    micro_rows: Count | None = None
    optimizer: str | None = None
    learning_rate: Positive | None = None
    muon_learning_rate: Positive | None = None
    routed_rate: Positive | None = None
    routed_period: Count | None = None
    dense_share: float | None = None
    own_rate: Positive | None = None
    own_period: Count | None = None
    weight_decay: Share = 0.0
    warmup_share: Share = 0.02
    decay_share: Share = 0.6
    clip_norm: Positive = 1.0
    plan_from_lead: bool | None = None
    short_prefix_share: float | None = None

    device: str | None = None
    precision: str | None = None
    compile: bool | None = None
    checkpointing: bool = False
    parallel: Literal["ddp", "fsdp"] = "ddp"
    save_every: Count | None = None
    validations: Count = 8
    validation_rows: Count = 32
    trackers: Sequence[str] = ()

    model: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("data", "columns", "trackers"):
            value = getattr(self, name)
            if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
                raise UsageError(f'{name} must be a list of names, such as ["a", "b"], not {value!r}.')
        for name in ("tokenizer", "start_from", "device", "expert_column"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"{name} must be a name, not {getattr(self, name)!r}.")
        check_fields(self, Settings)
        if self.row_length is not None:
            check_integer("row_length", self.row_length, least=2)
        check_number("held_out_share", self.held_out_share, positive=True, most=0.5)
        check_integer("seed", self.seed, least=0, most=2**32 - 1)
        # A stored run may hold any false value for these, such as the empty text of `--set precision=`.
        for name in ("conversations", "copying_start", "plan_from_lead", "checkpointing", "compile"):
            check_choice(name, getattr(self, name) or False, (True, False))
        check_number("short_prefix_share", self.short_prefix_share or 0, most=1)
        check_number("dense_share", self.dense_share or 0, most=1)
        check_choice("optimizer", self.optimizer or "muon", ("muon", "adamw"))
        check_choice("precision", self.precision or "float32", ("float32", "bfloat16"))
        if sum(getattr(self, name) is not None for name in BUDGETS) > 1:
            raise UsageError("Give only one of --steps, --tokens, --minutes, --epochs and --flops.")
        if self.start_from and (self.size or self.tokenizer):
            raise UsageError("--from keeps the model's own size and tokenizer. Leave those options out.")
        if self.lora:
            check_integer("--lora", self.lora, most=MOST_RANK // 2)  # a stock model may fuse two of our matrices
            check_choice("With --lora, routing", self.routing or "dense", ("dense", "experts"))
            if not self.start_from:
                raise UsageError("--lora trains an adapter for a model that exists. Name it with --from.")
        if self.expert_column is not None and not self.has_routed_adapters:
            raise UsageError("--expert-column goes with --lora and --routing experts. Add both.")

    @property
    def has_routed_adapters(self) -> bool:
        return bool(self.lora) and self.routing == "experts"

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> Self:
        own = [entry.name for entry in fields(cls) if entry.name != "model"]
        for key in values.keys() - {*own, *MODEL_KEYS}:
            near = difflib.get_close_matches(key, own + MODEL_KEYS)
            hint = f"Did you mean {' or '.join(near)}?" if near else f"The settings are {', '.join(own + MODEL_KEYS)}."
            raise UsageError(f"There is no setting {key!r}. {hint}")
        model = {key: value for key, value in values.items() if key in MODEL_KEYS}
        return cls(**{key: value for key, value in values.items() if key in own}, model=model)

    def sources(self) -> list[str | None]:
        """What a run reads."""
        return [self.start_from, self.tokenizer, *self.data]

    def flat(self) -> dict[str, Any]:
        """As JSON would return it, so that it compares equal to a stored copy."""
        own = {name: value for name, value in vars(self).items() if name != "model"}
        return json.loads(json.dumps(own | self.model))


def gather_settings(config: Path | None, assignments: Sequence[str], flags: dict[str, Any]) -> Settings:
    """Flags win over `--set`, which wins over the `--config` file."""
    stored = read_json(config) if config else {}
    stored = migrate_settings(stored) if RECORD_KEY in stored else stored
    given = dict(map(_parse_assignment, assignments))
    given |= {key: value for key, value in flags.items() if value is not None}
    changes_shape = any(key in given and given[key] != stored.get(key) for key in ("routing", "size"))
    if stored.pop(RECORD_KEY, None) and changes_shape:
        raise UsageError(f"{config} fixes the model's whole shape, so routing and size cannot change beside it.")
    if given.keys() & BUDGETS:
        stored = {key: value for key, value in stored.items() if key not in BUDGETS}
    return Settings.from_flat(stored | given)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}.")
    return key, parse_value(text)


def parse_value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
