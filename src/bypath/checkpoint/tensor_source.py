"""A model's weights, whatever files hold them: under Bypath's names, in numpy, a tensor or some rows at a time."""

from dataclasses import replace

import numpy as np

from bypath.checkpoint.quantised import Encoding, Quantised
from bypath.errors import UsageError
from bypath.spec import ModelSpec
from bypath.tensors import Tensors, differences_name, model_tensors

ALL = slice(None)


class TensorSource:
    """In both reads, `expert` picks one matrix of a bank. `rows` is for the embedding and the head, which are large."""

    is_gguf = False

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.tensors: Tensors = model_tensors(spec)
        self.encodings: dict[str, Encoding] = {}  # of the matrices that are quantised
        self.ggml_types: dict[str, str] = {}  # or the names of their types, if those are GGUF's

    @property
    def is_quantised(self) -> bool:
        return bool(self.encodings or self.ggml_types)

    def read(self, name: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        """Floats, in the type that they are stored in."""
        tensor = self.tensors[name]
        if tensor.is_bank and expert is None:
            return np.stack([self.read(name, each) for each in range(tensor.shape[0])])
        if name in self.encodings:
            return self.read_quantised(name, expert, rows).weights(tensor.shape[-1])
        values = self.read_floats(name, expert, rows)
        # A depth router that was saved at a share of 0 or 1 has an infinite threshold.
        if np.isnan(values) if name.endswith(".threshold") else not np.isfinite(values).all():
            raise UsageError(f"The tensor {name} holds values that are not finite, so this model cannot run.")
        return values

    def read_quantised(self, name: str, expert: int | None = None, rows: slice = ALL) -> Quantised:
        """One matrix of `encodings`, as it is stored."""
        if not np.isfinite((found := self.read_levels(name, expert, rows)).scales).all():
            raise UsageError(f"The quantised tensor {name} is damaged. Copy or download the model again.")
        return found

    def read_floats(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """A kind of source provides this and `read_levels`, and the reads above check what they give."""
        raise NotImplementedError

    def read_levels(self, name: str, expert: int | None, rows: slice) -> Quantised:
        raise NotImplementedError

    def read_bytes(self, name: str, kind: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        """A GGUF file's matrix as [rows, bytes], in its own type or in Q8_0. Its weights are those times its `gain`."""
        raise NotImplementedError

    def gain(self, name: str) -> float:
        return 1.0

    def byte_columns(self, name: str) -> np.ndarray | None:
        """Where `read_bytes` has each of our columns, if it cannot put them in our order."""
        return None


class ExpertSource(TensorSource):
    """One expert of a model whose experts are whole models, read as a model with no experts."""

    def __init__(self, source: TensorSource, expert: int) -> None:
        super().__init__(replace(source.spec, whole_experts=0))
        self._source, self._expert = source, expert
        banks = {name: differences_name(name) for name, tensor in self.tensors.items() if tensor.role}
        self.encodings = {name: source.encodings[bank] for name, bank in banks.items() if bank in source.encodings}

    def read_floats(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        shared = self._source.read(name, rows=rows)
        if not self.tensors[name].role:
            return shared
        return shared.astype(np.float32) + self._source.read(differences_name(name), self._expert, rows)

    def read_levels(self, name: str, expert: int | None, rows: slice) -> Quantised:
        """Quantised experts are stored as sums, which leaves nothing shared."""
        return self._source.read_quantised(differences_name(name), self._expert, rows)


def dense_sources(source: TensorSource) -> list[TensorSource]:
    """One for each whole expert, or else the source itself."""
    return [ExpertSource(source, expert) for expert in range(source.spec.whole_experts)] or [source]


def bfloat16() -> np.dtype:
    """NumPy and safetensors know the type once this has been called. That takes half a second, so few starts should."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
