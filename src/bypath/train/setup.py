"""Everything before the first step: the corpus, the model that fits its tokenizer, and the resolved settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from bypath.checkpoint.snapshot import TOKENIZER_FILES, Snapshot
from bypath.checkpoint.source import open_source, stop_ids
from bypath.checkpoint.tokenizer import template_texts
from bypath.config import BypathConfig
from bypath.data.corpus import Corpus, Survey, prepare, survey, tokenizer_hash
from bypath.data.examples import prepare_examples, trains_on_answers
from bypath.data.sources import HUB_CHARACTERS, find_sources
from bypath.errors import UsageError
from bypath.files import digest_of
from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.base import StartingModel
from bypath.train.batches import Batch, Batches
from bypath.train.branching import unbranched_model
from bypath.train.conversations import (
    ConversationBatches,
    conversation_batches,
    longest_example,
    tuning_defaults,
    turn_end_id,
)
from bypath.train.copying import wire_copying
from bypath.train.recipes import model_config, model_fields, resolve
from bypath.train.settings import Settings
from bypath.train.validation import validation_batch

CHARACTERS_PER_TOKEN, TOKENS_PER_MINUTE = 5, 4_000_000


@dataclass(frozen=True)
class Setup:
    settings: Settings
    config: BypathConfig
    base: StartingModel | None
    text: Survey
    corpus: Corpus
    hashes: dict[str, Any]  # of all that was read, by which a resume knows it again
    batches: Batches | ConversationBatches
    held_out: Batch

    @property
    def step_tokens(self) -> int:
        return self.batches.rows * self.batches.row_length

    @property
    def step_flops(self) -> float:
        share = 2 / 3 if self.settings.lora else 1  # a frozen matrix needs no gradient
        return share * self.step_tokens * training_flops(self.config, self.batches.row_length)

    def steps(self, settings: Settings) -> int | None:
        """The budget of `settings`, unless that is in minutes."""
        per_step = {"tokens": self.step_tokens, "flops": self.step_flops, "epochs": 1 / self.batches.steps_per_epoch}
        for name, spent in per_step.items():
            if budget := getattr(settings, name):
                return max(1, math.ceil(round(budget / spent, 6)))
        return settings.steps

    def new_model(self, dtype: torch.dtype = torch.float32) -> BypathForCausalLM:
        """`dtype` is that of the products."""
        torch.manual_seed(self.settings.seed)
        if self.base:
            model = self.base.model(is_bf16=dtype == torch.bfloat16 and self.settings.parallel != "fsdp")
            # A base model's template may end turns with a token that it does not stop at.
            if self.settings.conversations:
                model.generation_config.eos_token_id = sorted({*stop_ids(self.base.folder), turn_end_id(self.corpus)})
            return model
        has_banks = self.config.has_clusters() and not self.config.has_whole_experts()
        model = unbranched_model(self.config) if has_banks else BypathForCausalLM(self.config)
        if self.settings.copying_start:
            wire_copying(model, self.settings.seed)
        return model


def set_up(settings: Settings, own_tokenizer: Snapshot | None = None, opened_base: Snapshot | None = None) -> Setup:
    """Settings are checked before the data is read, which can take long. A resumed run has its `own_tokenizer`."""
    base = StartingModel(settings, opened_base) if settings.start_from else None
    config = base.config if base else model_config(settings)
    given = base.folder if base else None
    if settings.tokenizer:  # which cannot go with a base
        given = open_source(settings.tokenizer, patterns=TOKENIZER_FILES)
    settings = replace(settings, hub_characters=_hub_characters(resolve(settings, config), config))
    settings, found, corpus = _read_data(settings, config, own_tokenizer or given)
    hashes = {
        "files": list(found.file_hashes),
        "tokenizer": tokenizer_hash(given or corpus.tokenizer_folder),
        "templates": digest_of(template_texts(corpus.tokenizer_folder)),
        "most_tokens": None if given else config.vocab_size,  # that a trained tokenizer was allowed
    }
    if base and base.lora:  # whose weights the run's state does not hold
        hashes["base"] = base.lora.base.record()["sha256"]
    if not settings.start_from:
        config = BypathConfig(**model_fields(config) | {"vocab_size": corpus.vocab, "eos_token_id": corpus.separator})
    elif corpus.vocab > config.vocab_size:
        raise UsageError(
            f"The tokenizer of {settings.start_from} has {corpus.vocab} tokens, and its model only {config.vocab_size}."
        )
    if settings.conversations:
        settings = resolve(tuning_defaults(settings, config, corpus), config)
        return Setup(settings, config, base, found, corpus, hashes, *conversation_batches(settings, corpus))
    settings = resolve(settings, config)
    assert settings.batch_rows and settings.row_length
    prefix = config.plan_prefix if config.has_plan() else 1
    plans = (prefix, settings.short_prefix_share or 0, bool(settings.plan_from_lead))
    batches = Batches(corpus.train, settings.batch_rows, settings.row_length, settings.seed, *plans)
    held_out = validation_batch(corpus.held_out, settings.validation_rows, settings.row_length)
    return Setup(settings, config, base, found, corpus, hashes, batches, held_out)


def _read_data(settings: Settings, config: BypathConfig, tokenizer: Snapshot | None) -> tuple[Settings, Survey, Corpus]:
    characters = settings.hub_characters or HUB_CHARACTERS
    tokenizing = (tokenizer, config.vocab_size, settings.held_out_share)
    found = survey(find_sources(settings.data, settings.columns, tokenizer, characters, bool(settings.conversations)))
    if found.has_ids and tokenizer is None:
        raise UsageError("The data is token ids. Name the tokenizer that made them, with --tokenizer.")
    if settings.conversations is None:
        settings = replace(settings, conversations=trains_on_answers(found))
    if settings.conversations:
        return settings, found, prepare_examples(found, *tokenizing, longest_example(settings, config))
    return settings, found, prepare(found, *tokenizing)


def training_flops(config: BypathConfig, row_length: int) -> float:
    """For one token: a forward pass, and a backward pass of twice its cost."""
    return 3 * config.spec().flops_per_token(row_length, config.depth_capacity)


def _hub_characters(settings: Settings, config: BypathConfig) -> int:
    """How much of a hub data set to stream: enough that the budget repeats no text."""
    assert settings.batch_rows and settings.row_length
    by_steps = (settings.steps or 0) * settings.batch_rows * settings.row_length
    by_flops = int((settings.flops or 0) / training_flops(config, settings.row_length))
    tokens = settings.tokens or by_steps or by_flops or int((settings.minutes or 0) * TOKENS_PER_MINUTE)
    return settings.hub_characters or max(HUB_CHARACTERS, CHARACTERS_PER_TOKEN * tokens)
