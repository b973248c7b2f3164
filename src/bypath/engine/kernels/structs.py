"""What the kernels see of a model and of a step. Widths are padded to whole blocks, with zeros, unless marked true."""

from numba import float32, int64

from bypath.engine.kernels.memory import BytePointer, FloatPointer, IntPointer, Struct

SPAN = 4  # consecutive tokens of one sequence that attend together
SLICES = 8  # that a token's chosen neurons are cut into, for threads to share

Matrix = Struct("Matrix", kind=int64, weights=BytePointer, tiles=int64, tile_bytes=int64, columns=int64)

RowTable = Struct(
    "RowTable", kind=int64, weights=BytePointer, count=int64, row_bytes=int64, blocks=int64, block_bytes=int64
)

Layer = Struct(
    "Layer",
    qkv=Matrix,
    output=Matrix,
    gate_up=Matrix,  # the shared part, then each expert or the pool; a tile holds 8 gate rows and their 8 up rows
    down=Matrix,  # likewise
    input_gain=FloatPointer,
    ffn_gain=FloatPointer,
    query_gain=FloatPointer,
    key_gain=FloatPointer,
    qkv_bias=FloatPointer,
    output_bias=FloatPointer,
    router=FloatPointer,
    routed=int64,
    dropped=int64,
    bypass=RowTable,
    bypass_bias=FloatPointer,
    pool=RowTable,
    correction=RowTable,
    chosen=int64,
    first_chosen=int64,  # where this layer starts in a sequence's neurons
    first_sum=int64,  # and in its sums
    threshold=float32,
)

Sequence = Struct(
    "Sequence",
    cache=BytePointer,  # [layer, kv_head, keys | values], each with room for `capacity` slots
    capacity=int64,
    lengths=IntPointer,  # [layer] the slots in use
    scores=FloatPointer,  # [position, layer] the depth routers'
    experts=IntPointer,  # the plan
    weights=FloatPointer,
    prompt_length=int64,  # from here on, a converted model's plan
    sums=FloatPointer,
    neurons=IntPointer,
    offsets=FloatPointer,  # [layer, width]
)

Token = Struct("Token", id=int64, position=int64, sequence=Sequence, predicts=int64, slot=int64, gate=float32)

# The shared part or one expert, with the tokens of this step that use it.
Part = Struct("Part", number=int64, count=int64, tokens=IntPointer, weights=FloatPointer, inner=BytePointer)

# One thread's own memory.
Scratch = Struct("Scratch", floats=FloatPointer, index=IntPointer, matrix=Matrix)

Step = Struct(
    "Step",
    # The model.
    layers=Layer,
    layer_count=int64,
    embedding=Matrix,
    head=Matrix,
    final_gain=FloatPointer,
    frequencies=FloatPointer,
    width=int64,
    true_width=int64,
    heads=int64,
    kv_heads=int64,
    head_dim=int64,  # each half is padded, so that rotation pairs whole vectors
    true_head_dim=int64,
    experts=int64,
    experts_per_plan=int64,
    cache_kind=int64,
    qk_norm=int64,
    biased=int64,
    raw_gate=int64,
    eps=float32,
    embedding_scale=float32,
    # The tokens, and a row for each in every buffer.
    tokens=Token,
    count=int64,
    hidden=FloatPointer,
    before=FloatPointer,  # `hidden` as it entered a routed block
    normed=FloatPointer,  # the input of a pool or a bypass
    partials=FloatPointer,  # [planned token, slice, width]
    settling=Sequence,  # the one whose plan a step with no tokens completes
    qkv=FloatPointer,
    rotations=FloatPointer,
    operands=BytePointer,
    operand_stride=int64,
    logits=FloatPointer,  # a row for each token that predicts
    # The layer under way.
    layer=int64,
    active=IntPointer,  # the tokens that run it
    active_count=int64,
    skipped=IntPointer,  # the other tokens
    planned=IntPointer,  # the active tokens that use a plan's neurons
    planned_count=int64,
    spans=IntPointer,  # where in `active` each span starts
    span_count=int64,
    parts=Part,
    part_count=int64,
    part_of=IntPointer,
    part_tokens=IntPointer,
    part_weights=FloatPointer,
    inner=BytePointer,
    counting=IntPointer,  # 0, 1, 2, ...
    # The threads.
    threads=int64,
    scratch=Scratch,
    board=IntPointer,
)
