"""A quantisation from start to end: the text, each layer in turn, the head, and what it all cost on other text."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.backends.cpu.formats import block_format
from bypath.backends.cpu.formats.base import BlockFormat
from bypath.checkpoint.origin import read_origin
from bypath.checkpoint.quantised import FORMAT_VERSION, SCALES, UNEVEN_VERSION, Encoding, Quantised
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.save import write_quantised
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import open_source
from bypath.convert.windows import cut_spans, gather_spans, start_with_bos
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError, check_choice, check_integer, log
from bypath.evaluate.stickiness import FullScoring
from bypath.model.card import write_card
from bypath.model.layers import soft_capped
from bypath.outputs import claimed_folder, new_model_in
from bypath.quantize.allocation import allocate_bits
from bypath.quantize.gptq import fit, hessian_of
from bypath.quantize.layer import observe, quantise_block, round_plainly
from bypath.quantize.passes import Text, check_finite, each_layer, loaded
from bypath.quantize.sensitivity import measure_sensitivities
from bypath.tensors import LOOKED_UP, VOTES, differences_name, layer_tensors, matrix_roles

BITS = {"int4": 4, "int5": 5, "int6": 6}
WINDOW, HELD_OUT_WINDOWS = 256, 8
SAMPLE_WINDOWS = 4  # of the calibration text, on which the bits are shared out
LEAST_TOKENS, MOST_TOKENS = 256, 2**18
HEAD_ROWS = 8192  # that are rounded at once


class Quantisation:
    def __init__(self, checkpoint: Checkpoint, calibration: Tensor, held_out: Tensor) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.empty_model().eval()
        self.model.tie_weights()
        self.roles, self.backbone = matrix_roles(checkpoint.tensors), self.model.model
        self.text, self.held_out, sample = (
            Text(checkpoint, self.backbone, windows, _prompt_tokens(windows))
            for windows in (calibration, held_out, calibration[:SAMPLE_WINDOWS])
        )
        self.sensitivities = measure_sensitivities(checkpoint, self.backbone, sample)
        self.exact_held_out = self.held_out.embedded  # as it enters the head, once the shards have been taken

    def shards(self, formats: dict[str, BlockFormat]) -> Iterator[dict[str, Tensor]]:
        """The stored tensors: those of each layer, and then the rest. `formats` is by role."""
        hidden, by_name = self.text.embedded, {name: formats[role] for role in formats for name in self.roles[role]}
        spec = self.checkpoint.source.spec
        for layer in each_layer(self.backbone, "Quantising"):
            prefix = f"model.layers.{layer}."
            tensors = layer_tensors(spec.layers[layer], spec)
            with loaded(self.checkpoint, self.backbone, f"layers.{layer}") as block:
                self.exact_held_out = self.held_out.through(block, layer, self.exact_held_out)
                hidden, inputs = observe(block, tensors, partial(self.text.through, block, layer, hidden))
                check_finite(hidden, layer)
                own = {name.removeprefix(prefix): each for name, each in by_name.items() if name.startswith(prefix)}
                found = {prefix + name: each for name, each in quantise_block(block, inputs, own).items()}
            yield self._stored(found, [name for name in self.checkpoint.tensors if name.startswith(prefix)])
        with loaded(self.checkpoint, self.backbone, "norm") as norm:
            self.exact_held_out, hidden = norm(self.exact_held_out), norm(hidden)
        rest = [name for name in self.checkpoint.tensors if ".layers." not in name]
        yield self._stored(self._tables(hidden, formats), rest)

    def _tables(self, inputs: Tensor, formats: dict[str, BlockFormat]) -> dict[str, Quantised]:
        """The head, and the embeddings that are other matrices."""
        (name,), hessian, tokens = self.roles["head"], hessian_of(inputs)[None], torch.tensor([len(inputs)])
        parts = [
            fit(rows[None], hessian, tokens, formats["head"]) for rows in self.checkpoint.read(name).split(HEAD_ROWS)
        ]
        found = {name: Quantised.joined(parts, 1).at(0)}
        for role in self.roles.keys() & LOOKED_UP:
            (table,), starts = self.roles[role], range(0, self.checkpoint.config.vocab_size, HEAD_ROWS)
            rows = (self.checkpoint.read(table, slice(start, start + HEAD_ROWS)) for start in starts)
            found[table] = Quantised.joined([round_plainly(each, formats[role]) for each in rows])
        return found

    def _stored(self, found: dict[str, Quantised], names: list[str]) -> dict[str, Tensor]:
        tensors = {name: self.checkpoint.read(name) for name in names if name not in found}
        for name, quantised in found.items():
            if not np.isfinite(quantised.scales).all():
                raise UsageError(f"The weights of {name} are too large for float16 scales.")
            tensors |= {key: torch.from_numpy(each) for key, each in quantised.stored(name).items()}
        return tensors


@torch.no_grad()
def quantize(
    source: str, weights: str, out: Path, data: Sequence[str], columns: Sequence[str], tokens: int, seed: int
) -> dict[str, Any]:
    check_choice("--weights", weights, BITS)
    check_integer("--calibration-tokens", tokens, LEAST_TOKENS, MOST_TOKENS)
    check_integer("--seed", seed, least=0, most=2**32 - 1)
    if columns and not data:
        raise UsageError("--column needs --data.")
    with claimed_folder(out, [source, *data]) as target:
        return _quantize(source, weights, target, data, columns, tokens, seed)


def _quantize(
    source: str, weights: str, out: Path, data: Sequence[str], columns: Sequence[str], tokens: int, seed: int
) -> dict[str, Any]:
    started, folder = time.perf_counter(), open_source(source)
    checkpoint, origin = Checkpoint(folder), read_origin(source, folder.path)
    if checkpoint.source.is_quantised:
        log.warning(f"{source} is quantised already, so the errors of both roundings will add up.")
    calibration, held_out = _windows(checkpoint, folder, data, columns, tokens, seed)
    works = [Quantisation(each, calibration, held_out) for each in checkpoint.dense_parts()]
    formats = _formats(works, BITS[weights])
    shards = _stacked(checkpoint, works, formats) if checkpoint.config.has_whole_experts() else works[0].shards(formats)
    version = UNEVEN_VERSION if any(each.table for each in formats.values()) else FORMAT_VERSION
    with new_model_in(out) as temp:
        write_quantised(checkpoint.config, weights, version, shards, folder, temp)

    log.info(f"Saved {out}. Scoring it on text that it was not calibrated on.")
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    count = len(works) * sum(math.prod(each.shape) for each in works[0].checkpoint.tensors.values())
    budget = (checkpoint.empty_model() if checkpoint.config.has_whole_experts() else works[0].model).parameter_budget()
    figures = _scores(Runtime(out), held_out, works)
    figures |= {"weights": weights, "bytes": size, "bits_per_weight": 8 * size / count}
    scores = [f"Quantised as {weights}. Its KL from the original is {figures['kl']:.4f} nats, on held-out text."]
    write_card(out, checkpoint.config, budget, origin, scores)
    return figures | {"calibration_tokens": calibration.numel(), "seconds": time.perf_counter() - started}


def _formats(works: list[Quantisation], bits: int) -> dict[str, BlockFormat]:
    """By role. Whole experts take turns in the same memory, so all have the same."""
    sensitivities = {role: sum(work.sensitivities.get(role, 0) for work in works) for role in works[0].sensitivities}
    chosen = allocate_bits(works[0].checkpoint, bits, sensitivities)
    return {role: block_format(Encoding(each, is_uneven=each == 4)) for role, each in chosen.items()}


def _stacked(
    checkpoint: Checkpoint, works: list[Quantisation], formats: dict[str, BlockFormat]
) -> Iterator[dict[str, Tensor]]:
    """Whole experts' matrices as banks, in the place of their differences. Their other tensors are all alike."""
    for shards in zip(*(work.shards(formats) for work in works)):
        matrices = [name for name in shards[0] if name + SCALES in shards[0]]
        tensors = {name: each for name, each in shards[0].items() if name.removesuffix(SCALES) not in matrices}
        for name in matrices:
            for suffix in ("", SCALES):
                tensors[differences_name(name) + suffix] = torch.stack([shard[name + suffix] for shard in shards])
        yield tensors | ({VOTES: checkpoint.read(VOTES)} if "model.norm.weight" in tensors else {})


def _windows(
    checkpoint: Checkpoint, folder: Snapshot, data: Sequence[str], columns: Sequence[str], tokens: int, seed: int
) -> tuple[Tensor, Tensor]:
    """For calibration, and held out. They come from different spans of the text."""
    config = checkpoint.config
    size = min(WINDOW, config.spec().context)
    count = math.ceil(tokens / size)
    spans = gather_spans(data, columns, seed, folder, config, [size] * (HELD_OUT_WINDOWS + count))
    held = min(HELD_OUT_WINDOWS, len(spans) // 4 or 1)
    windows = cut_spans(spans[held:], size, count), cut_spans(spans[:held], size, HELD_OUT_WINDOWS)
    if data:
        start_with_bos(folder, *windows)
    return windows


def _prompt_tokens(windows: Tensor) -> int:
    return max(1, windows.shape[1] // 8)


def _scores(runtime: Runtime, windows: Tensor, works: list[Quantisation]) -> dict[str, Any]:
    """Of the stored model as the engine runs it, against the original in float32."""
    prompt, sums = _prompt_tokens(windows), torch.zeros(3, dtype=torch.float64)
    for number, window in enumerate(windows):
        request = FullScoring(window[:prompt].tolist(), window[prompt:].tolist())
        runtime.finish([request])
        assert request.usage is not None
        work = works[request.usage.experts[0] if runtime.spec.whole_experts else 0]
        hidden = work.exact_held_out.unflatten(0, windows.shape)[number]
        head = work.checkpoint.read(work.roles["head"][0]).float()
        ours = torch.from_numpy(np.stack(request.distributions))
        exact = soft_capped(hidden[prompt - 1 : -1] @ head.T, runtime.spec.logit_cap).log_softmax(1)
        kl = F.kl_div(ours, exact, reduction="batchmean", log_target=True)
        sums += torch.stack([kl, F.nll_loss(ours, window[prompt:]), F.nll_loss(exact, window[prompt:])])
    kl, loss, exact_loss = (sums / len(windows)).tolist()
    perplexities = {"perplexity": math.exp(min(loss, 700)), "original_perplexity": math.exp(min(exact_loss, 700))}
    return {"kl": kl, **perplexities, "held_out_tokens": windows[:, prompt:].numel()}
