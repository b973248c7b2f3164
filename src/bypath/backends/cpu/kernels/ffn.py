"""SwiGLUs over groups of tokens. Tokens that chose the same expert share the read of its weights.

A layer's groups come in a fixed order: the dense FFN, then the experts by index. They are added into the residual
stream in that order, so that neither batching nor the order in which experts arrive from disk can change a result.
"""

import math

from numba import float32

from bypath.backends.cpu.kernels.matmul import multiply
from bypath.backends.cpu.kernels.memory import Address, as_bytes, bytes_at, kernel
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.residual import add_to, dot
from bypath.backends.cpu.kernels.threads import call_job
from bypath.backends.cpu.kernels.vectors import Lanes, clipped, exp, load, store
from bypath.backends.cpu.sizes import BLOCK, LANES, STREAMED_BLOCKS, STREAMING_TOKENS

TILES_PER_BLOCK = BLOCK // LANES
GATE, UP, DOWN = range(3)


@kernel
def group_dense(step: Address, layer: Address) -> None:
    """Start the layer's list of groups."""
    step.group_count = step.groups_done = 0
    if layer.has_dense:
        group = _add_group(step, layer.dense, -1, 0)
        for index in range(step.active_count):
            number, weight = step.active[index], float32(1)
            if layer.has_dense_gate:
                score = dot(step.normed + number * step.width, layer.dense_gate, step.width)
                if step.has_adapters:
                    score += _gate_update(step, layer, number, step.scratch[0])
                weight /= float32(1) + math.exp(-score)
            _join(group, number, weight)


@kernel
def _gate_update(step: Address, layer: Address, number: int, scratch: Address) -> float:
    scratch.row, scratch.floats[0] = scratch.floats, 0
    call_job(step.jobs.update_router, step, number, layer.dense_gate_number, 0)
    return scratch.floats[0]


@kernel
def place_inner(step: Address) -> None:
    """Give each group its working memory."""
    inner = step.inner
    for index in range(step.group_count):
        group = step.groups[index]
        group.inner, inner = inner, inner + group.count * group.swiglu.operand_bytes


@kernel
def group_experts(step: Address, layer: Address) -> None:
    group_of = step.group_of  # first each expert's count of tokens, then the index of its group
    for expert in range(layer.experts):
        group_of[expert] = 0
    for index in range(step.active_count):
        for choice in range(layer.top_k):
            group_of[step.tokens[step.active[index]].experts[choice]] += 1

    members = step.active_count  # the dense FFN's come first
    for expert in range(layer.experts):
        count = group_of[expert]
        if count:
            group_of[expert] = step.group_count
            group = _add_group(step, layer.expert, layer.first_expert + expert, members)
            group.has_bias, group.bias = layer.expert_bias_size, layer.expert_biases + expert * layer.expert_bias_size
            if layer.has_expert_norms:
                group.inputs, group.outputs = step.expert_operands, step.expert_branch
            members += count
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        for choice in range(layer.top_k):
            expert = token.experts[choice]
            weight = token.expert_weights[choice] * layer.expert_scales[expert]
            _join(step.groups[group_of[expert]], step.active[index], weight)


@kernel
def _add_group(step: Address, swiglu: Address, expert: int, first_member: int) -> Address:
    group = step.groups[step.group_count]
    group.swiglu, group.expert, group.base = swiglu, expert, step.weights
    group.expanded = group.count = group.has_bias = 0
    group.inputs, group.outputs = (
        step.operands,
        step.branch if step.layers[step.layer].has_output_norms else step.hidden,
    )
    group.tokens, group.weights = step.group_tokens + first_member, step.group_weights + first_member
    group.first_member = first_member
    step.group_count += 1
    return group


@kernel
def _join(group: Address, token: int, weight: float) -> None:
    group.tokens[group.count], group.weights[group.count] = token, weight
    group.count, group.first_token = group.count + 1, group.tokens[0]


@kernel
def select_groups(step: Address, to_expand: bool) -> tuple[int, int]:
    """Select what can run now. Return the groups' inner blocks, and the sum of their tokens times their blocks.

    Any group in memory can be expanded. Only those before the first missing one can be contracted.
    """
    count = blocks = work = 0
    for index in range(step.groups_done, step.group_count):
        group = step.groups[index]
        if group.expert >= 0:
            if not step.expert_cache.addresses[group.expert]:
                if to_expand:
                    continue
                break
            group.base = bytes_at(step.expert_cache.addresses[group.expert])
        if not (to_expand and group.expanded):
            own_blocks, group.expanded, step.selection[count] = group.swiglu.down.columns // BLOCK, 1, index
            count, blocks, work = count + 1, blocks + own_blocks, work + group.count * own_blocks
    step.selection_count = count
    return blocks, work


@kernel
def activate(own: Address, gate: Lanes, up: Lanes) -> Lanes:
    gate, up = clipped(gate, -math.inf, own.limit), clipped(up, -own.limit, own.limit) + own.up_offset
    return gate / (exp(gate * (gate * gate * -own.cubic - own.slope)) + 1) * up


@kernel
def expand(step: Address, first: int, last: int, scratch: Address) -> None:
    """Inner blocks `first` to `last`, counted through the selected groups: gate, up, activation and quantising."""
    for index in range(step.selection_count):
        group = step.groups[step.selection[index]]
        blocks = group.swiglu.down.columns // BLOCK
        at_once, end = STREAMED_BLOCKS if group.count <= STREAMING_TOKENS else 1, min(last, blocks)
        for block in range(max(first, 0), end, at_once):
            _expand_blocks(step, group, block, min(block + at_once, end), scratch)
        first, last = first - blocks, last - blocks


@kernel
def _expand_blocks(step: Address, group: Address, first: int, last: int, scratch: Address) -> None:
    swiglu, size, inputs = group.swiglu, BLOCK * (last - first), (group.inputs, step.operand_stride, group.tokens)
    start, end = first * TILES_PER_BLOCK, last * TILES_PER_BLOCK
    for matrix, products in ((swiglu.gate, scratch.floats), (swiglu.up, scratch.floats + size)):
        multiply(
            matrix, group.base, start, end, inputs, (as_bytes(products), 8 * size, step.counting), group.count, False
        )
    if step.has_adapters:
        scratch.group = group
        call_job(step.jobs.expand_gates, step, first, last, scratch.thread)
    activation = step.layers[step.layer].activation
    for member in range(group.count):
        weight, operands = group.weights[member], group.inner + member * swiglu.operand_bytes
        for half in range(2 * (group.has_bias != 0)):
            add_to(
                scratch.floats + (2 * member + half) * size,
                group.bias + (half * swiglu.down.columns + first * BLOCK),
                size,
            )
        for block in range(first, last):
            gate = scratch.floats + (2 * member * size + (block - first) * BLOCK)
            low = activate(activation, load(gate), load(gate + size)) * weight
            high = activate(activation, load(gate + LANES), load(gate + (size + LANES))) * weight
            store_operand(swiglu.down.format, operands, block, low, high)


@kernel
def contract(step: Address, first: int, last: int, scratch: Address) -> None:
    """Tiles `first` to `last` of the selected groups' down projections, added into their outputs."""
    for index in range(step.selection_count):
        group = step.groups[step.selection[index]]
        inputs = (group.inner, group.swiglu.operand_bytes, step.counting)
        outputs = (as_bytes(group.outputs + first * LANES), 4 * step.width, group.tokens)
        multiply(group.swiglu.down, group.base, first, last, inputs, outputs, group.count, True)
        if step.has_adapters:
            scratch.group = group
            call_job(step.jobs.expand_down, step, first, last, scratch.thread)
        for member in range(group.count if group.has_bias else 0):
            row, bias = group.outputs + group.tokens[member] * step.width, group.bias + 2 * group.swiglu.down.columns
            for at in range(first * LANES, last * LANES, LANES):
                store(row + at, load(row + at) + load(bias + at) * group.weights[member])
