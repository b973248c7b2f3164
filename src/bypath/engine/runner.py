"""Binds a packed model and its working memory to the native step, and runs steps."""

import mmap
from typing import Any, NamedTuple

import numpy as np

from bypath.engine.formats import BLOCK, F16, F32, LANES, ROW_BLOCK_BYTES, round_up
from bypath.engine.kernels import structs
from bypath.engine.kernels.entry import native_step
from bypath.engine.kernels.memory import Struct
from bypath.engine.kernels.threads import BOARD_SIZE
from bypath.engine.layout import LINE, Placed, PlacedRows
from bypath.engine.sequence import Sequence
from bypath.engine.store import PackedModel
from bypath.engine.workers import Workers

STEP_TOKENS = 128


class Chunk(NamedTuple):
    sequence: Sequence
    ids: list[int]
    predictions: int  # how many of the last ids get logits


class Runner:
    def __init__(self, model: PackedModel, thresholds: list[float], context: int, threads: int) -> None:
        self.model, self.threads, self.thresholds = model, threads, np.array(thresholds, np.float32)
        self._enter = native_step()
        self._arrays: list[np.ndarray] = []  # native code has only their addresses
        header, layout, shape = model.header, model.layout, model.header.shape
        self._tokens = self._zeros(STEP_TOKENS, structs.Token.dtype)
        self._logits = self._zeros(STEP_TOKENS * layout.head.tiles * LANES).reshape(STEP_TOKENS, -1)
        self._board = self._zeros(BOARD_SIZE, np.int64)

        inner = round_up(max(shape.shared_widths), BLOCK) + shape.experts_per_plan * round_up(shape.expert_width, BLOCK)
        inner += round_up(max(shape.pools), BLOCK)
        members = STEP_TOKENS * (2 + shape.experts_per_plan)
        queries = structs.SPAN * shape.heads // shape.kv_heads
        # An odd number of cache lines, so that rows do not compete for the same cache sets.
        operand_stride = 4 * max(layout.width, shape.heads * layout.head_dim) + LINE
        scratch = max(2 * BLOCK * STEP_TOKENS, queries * (layout.head_dim + 1 + round_up(context, LANES)) + LANES)
        counting = self._zeros(max(STEP_TOKENS, queries), np.int64)
        counting[:] = range(len(counting))
        step = {
            "layers": self._structs(
                structs.Layer, [self._layer(layer, value) for layer, value in enumerate(thresholds)]
            ),
            "layer_count": shape.layers,
            "embedding": self._matrices([layout.embedding]),
            "head": self._matrices([layout.head]),
            "final_gain": model.address + layout.final_gain,
            "frequencies": model.address + layout.frequencies,
            "width": layout.width,
            "true_width": shape.hidden,
            "head_dim": layout.head_dim,
            "true_head_dim": shape.head_dim,
            "cache_kind": F32 if header.kind == F32 else F16,
            **{name: getattr(shape, name) for name in ("heads", "kv_heads", "experts", "experts_per_plan")},
            **{name: getattr(header, name) for name in ("qk_norm", "biased", "raw_gate", "eps", "embedding_scale")},
            "tokens": self._tokens,
            "hidden": self._zeros(STEP_TOKENS * layout.width),
            "before": self._zeros(STEP_TOKENS * layout.width),
            "normed": self._zeros(STEP_TOKENS * layout.width),
            "partials": self._zeros(STEP_TOKENS * structs.SLICES * layout.width),
            "qkv": self._zeros(STEP_TOKENS * layout.qkv_width),
            "rotations": self._zeros(STEP_TOKENS * layout.head_dim),
            "operands": self._zeros(STEP_TOKENS * operand_stride, np.uint8),
            "operand_stride": operand_stride,
            "logits": self._logits,
            **{name: self._zeros(STEP_TOKENS, np.int64) for name in ("active", "skipped", "planned")},
            "spans": self._zeros(STEP_TOKENS + 1, np.int64),
            "parts": self._zeros(2 + shape.experts, structs.Part.dtype),
            "part_of": self._zeros(2 + shape.experts, np.int64),
            "part_tokens": self._zeros(members, np.int64),
            "part_weights": self._zeros(members),
            "inner": self._zeros(STEP_TOKENS * inner),
            "counting": counting,
            "threads": threads,
            "scratch": self._structs(structs.Scratch, [self._scratch(scratch, queries) for _ in range(threads)]),
            "board": self._board,
        }
        self._step = self._structs(structs.Step, [step])
        self._address, self._count = self._step.ctypes.data, self._step["count"]
        self._workers: Workers | None = None

    def run(self, chunks: list[Chunk]) -> np.ndarray:
        """Feed each chunk to its sequence. Return the logits asked for, in order; the next step overwrites them."""
        tokens, predictions = [], 0
        for sequence, ids, wanted in chunks:
            if sequence.fed + len(ids) > sequence.capacity:
                raise RuntimeError("A sequence has outgrown its cache.")
            if sequence.fed == sequence.pause:
                self._settle(sequence)
            quiet = len(ids) - wanted
            tokens += [(token, sequence.fed + at, sequence.address, at >= quiet, 0, 0) for at, token in enumerate(ids)]
            sequence.fed += len(ids)
            predictions += wanted
        self._tokens[: len(tokens)] = tokens
        self._lead(len(tokens))
        return self._logits[:predictions, : self.model.header.shape.vocab]

    def forget_threads(self) -> None:
        """For the child of a fork, which has none of them, and may have caught them halfway through a job."""
        self._workers = None
        self._board[:] = 0

    def _settle(self, sequence: Sequence) -> None:
        sequence.choose_neurons(self.model)
        self._step["settling"] = sequence.address
        self._lead(0)

    def _lead(self, tokens: int) -> None:
        self._count[0] = tokens
        self._awake_workers().wake()
        self._enter(self._address, 0)

    def _awake_workers(self) -> Workers:
        if self._workers is None:
            enter, arrays, address = self._enter, self._arrays, self._address
            # The default argument keeps the memory alive for a thread that outlives this runner.
            self._workers = Workers(self.threads - 1, lambda thread, memory=arrays: enter(address, thread))  # type: ignore[misc]
        return self._workers

    def _layer(self, layer: int, threshold: float) -> dict[str, Any]:
        placed = self.model.layout.layers[layer]
        return {name: self.model.address + offset for name, offset in placed.vectors.items()} | {
            "qkv": self._matrices([placed.qkv]),
            "output": self._matrices([placed.output]),
            "gate_up": self._matrices([gate_up for gate_up, _ in placed.ffns]),
            "down": self._matrices([down for _, down in placed.ffns]),
            "routed": self.model.header.shape.routed[layer],
            "dropped": self.model.header.shape.dropped[layer],
            **{name: self._row_table(getattr(placed, name)) for name in ("bypass", "pool", "correction")},
            "chosen": placed.chosen.stop - placed.chosen.start,
            "first_chosen": placed.chosen.start,
            "first_sum": placed.sums.start,
            "threshold": threshold,
        }

    def _row_table(self, rows: PlacedRows) -> np.ndarray:
        table = {"kind": rows.kind, "weights": self.model.address + rows.offset, "count": rows.items}
        table |= {"row_bytes": rows.row_bytes, "block_bytes": ROW_BLOCK_BYTES[rows.kind]}
        return self._structs(structs.RowTable, [table | {"blocks": self.model.layout.width // BLOCK}])

    def _scratch(self, floats: int, queries: int) -> dict[str, Any]:
        matrix = self._zeros(1, structs.Matrix.dtype)
        return {"floats": self._zeros(floats), "index": self._zeros(queries, np.int64), "matrix": matrix}

    def _matrices(self, matrices: list[Placed]) -> np.ndarray:
        rows = [
            (each.kind, self.model.address + each.offset, each.tiles, each.tile_bytes, each.columns)
            for each in matrices
        ]
        self._arrays.append(np.array(rows, structs.Matrix.dtype))
        return self._arrays[-1]

    def _structs(self, struct: Struct, rows: list[dict[str, Any]]) -> np.ndarray:
        array = self._zeros(len(rows), struct.dtype)
        for index, row in enumerate(rows):
            for name, value in row.items():
                array[name][index] = value.ctypes.data if isinstance(value, np.ndarray) else value
        return array

    def _zeros(self, count: int, dtype: Any = np.float32) -> np.ndarray:
        """On pages of their own: aligned, shared with no other thread's data, and resident only once touched."""
        memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
        self._arrays.append(np.frombuffer(memory, dtype, count))
        return self._arrays[-1]
