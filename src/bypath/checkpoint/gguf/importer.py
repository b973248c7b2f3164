"""From a GGUF file's header to a small folder: a config, a tokenizer, and an index of where each tensor lies."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import ModelCardData

from bypath.checkpoint.gguf.file import GgufFile
from bypath.checkpoint.gguf.settings import ROPE_FACTORS, ROTATES_NEIGHBOURS, gain_of, gguf_names, read_config
from bypath.checkpoint.gguf.vocabulary import Vocabulary
from bypath.checkpoint.gguf.weights import KEPT_BITS, Place, is_quantised
from bypath.checkpoint.snapshot import GGUF_INDEX, Shard
from bypath.errors import UsageError
from bypath.fields import ModelFields
from bypath.files import write_json
from bypath.tensors import model_tensors

log = logging.getLogger("bypath")

STORED_NAME = "gguf"  # by which `weights` asks for the file's own quantisation
CARD_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


def write_header(parts: Sequence[Shard], folder: Path) -> None:
    with ExitStack() as stack:
        file = GgufFile({part.path: stack.enter_context(part.reading()) for part in parts})
        config, vocabulary = read_config(file), Vocabulary(file)
        if len(vocabulary.tokens) > config.vocab_size:
            raise UsageError(f"The tokenizer of {file.path} has more tokens than its model.")
        write_json(folder / GGUF_INDEX, find_tensors(file, config))
        kinds = {tensor.tensor_type for tensor in file.tensors.values() if is_quantised(tensor.tensor_type)}
        if widened := sorted(kind.name for kind in kinds - KEPT_BITS.keys()):
            log.info(f"The {', '.join(widened)} weights of {file.path.name} will take 8 bits, to keep their accuracy.")
        ids = {"bos_token_id": vocabulary.ids.get("bos"), "eos_token_id": vocabulary.stop_ids() or None}
        settings = vars(config) | ids | {"model_type": "bypath"} | ({"quantised": STORED_NAME} if kinds else {})
        write_json(folder / "config.json", settings)
        write_json(folder / "generation_config.json", ids)
        vocabulary.write(folder)
        if licence := {name: value for name, key in CARD_KEYS.items() if (value := file.get(key, str, ""))}:
            (folder / "README.md").write_text(f"---\n{ModelCardData(**licence).to_yaml()}\n---\n", encoding="utf-8")


def find_tensors(file: GgufFile, config: ModelFields) -> dict[str, Place]:
    """By our names. The file must hold exactly what the config implies."""
    tensors, places = model_tensors(config.spec()), {}
    names = gguf_names([*tensors], config.num_hidden_layers, bool(config.num_token_experts))
    if unknown := sorted(file.tensors.keys() - {*names.values(), ROPE_FACTORS}):
        raise UsageError(f"{file.path} has tensors that Bypath has no place for, such as {unknown[0]}.")
    for name, theirs in names.items():
        found, wanted = file.shape(theirs), tensors[name].shape
        if [size for size in found if size != 1] != [size for size in wanted if size != 1]:  # the file may drop these
            raise UsageError(f"The tensor {theirs} in {file.path} has the shape {found}, where {wanted} is implied.")
        stored = file.tensors[theirs]
        is_paired = file.architecture in ROTATES_NEIGHBOURS and (".q_proj." in name or ".k_proj." in name)
        where = file.part_of[theirs], int(stored.data_offset), stored.tensor_type.name
        places[name] = Place(*where, gain_of(file, config, name), config.head_dim * is_paired)
    for kind in {tensor.tensor_type for tensor in file.tensors.values()}:
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError as error:
            raise UsageError(f"{file.path} has tensors of the type {kind.name}, which Bypath cannot read.") from error
    return places
