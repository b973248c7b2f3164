"""The text of a conversion, as windows of token ids. Held-out windows never overlap the others.

Every file gives as many windows as any other, until it runs out, and only those are tokenized.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import start_id
from bypath.checkpoint.tokenizer import read_tokenizer, start_ids
from bypath.config import BypathConfig
from bypath.convert.recipe import LEAST_TOKENS, Recipe
from bypath.data.corpus import encode, survey
from bypath.data.sources import Piece, TextSource, find_sources
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.errors import UsageError, log

WINDOW, RECEIPT_WINDOW = 256, 640
RECEIPTS, CHECKS = 4, 4
SPAN_CHARACTERS = 6 * RECEIPT_WINDOW
LEAST_SPANS = 8
# For each minute of healing. Text that the model must write costs time, so healing repeats it.
READ_PER_MINUTE, WRITTEN_PER_MINUTE, MOST_WINDOWS = 200, 20, 20_000


class Windows(NamedTuple):
    """Each is [windows, tokens]."""

    receipt: Tensor
    checks: Tensor  # on which healing picks its best state
    calibration: Tensor
    healing: Tensor


def gather_windows(recipe: Recipe, folder: Snapshot, config: BypathConfig) -> Windows:
    short, long = (min(size, config.max_position_embeddings) for size in (WINDOW, RECEIPT_WINDOW))
    calibration = math.ceil(recipe.calibration_tokens / short)
    rate = READ_PER_MINUTE if recipe.data else WRITTEN_PER_MINUTE
    count = calibration + min(math.ceil(recipe.heal_minutes * rate), MOST_WINDOWS)
    lengths = [long] * RECEIPTS + [short] * (CHECKS + count)
    spans = gather_spans(recipe.data, recipe.columns, recipe.seed, folder, config, lengths)
    held = min(RECEIPTS, len(spans) // 4)
    receipt, checks = cut_spans(spans[:held], long, RECEIPTS), cut_spans(spans[held : 2 * held], short, CHECKS)
    rest = cut_spans(spans[2 * held :], short, count)
    if recipe.data:
        start_with_bos(folder, receipt, checks, rest)
    return Windows(receipt, checks, rest[:calibration], rest)


def start_with_bos(folder: Snapshot, *windows: Tensor) -> None:
    """Every prompt has the tokenizer's BOS, if it has one, and attention rests on it."""
    start = start_ids(read_tokenizer(folder))
    for each in windows:
        each[:, : len(start)] = torch.tensor(start, dtype=each.dtype)


def gather_spans(
    data: Sequence[str], columns: Sequence[str], seed: int, folder: Snapshot, config: BypathConfig, lengths: list[int]
) -> list[list[int]]:
    """A span of `data` for each of `lengths`. With no data, the model writes spans of those lengths."""
    if not data:
        return _write_spans(folder, config, lengths, seed)
    count, vocab = len(lengths), config.vocab_size
    tokenizer, random = read_tokenizer(folder), np.random.default_rng(seed)
    found = survey(find_sources(data, columns, folder))
    size = min(SPAN_CHARACTERS, math.ceil(sum(found.characters) / LEAST_SPANS))

    def in_turns(source: TextSource, characters: int) -> Iterator[tuple[float, list[Piece]]]:
        turns = random.permutation(math.ceil(characters / size))
        return zip(turns + random.random(len(turns)), _spans(source.pieces(), size))

    taken = heapq.nsmallest(count, chain(*map(in_turns, found.sources, found.characters)), key=lambda entry: entry[0])
    spans = [[token for ids, _ in encode(span, tokenizer) for token in ids] for _, span in taken]
    if (largest := max(chain(*spans), default=0)) >= vocab:
        raise UsageError(f"The tokenizer of {folder} gives the id {largest}, and its model has only {vocab} tokens.")
    return spans


def _spans(pieces: Iterator[Piece], size: int) -> Iterator[list[Piece]]:
    """Runs of `size` characters. Short documents share one."""
    span, room = [], size
    for piece in pieces:
        at = 0
        while part := piece.text[at : at + room]:
            span.append(piece._replace(text=part, starts_document=piece.starts_document and not at))
            at, room = at + len(part), room - len(part)
            if not room:
                yield span
                span, room = [], size
    if span:
        yield span


def _write_spans(folder: Snapshot, config: BypathConfig, lengths: list[int], seed: int) -> list[list[int]]:
    log.info(f"The model is writing {sum(lengths):,} tokens of its own text.")
    runtime = Runtime(folder)
    start = start_id(folder, config.bos_token_id)
    requests = [
        runtime.generation([start], length - 1, Sampler(1.0, seed=seed * MOST_WINDOWS + number))
        for number, length in enumerate(lengths)
    ]
    runtime.finish(requests)
    return [request.tokens for request in requests]


def cut_spans(spans: list[list[int]], size: int, count: int) -> Tensor:
    """Each span's first window, then each one's second, and only then what is left of them, joined."""
    turns = sorted((at, number) for number, span in enumerate(spans) for at in range(0, len(span) - size + 1, size))
    whole = (spans[number][at : at + size] for at, number in turns)
    tokens = [*chain(*whole, *(span[len(span) - len(span) % size :] for span in spans))]
    if len(tokens) < LEAST_TOKENS:
        raise UsageError("The data has too little text to calibrate on and hold some out. Give at least a few pages.")
    size = min(size, len(tokens))
    return torch.tensor(tokens[: min(count, len(tokens) // size) * size]).view(-1, size)
