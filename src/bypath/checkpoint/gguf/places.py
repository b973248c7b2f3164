"""Where each of our tensors lies in a GGUF file."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import gguf
import numpy as np

from bypath.checkpoint.arch.base import Architecture, GgufPart
from bypath.checkpoint.gguf.file import GgufFile, StoredTensor
from bypath.checkpoint.gguf.settings import ROPE_FACTORS, ROTATES_NEIGHBOURS, gain_of, gguf_names
from bypath.errors import UsageError
from bypath.rope import pairs_to_halves
from bypath.tensors import Tensors, model_tensors

OTHER_SENSES = ("v.", "a.", "mm.")  # Ollama keeps the tensors for vision and audio in the same file
OUR_LAYER, THEIR_LAYER = re.compile(r"model\.layers\.(\d+)\."), re.compile(r"blk\.(\d+)\.")
# Matrices that a converter may join, with their parts in order.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class Place(NamedTuple):
    stored: StoredTensor  # with as many axes as ours has
    rows: range | np.ndarray  # the stored one of each of ours, within an expert if it is a bank
    columns: np.ndarray | None  # likewise, unless they are in our order
    gain: float  # which the stored values are multiplied by
    is_negated_exp: bool


def find_tensors(file: GgufFile, architecture: Architecture) -> dict[str, Place]:
    """By our names. The file must hold exactly what the config implies."""
    config, places = architecture.config, {}
    tensors = model_tensors(config.spec())
    parts = gguf_parts(architecture, tensors, file.tensors)
    counts = {part.name: part.stored_rows or tensors[name].shape[tensors[name].is_bank] for name, part in parts.items()}
    used = {ROPE_FACTORS}
    for name, part in parts.items():
        tensor, (theirs, first, count) = tensors[name], _within_fused(file, part.name, counts)
        found, wanted = file.shape(theirs), [*tensor.shape]
        wanted[tensor.is_bank] = count
        if [size for size in found if size != 1] != [size for size in wanted if size != 1]:  # the file may drop these
            raise UsageError(f"The tensor {theirs} in {file.path} has the shape {found}, where {wanted} is implied.")
        rows = range(first, first + tensor.shape[tensor.is_bank]) if part.rows is None else first + part.rows
        if file.architecture in ROTATES_NEIGHBOURS and (".q_proj." in name or ".k_proj." in name):
            rows = pairs_to_halves(np.array(rows), config.head_dim)
        stored, gain = file.tensors[theirs]._replace(shape=wanted), gain_of(file, config, name)
        places[name] = Place(stored, rows, part.columns, gain, part.is_negated_exp)
        used.add(theirs)
    unknown = (name for name in file.tensors.keys() - used if not _is_skipped(file, name, architecture))
    if first_unknown := min(unknown, default=None):
        raise UsageError(f"{file.path} has tensors that Bypath has no place for, such as {first_unknown}.")
    for kind in {place.stored.type for place in places.values()}:
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError as error:
            raise UsageError(f"{file.path} has tensors of the type {kind.name}, which Bypath cannot read.") from error
    return places


def gguf_parts(architecture: Architecture, tensors: Tensors, in_file: Iterable[str] = ()) -> dict[str, GgufPart]:
    """By our names, with their whole names in the file."""
    stored, parts = {THEIR_LAYER.sub("", name) for name in in_file}, {}
    for name, usual in gguf_names([*tensors], architecture.config.num_hidden_layers).items():
        part, layer = architecture.gguf_part(OUR_LAYER.sub("", name), stored), OUR_LAYER.match(name)
        parts[name] = part._replace(name=f"blk.{layer[1]}.{part.name}") if part and layer else part or GgufPart(usual)
    return parts


def _within_fused(file: GgufFile, name: str, counts: dict[str, int]) -> tuple[str, int, int]:
    """The stored tensor that holds `name`, the row at which it starts there, and all its rows."""
    if name not in file.tensors and name.count(".") == 3:
        layer, own, suffix = name.rsplit(".", 2)
        for fused, members in FUSED.items():
            if own in members and (whole := f"{layer}.{fused}.{suffix}") in file.tensors:
                sizes = [counts.get(f"{layer}.{member}.{suffix}", 0) for member in members]
                return whole, sum(sizes[: members.index(own)]), sum(sizes)
    return name, 0, counts[name]


def _is_skipped(file: GgufFile, name: str, architecture: Architecture) -> bool:
    is_drafting = (layer := THEIR_LAYER.match(name)) and file.layer_count <= int(layer[1]) < file.setting("block_count")
    return name.startswith(OTHER_SENSES) or bool(is_drafting) or architecture.is_unused(name)
