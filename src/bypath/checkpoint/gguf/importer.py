"""From a GGUF file's header to what a model's folder would hold: a config, a tokenizer, and where each tensor lies."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bypath.checkpoint.gguf import find_parts
from bypath.checkpoint.gguf.file import GgufFile, Part
from bypath.checkpoint.gguf.places import find_tensors
from bypath.checkpoint.gguf.settings import (
    ROPE_FACTORS,
    read_config,
    sampling_settings,
)
from bypath.checkpoint.gguf.vocabulary import Vocabulary
from bypath.checkpoint.snapshot import SMALL_FILES, Shard, SmallFile, Snapshot
from bypath.errors import UsageError

STORED_NAME = "gguf"  # by which `weights` asks for the file's own quantisation
FLOAT_TYPES = ("F32", "F16", "BF16")
LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


class GgufSnapshot(Snapshot):
    """Its small files exist only in memory. One of a file that has yet to be downloaded has no shards."""

    is_gguf = True

    def __init__(self, file: GgufFile, shards: Sequence[Shard] = ()) -> None:
        self.path, self._shards, self._refusal = Path(file.path), list(shards), ""
        file.rope_factors = _rope_factors(file, shards)
        architecture, vocabulary = read_config(file), Vocabulary(file)
        config = architecture.config
        if len(vocabulary.tokens) > config.vocab_size:
            raise UsageError(f"The tokenizer of {file.path} has more tokens than its model.")
        self.places = find_tensors(file, architecture)
        ids = {"bos_token_id": vocabulary.ids.get("bos"), "eos_token_id": vocabulary.stop_ids() or None}
        stock = architecture.stock_fields() or {"stock_config": architecture.settings["stock_config"]}
        settings = vars(config) | stock | ids | {"model_type": "bypath"}
        if any(place.stored.type.name not in FLOAT_TYPES for place in self.places.values()):
            settings["quantised"] = STORED_NAME
        texts = {
            "config.json": json.dumps(settings),
            "generation_config.json": json.dumps(ids | sampling_settings(file) | vocabulary.suppressed()),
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


def _read_headers(shards: Sequence[Shard]) -> GgufFile:
    with ExitStack() as stack:
        files = [stack.enter_context(Path(stack.enter_context(each.reading())).open("rb")) for each in shards]
        return GgufFile([Part(str(each.path), each.state.st_size, file.read) for each, file in zip(shards, files)])


def _rope_factors(file: GgufFile, shards: Sequence[Shard]) -> np.ndarray | None:
    """They are unknown until the file is here."""
    if not shards or not (stored := file.tensors.get(ROPE_FACTORS)):
        return None
    shards[stored.part].read_into((content := np.empty(stored.nbytes, np.uint8)).data, stored.offset)
    return gguf.dequantize(content, stored.type) if stored.type.name in FLOAT_TYPES else np.zeros(1)
