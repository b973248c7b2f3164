"""The working memory of a step. It is reserved for the longest step, and only what a step reaches becomes memory."""

import math
from typing import Any

import numpy as np

from bypath.backends.cpu.kernels import structs
from bypath.backends.cpu.kernels.threads import BOARD_SIZE
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.native import lazy_zeros, release
from bypath.backends.cpu.placement import operand_bytes
from bypath.backends.cpu.sequence import cache_cost
from bypath.backends.cpu.sizes import BLOCK, LANES, STREAMED_BLOCKS, STREAMING_TOKENS, round_up

PYTHON_TOKEN_BYTES = 2000  # for a token's numbers in Python's lists, and its rotations


class Workspace:
    def __init__(self, layout: Layout, tokens: int, predictions: int, threads: int) -> None:
        experts, rows = _most(layout, "experts"), _token_rows(layout)
        self.rows = {name: lazy_zeros((tokens + 1, *shape), dtype) for name, (shape, dtype) in rows.items()}
        self.rows["logits"] = lazy_zeros((predictions, layout.head.tiles * LANES))
        self.board = lazy_zeros(BOARD_SIZE, np.int64)
        needs = [mixer.scratch_size() for mixer in layout.mixers.values()]
        products = 2 * BLOCK * max(tokens, STREAMING_TOKENS * STREAMED_BLOCKS)
        floats = max(products, experts, *(floats for floats, _ in needs))
        floats = max(floats, *(matrix.columns for matrix in layout.adaptable))
        indices = max([tokens, experts, *(indices for _, indices in needs)])
        self.fields: dict[str, Any] = self.rows | {
            "groups": lazy_zeros(1 + experts, structs.Group.dtype),  # a dense FFN may stand beside the experts
            **{name: lazy_zeros(1 + experts, np.int64) for name in ("selection", "group_of")},
            **{"operand_stride": self.rows["operands"].shape[1], "counting": np.arange(indices, dtype=np.int64)},
            "scratch": [_scratch(floats, indices) | {"thread": thread} for thread in range(threads)],
            **{"board": self.board, "threads": threads, "most_rank": layout.adapters.rank},
        }

    def release(self) -> None:
        """Give back what the steps so far have touched."""
        for rows in self.rows.values():
            release(rows)


def _scratch(floats: int, indices: int) -> dict[str, np.ndarray]:
    """On pages of their own, so that no two threads write to one cache line."""
    visit = lazy_zeros(1, structs.Visit.dtype)
    return {"floats": lazy_zeros(floats), "index": lazy_zeros(indices, np.int64), "visit": visit}


def step_costs(layout: Layout, threads: int) -> tuple[int, int]:
    """The bytes for each token of a step, and for each that predicts."""
    rows = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in _token_rows(layout).values())
    rows += cache_cost(layout).window_token_bytes  # a window lets none of a step's tokens go before its end
    return rows + threads * 8 * BLOCK + PYTHON_TOKEN_BYTES, 4 * layout.head.tiles * LANES


def _token_rows(layout: Layout) -> dict[str, tuple[list[int], Any]]:
    """By their fields in structs.Step: the shape of one token's part, and its type."""
    experts, top_k, mixers = _most(layout, "experts"), _most(layout, "top_k"), layout.mixers.values()
    layers, input_size = len(layout.layers), layout.layer_inputs.size if layout.layer_inputs else 0
    columns = max([layout.width, input_size, *(mixer.out.columns for mixer in mixers)])
    formats = {matrix.format for matrix in layout.all_matrices if ".router." not in matrix.name}
    operands, has_expert_norms = (
        max(operand_bytes(each, columns) for each in formats),
        _most(layout, "has_expert_norms"),
    )
    return {
        "tokens": ([], structs.Token.dtype),
        "hidden": ([layout.width], np.float32),
        "before": ([layout.width * bool(layout.spec.routed_layers)], np.float32),
        "normed": ([layout.width], np.float32),
        "router_logits": ([round_up(experts, LANES)], np.float32),
        "projected": ([max([layers * input_size, *(mixer.into.tiles * LANES for mixer in mixers)])], np.float32),
        "operands": ([operands], np.uint8),
        "expert_operands": ([operands * has_expert_norms], np.uint8),
        "branch": ([layout.width * _most(layout, "has_output_norms")], np.float32),
        "expert_branch": ([layout.width * has_expert_norms], np.float32),
        "layer_inputs": ([layers, input_size], np.float32),
        "inner": ([max(sum(ffn.operand_bytes for ffn in layer.ffns.values()) for layer in layout.layers)], np.uint8),
        **dict.fromkeys(("active", "skipped"), ([], np.int64)),
        **dict.fromkeys(("group_tokens", "guessed"), ([1 + top_k], np.int64)),
        "ranks": (
            [max(3 * (1 + top_k), *(len(mixer.into.matrices) for mixer in mixers)), layout.adapters.rank],
            np.float32,
        ),
        "group_weights": ([1 + top_k], np.float32),
    }


def _most(layout: Layout, field: str) -> int:
    return max(layer.fields().get(field, 0) for layer in layout.layers)
