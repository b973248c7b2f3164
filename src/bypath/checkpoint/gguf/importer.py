"""From a GGUF file's header to what a model's folder would hold: a config, a tokenizer, and where each tensor lies."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from bypath.checkpoint.gguf import find_parts
from bypath.checkpoint.gguf.file import GgufFile, Part, StoredTensor
from bypath.checkpoint.gguf.settings import (
    ROPE_FACTORS,
    ROTATES_NEIGHBOURS,
    gain_of,
    gguf_names,
    read_config,
    sampling_settings,
)
from bypath.checkpoint.gguf.vocabulary import Vocabulary
from bypath.checkpoint.snapshot import SMALL_FILES, Shard, SmallFile, Snapshot
from bypath.errors import UsageError
from bypath.fields import ModelFields
from bypath.tensors import model_tensors

STORED_NAME = "gguf"  # by which `weights` asks for the file's own quantisation
FLOAT_TYPES = ("F32", "F16", "BF16")
OTHER_SENSES = ("v.", "a.", "mm.")  # Ollama keeps the tensors for vision and audio in the same file
LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


class Place(NamedTuple):
    stored: StoredTensor
    gain: float  # which the stored values are multiplied by
    paired_head_dim: int  # if its rows rotate as neighbours; else 0


class GgufSnapshot(Snapshot):
    """Its small files exist only in memory. One of a file that has yet to be downloaded has no shards."""

    is_gguf = True

    def __init__(self, file: GgufFile, shards: Sequence[Shard] = ()) -> None:
        self.path, self._shards, self._refusal = Path(file.path), list(shards), ""
        config, vocabulary = read_config(file, _rope_factors(file, shards)), Vocabulary(file)
        if len(vocabulary.tokens) > config.vocab_size:
            raise UsageError(f"The tokenizer of {file.path} has more tokens than its model.")
        self.places = find_tensors(file, config)
        ids = {"bos_token_id": vocabulary.ids.get("bos"), "eos_token_id": vocabulary.stop_ids() or None}
        settings = vars(config) | ids | {"model_type": "bypath"}
        if any(place.stored.type.name not in FLOAT_TYPES for place in self.places.values()):
            settings["quantised"] = STORED_NAME
        texts = {
            "config.json": json.dumps(settings),
            "generation_config.json": json.dumps(ids | sampling_settings(file)),
        }
        contents = {name: text.encode() for name, text in (texts | vocabulary.files()).items()}
        self._files = {name: SmallFile(self.path, contents.get(name)) for name in SMALL_FILES}


def open_gguf(path: Path) -> GgufSnapshot:
    """`path` may be any one part of a split file."""
    shards = [*map(Shard, find_parts(path))]
    return GgufSnapshot(_read_headers(shards), shards)


def read_licence(path: Path) -> dict[str, Any]:
    file = _read_headers([*map(Shard, find_parts(path))])
    return {name: value for name, key in LICENCE_KEYS.items() if (value := file.get(key, str, ""))}


def find_tensors(file: GgufFile, config: ModelFields) -> dict[str, Place]:
    """By our names. The file must hold exactly what the config implies."""
    tensors, places = model_tensors(config.spec()), {}
    names = gguf_names([*tensors], config.num_hidden_layers, bool(config.num_token_experts))
    unknown = file.tensors.keys() - {*names.values(), ROPE_FACTORS}
    if first := min((name for name in unknown if not name.startswith(OTHER_SENSES)), default=None):
        raise UsageError(f"{file.path} has tensors that Bypath has no place for, such as {first}.")
    for name, theirs in names.items():
        found, wanted = file.shape(theirs), tensors[name].shape
        if [size for size in found if size != 1] != [size for size in wanted if size != 1]:  # the file may drop these
            raise UsageError(f"The tensor {theirs} in {file.path} has the shape {found}, where {wanted} is implied.")
        is_paired = file.architecture in ROTATES_NEIGHBOURS and (".q_proj." in name or ".k_proj." in name)
        stored = file.tensors[theirs]._replace(shape=wanted)
        places[name] = Place(stored, gain_of(file, config, name), config.head_dim * is_paired)
    for kind in {place.stored.type for place in places.values()}:
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError as error:
            raise UsageError(f"{file.path} has tensors of the type {kind.name}, which Bypath cannot read.") from error
    return places


def _read_headers(shards: Sequence[Shard]) -> GgufFile:
    with ExitStack() as stack:
        files = [stack.enter_context(Path(stack.enter_context(each.reading())).open("rb")) for each in shards]
        return GgufFile([Part(str(each.path), each.state.st_size, file.read) for each, file in zip(shards, files)])


def _rope_factors(file: GgufFile, shards: Sequence[Shard]) -> np.ndarray | None:
    """The one setting that is a tensor, and so is unknown until the file is here."""
    if not shards or not (stored := file.tensors.get(ROPE_FACTORS)):
        return None
    shards[stored.part].read_into((content := np.empty(stored.nbytes, np.uint8)).data, stored.offset)
    return gguf.dequantize(content, stored.type) if stored.type.name in FLOAT_TYPES else np.zeros(1)
