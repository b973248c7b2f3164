"""From a GGUF file to a model folder. All that can be refused is refused before any weight is read."""

import json
import logging
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from huggingface_hub import ModelCardData
from torch import Tensor

from bypath.checkpoint import quantised
from bypath.checkpoint.gguf import weights
from bypath.checkpoint.gguf.file import GgufFile
from bypath.checkpoint.gguf.settings import ROPE_FACTORS, ROTATES_NEIGHBOURS, gain_of, gguf_names, read_config
from bypath.checkpoint.gguf.vocabulary import Vocabulary
from bypath.checkpoint.reader import tensor_shapes
from bypath.checkpoint.roles import matrix_roles
from bypath.checkpoint.save import write_shards
from bypath.errors import UsageError
from bypath.files import write_json
from bypath.model.causal_lm import BypathForCausalLM
from bypath.progress import with_progress

log = logging.getLogger("bypath")

STORED_NAME = "gguf"  # by which `weights` asks for the file's own quantisation
CARD_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


class Importer:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.config = file, read_config(file)
        self.shapes = tensor_shapes(self.config)
        self.names = gguf_names([*self.shapes], self.config.num_hidden_layers, bool(self.config.num_token_experts))
        self._check_tensors()
        matrices = [name for names in matrix_roles(self.shapes).values() for name in names]
        self.quantised = {name for name in matrices if self._type(name) not in weights.FLOAT_TYPES}

    def write_weights(self, folder: Path) -> None:
        """A shard for each layer, so that memory holds only one."""
        groups = [list(names) for _, names in groupby(self.shapes, lambda name: name.split(".")[:3])]
        shards = (
            {key: tensor for name in names for key, tensor in self._convert(name).items()}
            for names in with_progress(groups, "Importing", "layers")
        )
        write_shards(shards, len(groups), folder)

    def _convert(self, name: str) -> dict[str, Tensor]:
        rows, kind = np.asarray(self.file.tensors[self.names[name]].data), self._type(name)
        if self.file.architecture in ROTATES_NEIGHBOURS and (".q_proj." in name or ".k_proj." in name):
            order = np.arange(len(rows)).reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2)
            rows = rows[order.flatten()]
        gain = gain_of(self.file, self.config, name)
        if name in self.quantised:
            return weights.as_levels(name, rows, kind, gain)
        return {name: weights.as_floats(rows, kind, gain).view(self.shapes[name])}

    def _type(self, name: str) -> weights.Type:
        return self.file.tensors[self.names[name]].tensor_type

    def _check_tensors(self) -> None:
        path = self.file.path
        if unknown := sorted(self.file.tensors.keys() - {*self.names.values(), ROPE_FACTORS}):
            raise UsageError(f"{path} has tensors that Bypath has no place for, such as {unknown[0]}.")
        for name, theirs in self.names.items():
            found, wanted = self.file.shape(theirs), self.shapes[name]
            if [size for size in found if size != 1] != [
                size for size in wanted if size != 1
            ]:  # the file may drop these
                raise UsageError(f"The tensor {theirs} in {path} has the shape {found}, where {wanted} is implied.")
        for kind in {*map(self._type, self.names)}:
            if not weights.is_readable(kind):
                raise UsageError(f"{path} has tensors of the type {kind.name}, which the gguf package cannot read.")


def write_folder(parts: Sequence[Path], folder: Path) -> None:
    file = GgufFile(parts)
    importer, vocabulary = Importer(file), Vocabulary(file)
    if len(vocabulary.tokens) > importer.config.vocab_size:
        raise UsageError(f"The tokenizer of {file.path} has more tokens than its model.")
    before = sum(tensor.n_bytes for tensor in file.tensors.values()) / 1e6
    after = sum(map(weights.stored_bytes, file.tensors.values())) / 1e6
    grown = (
        " Types other than Q4_0, Q5_0 and Q8_0 take 8 bits, to keep their accuracy." if after > 1.01 * before else ""
    )
    log.info(f"Importing {file.path.name}: its {before:,.0f} MB become {after:,.0f} MB in the cache.{grown}")

    importer.write_weights(folder)
    ids = {"bos_token_id": vocabulary.ids.get("bos"), "eos_token_id": vocabulary.stop_ids() or None}
    settings = json.loads(importer.config.to_json_string()) | ids | {"architectures": [BypathForCausalLM.__name__]}
    if importer.quantised:
        settings |= {"format_version": quantised.FORMAT_VERSION, "quantised": STORED_NAME}
    write_json(folder / "config.json", settings)
    write_json(folder / "generation_config.json", ids)
    vocabulary.write(folder)
    if licence := {name: value for name, key in CARD_KEYS.items() if (value := file.get(key, str, ""))}:
        (folder / "README.md").write_text(f"---\n{ModelCardData(**licence).to_yaml()}\n---\n", encoding="utf-8")
