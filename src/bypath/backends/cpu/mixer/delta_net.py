"""Gated DeltaNet, as model/mixer/delta_net.py defines it."""

from inspect import signature

import numpy as np

from bypath.backends.cpu.kernels import delta_net
from bypath.backends.cpu.mixer.base import RecurrentMixer, ScanShape
from bypath.backends.cpu.native import Structs
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.sizes import BLOCK, LANES, padded, round_up
from bypath.backends.cpu.writer import Arrange, Writer, column_places
from bypath.errors import UsageError
from bypath.spec import RecurrentSpec, delta_net_spec


class DeltaNet(RecurrentMixer):
    def __init__(self, placer: Placer, spec: RecurrentSpec) -> None:
        sizes = spec.sizes
        # The kernel checks no bounds.
        if sizes.keys() != signature(delta_net_spec).parameters.keys() or spec != delta_net_spec(**sizes):
            raise UsageError("The sizes of a delta_net in layer_mixers do not fit each other.")
        self.key_dim, self.value_dim = round_up(sizes["key_dim"], LANES), round_up(sizes["value_dim"], BLOCK)
        parts, heads, self.taps = sizes["key_heads"], sizes["value_heads"], sizes["taps"]
        self.group = heads // parts
        self.channels = channels = 2 * self.key_dim + self.group * self.value_dim
        shape = ScanShape(
            rows=[*[round_up(heads, LANES)] * 2, parts * channels, heads * self.value_dim],
            outputs=heads * self.value_dim,
            parts=parts,
            part_size=(self.taps - 1) * channels + self.group * self.key_dim * self.value_dim,
            scratch=channels + self.value_dim,
        )
        super().__init__(placer, spec, shape, delta_net.advance)
        self.vectors = {name: placer.floats(heads) for name in ("rate_scales", "rate_biases", "output_heads")}
        self.vectors |= {"conv": placer.floats(parts * channels * self.taps), "gain": placer.floats(self.value_dim)}

    def arrange_inputs(self) -> list[Arrange]:
        return [np.asarray, np.asarray, self._by_part, self._pad_values]

    def arrange_outputs(self, columns: np.ndarray) -> np.ndarray:
        return self._pad_values(columns)

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        self.put_projections(writer, gain)
        conv, size = self._by_part(writer.read(prefix + "conv1d.weight")[:, 0]), self.spec.sizes["value_dim"]
        values = {
            "conv": conv.reshape(-1, LANES, self.taps).mT,
            "rate_scales": -np.exp(writer.read(prefix + "A_log")),
            "rate_biases": writer.read(prefix + "dt_bias"),
            "gain": writer.read(prefix + "norm.weight"),
            "output_heads": (column_places(writer.source, self.out.matrices[0])[::size] // size).astype(np.float32),
        }
        for name, place in self.vectors.items():
            writer.put_floats(place, values[name])

    def own_struct(self, structs: Structs) -> np.ndarray:
        fields = {name: getattr(self, name) for name in ("key_dim", "value_dim", "taps", "group", "channels")}
        fields |= {f"true_{name}": self.spec.sizes[name] for name in ("key_dim", "value_dim")}
        fields |= dict(zip(("betas_at", "channels_at", "gates_at"), np.cumsum(self.shape.rows)))
        return structs.build(delta_net.DeltaNet, fields | self.vectors)

    def _by_part(self, rows: np.ndarray) -> np.ndarray:
        """From all queries, all keys and all values, to each key head's own."""
        size, parts, rest = self.spec.sizes["key_dim"], self.shape.parts, rows.shape[1:]
        *keys, values = np.split(rows, [parts * size, 2 * parts * size])
        keys = [padded(each.reshape(parts, size, *rest), LANES, 1) for each in keys]
        return np.concatenate([*keys, self._pad_values(values).reshape(parts, -1, *rest)], 1).reshape(-1, *rest)

    def _pad_values(self, rows: np.ndarray) -> np.ndarray:
        if self.value_dim == (size := self.spec.sizes["value_dim"]):
            return rows
        return padded(rows.reshape(-1, size, *rows.shape[1:]), BLOCK, 1).reshape(-1, *rows.shape[1:])


MIXER = DeltaNet
