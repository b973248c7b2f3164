"""Everything before the first step: the corpus, the model that fits its tokenizer, and the resolved settings."""

from dataclasses import dataclass

import torch

from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.source import find_folder
from bypath.checkpoint.tokenizer import TOKENIZER_FILES, read_tokenizer
from bypath.config import BypathConfig
from bypath.data.corpus import Corpus, prepare, survey
from bypath.data.sources import find_sources
from bypath.errors import UsageError
from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.batches import Batches
from bypath.train.recipes import model_config, model_fields, resolve
from bypath.train.settings import Settings


@dataclass(frozen=True)
class Setup:
    settings: Settings
    config: BypathConfig
    corpus: Corpus
    batches: Batches

    def new_model(self) -> BypathForCausalLM:
        if self.settings.start_from:
            return Checkpoint(find_folder(self.settings.start_from), self.config).model()
        torch.manual_seed(self.settings.seed)
        return BypathForCausalLM(self.config)


def set_up(settings: Settings) -> Setup:
    """Settings are checked before the data is read, which can take long."""
    config = model_config(settings)
    resolve(settings, config)
    source = settings.start_from or settings.tokenizer
    tokenizer = None if source is None else find_folder(source, patterns=TOKENIZER_FILES)
    corpus = prepare(
        survey(find_sources(settings.data, settings.columns)), tokenizer, config.vocab_size, settings.held_out_share
    )

    vocab = max(read_tokenizer(corpus.tokenizer_folder).get_vocab().values()) + 1
    if not settings.start_from:
        config = BypathConfig(**model_fields(config) | {"vocab_size": vocab, "eos_token_id": corpus.separator})
    elif vocab > config.vocab_size:
        raise UsageError(f"The tokenizer of {source} has {vocab} tokens, and its model only {config.vocab_size}.")
    settings = resolve(settings, config)
    assert settings.batch_rows and settings.row_length
    prefix = config.plan_prefix if config.num_experts else 1
    batches = Batches(
        corpus.train, settings.batch_rows, settings.row_length, settings.seed, prefix, settings.short_prefixes
    )
    return Setup(settings, config, corpus, batches)
