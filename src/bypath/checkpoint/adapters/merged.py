"""A base with one adapter added into its weights, for all that needs a plain model: export, quantize and load."""

import numpy as np

from bypath.checkpoint.adapters.adapter import Adapter, Update
from bypath.checkpoint.tensor_source import ALL, TensorSource
from bypath.errors import UsageError


class MergedSource(TensorSource):
    def __init__(self, source: TensorSource, adapter: Adapter) -> None:
        if source.spec.whole_experts and source.is_quantised:
            raise UsageError(f"{adapter.path} cannot be merged into quantised whole experts. Use their floats.")
        super().__init__(source.spec)
        self._source, self._adapter = source, adapter
        self._last: dict[str, Update] = {}  # a bank is read an expert at a time

    @property
    def is_quantised(self) -> bool:
        return self._source.is_quantised

    def read(self, name: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        values = self._source.read(name, expert, rows)
        if name not in self._adapter.layout.targets:
            return values
        self._last = self._last if name in self._last else dict(self._adapter.updates([name]))
        lora_a, lora_b = (each if expert is None else each[expert : expert + 1] for each in self._last[name])
        return values.astype(np.float32) + (lora_b[:, rows] @ lora_a).reshape(values.shape)
