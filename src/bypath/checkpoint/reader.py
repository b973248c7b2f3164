"""A checkpoint of any supported format, checked strictly and read one tensor at a time under Bypath's names."""

import copy
from typing import Self, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig

from bypath.checkpoint.arch import read_architecture
from bypath.checkpoint.arch.base import Slice
from bypath.checkpoint.quantised import BITS, SCALES, Quantised, stored_shapes
from bypath.checkpoint.roles import EMBEDDING, HEAD
from bypath.checkpoint.snapshot import Folder, Shard, Snapshot
from bypath.checkpoint.source import generation_settings, open_source, stop_ids
from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.files import read_json
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.whole_experts import differences_name


class Checkpoint:
    def __init__(self, folder: Folder) -> None:
        folder = open_source(folder)
        shards = folder.shards
        self.architecture = read_architecture(read_json(folder / "config.json"))
        self.config, self._folder = self.architecture.config, folder
        self._stored = {name: (shard, shape) for shard in shards for name, shape in _list_tensors(shard).items()}
        if self.config.tie_word_embeddings and self._has_a_head_of_its_own():
            self.config.tie_word_embeddings = False  # as in transformers, the weights win over the setting
        self.shapes = tensor_shapes(self.config)
        self.bits = {name: shape[-2] for name, (_, shape) in self._stored.items() if self._is_quantised(name)}
        self.uneven = {name for name in self.bits if self._is_uneven(name)}
        locate = self.architecture.locate
        self._slices = {name: locate(name, shape, self._stored) for name, shape in self.shapes.items()}
        # Quantised whole experts are stored as sums, which leaves nothing shared.
        self._slices |= {name: [] for name in self.shapes if differences_name(name) in self.bits}
        # A tied pair may be stored under either name.
        if HEAD not in self.shapes and HEAD in self._stored and self._slices[EMBEDDING][0].name not in self._stored:
            self._slices[EMBEDDING] = [Slice(HEAD, self.shapes[EMBEDDING])]
        self._check(folder)

    def configured(self, config: BypathConfig) -> Self:
        """The same weights under another config, which must imply the same tensors."""
        shapes = tensor_shapes(config)
        if changed := {name for name in shapes | self.shapes if shapes.get(name) != self.shapes.get(name)}:
            raise UsageError(
                f"These settings add, remove or reshape tensors of {self._folder}: {_some(changed, 3)}. "
                "--from keeps a model's shape, so leave out each --set that changes it."
            )
        other = copy.copy(self)
        other.config = config
        return other

    def empty_model(self) -> BypathForCausalLM:
        with torch.device("meta"):
            return BypathForCausalLM(self.config)

    def model(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> BypathForCausalLM:
        model = self.empty_model()
        exact = {name for name, _ in model.named_buffers()} | {name for name in self.shapes if ".moe.router." in name}
        state = {name: self.read(name).to(device, torch.float32 if name in exact else dtype) for name in self.shapes}
        model.load_state_dict({HEAD: state[EMBEDDING]} | state, assign=True)
        model.tie_weights()
        model.config.dtype = dtype
        if defaults := generation_settings(self._folder):
            model.generation_config = GenerationConfig.from_dict(defaults)
        model.generation_config.eos_token_id = stop_ids(self._folder) or None
        return model

    def read(self, name: str) -> Tensor:
        slices = self._slices[name]
        if not slices:
            return torch.zeros(self.shapes[name])
        if len(self.shapes[name]) == 3:
            return torch.stack([self._read_slice(name, each) for each in slices])
        return self._read_slice(name, slices[0])

    def read_expert(self, name: str, expert: int) -> Tensor:
        """One matrix of a bank, without the others."""
        return self._read_slice(name, self._slices[name][expert])

    def read_quantised(self, name: str, expert: int | None = None) -> Quantised:
        """One of the matrices in `bits`, as it is stored."""
        part = () if expert is None else (expert,)
        planes, scales = (self._read_stored(Slice(each, [], part)) for each in (name, name + SCALES))
        is_typed = (planes.dtype, scales.dtype) == (torch.uint8, torch.int8 if name in self.uneven else torch.float16)
        if is_typed and (found := Quantised.from_stored(planes, scales)).scales.isfinite().all():
            return found
        raise UsageError(f"The quantised tensor {name} is damaged. Copy or download the model again.")

    def _is_uneven(self, name: str) -> bool:
        planes, scales = (self._stored[each][1] for each in (name, name + SCALES))
        return planes[-2] == 4 and scales[-1:] == [planes[-3] + 1]

    def _is_quantised(self, name: str) -> bool:
        shape = self._stored[name][1]
        is_matrix = len(self.shapes.get(name, ())) > 1
        return is_matrix and name + SCALES in self._stored and len(shape) > 3 and shape[-2] in BITS

    def _read_stored(self, where: Slice) -> Tensor:
        """A copy. Only a mapped file gives a part of a tensor without reading the rest."""
        file, backend = self._stored[where.name][0], "mmap" if where.part else "pread"
        with file.reading() as path, safe_open(path, "pt", backend=backend) as shard:
            return shard.get_slice(where.name)[where.part].clone() if where.part else shard.get_tensor(where.name)

    def _has_a_head_of_its_own(self) -> bool:
        names = [self.architecture.stored_name(name) for name in (EMBEDDING, HEAD)]
        is_stored = all(name in self._stored for name in names)
        return is_stored and not torch.equal(*(self._read_stored(Slice(name, [])).float() for name in names))

    def _read_slice(self, name: str, where: Slice) -> Tensor:
        if name in self.bits:
            return self.read_quantised(name, *cast(tuple[int], where.part)).weights(self.shapes[name][-1])
        tensor = self._read_stored(where)
        if not tensor.is_floating_point():
            raise UsageError(f"The tensor {name} is {tensor.dtype}. Bypath reads only floating-point checkpoints.")
        # A depth router that was saved at a share of 0 or 1 has an infinite threshold.
        if not all(value.isfinite() or (value.isinf() and name.endswith(".threshold")) for value in tensor.aminmax()):
            raise UsageError(f"The tensor {name} holds values that are not finite, so this model cannot run.")
        return self.architecture.to_ours(name, tensor)

    def _check(self, folder: Snapshot) -> None:
        wanted = {each.name: each.shape for slices in self._slices.values() for each in slices}
        for name, bits in self.bits.items():
            wanted |= stored_shapes(name, self.shapes[name], bits, name in self.uneven)
        if missing := wanted.keys() - self._stored.keys():
            raise UsageError(f"{folder} lacks the tensors {_some(missing)}. Copy or download the model again.")
        for name, shape in wanted.items():
            if (found := self._stored[name][1]) != shape:
                raise UsageError(
                    f"The tensor {name} in {folder} has the shape {found}, but config.json implies {shape}."
                )
        # Some stock files repeat what follows from the rest: the rotary frequencies, or a tied head.
        unknown = {name for name in self._stored.keys() - wanted.keys() if not name.endswith("rotary_emb.inv_freq")}
        if unknown := unknown - {HEAD}:
            raise UsageError(f"{folder} has tensors that its config.json does not account for: {_some(unknown)}.")


def tensor_shapes(config: BypathConfig) -> dict[str, list[int]]:
    """Under Bypath's names. A tied head has no tensor of its own."""
    with torch.device("meta"):
        state = BypathForCausalLM(config).state_dict()
    return {name: [*tensor.shape] for name, tensor in state.items() if name != HEAD or not config.tie_word_embeddings}


def _list_tensors(shard: Shard) -> dict[str, list[int]]:
    try:
        with shard.reading() as path, safe_open(path, "pt") as tensors:
            return {name: tensors.get_slice(name).get_shape() for name in tensors.offset_keys()}
    except SafetensorError as error:
        raise UsageError(f"{shard.path} is truncated or damaged ({error}). Copy or download it again.") from error


def _some(names: set[str], most: int = 8) -> str:
    return ", ".join(sorted(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
