"""What the kernels see of a model and of a step. Widths are padded to whole blocks, with zeros, unless marked true.

A field that is not filled in is 0, and a layer's flags say which of its pointers may be followed.
"""

from numba import float32, int64

from bypath.backends.cpu.kernels.memory import BytePointer, FloatPointer, IntPointer, Struct

SPAN = 4  # consecutive tokens of one sequence that attend together
SLICES = 8  # that a token's chosen neurons are cut into, for threads to share
OTHER_GROUPS = 2  # beside its experts, a token may run a layer's dense FFN and its pool
START, RESUME, MAKE_OFFSETS = range(3)  # what a call of the step should do

# The addresses of a weight format's routines; see matmul.py.
Format = Struct(
    "Format",
    **dict.fromkeys(("multiply", "read_row", "row_dot", "add_row"), int64),
    **dict.fromkeys(("zero_point", "wide_sums", "rotated"), int64),
)

# An offset counts from the start of the packed model or, for an expert's matrices, from its slot in the expert cache.
Matrix = Struct("Matrix", format=Format, offset=int64, tiles=int64, tile_bytes=int64, columns=int64)
RowTable = Struct("RowTable", format=Format, offset=int64, count=int64, row_bytes=int64, blocks=int64)

# A tile of `gate_up` holds 8 gate rows and their 8 up rows.
Swiglu = Struct("Swiglu", gate_up=Matrix, down=Matrix, operand_bytes=int64)

Pool = Struct(
    "Pool",
    whole=Swiglu,  # for prompts
    rows=RowTable,  # the same neurons, each as its gate, up and down rows
    correction=RowTable,
    chosen=int64,
    first_chosen=int64,  # where this layer starts in a sequence's neurons
    first_sum=int64,  # and in its sums
)

Layer = Struct(
    "Layer",
    qkv=Matrix,
    output=Matrix,
    input_gain=FloatPointer,
    ffn_gain=FloatPointer,
    ffn_reader=Matrix,  # only its format, which all the matrices that read the FFN's input have
    qk_gain=FloatPointer,  # [query and key heads, head_dim]
    qkv_bias=FloatPointer,
    output_bias=FloatPointer,
    routed=int64,
    depth_router=FloatPointer,
    threshold=float32,
    dropped=int64,
    bypass=RowTable,
    bypass_bias=FloatPointer,
    # Each kind of FFN fills in its own.
    has_dense=int64,
    dense=Swiglu,
    has_dense_gate=int64,
    dense_gate=FloatPointer,
    experts=int64,
    top_k=int64,
    expert=Swiglu,  # all have one shape
    first_expert=int64,  # where this layer starts in the expert cache's tables
    has_router=int64,  # each token chooses; without one, the sequence's plan does
    router=Matrix,
    router_bias=FloatPointer,  # on the ranking only
    router_index=int64,  # among the layers that have one
    has_pool=int64,
    pool=Pool,
)

Sequence = Struct(
    "Sequence",
    cache=BytePointer,  # [layer, kv_head, keys | values], each with room for `capacity` slots
    capacity=int64,
    kv_lengths=IntPointer,  # [layer] the slots in use
    overflowed=int64,  # a key or a value did not fit the cache's numbers
    prompt_length=int64,
    depth_scores=FloatPointer,  # [position, layer]
    # A plan of experts for the whole sequence.
    experts=IntPointer,
    expert_weights=FloatPointer,
    # Token-routed experts.
    choices=IntPointer,  # [position, router, top_k]
    choice_weights=FloatPointer,
    stickiness=float32,
    plan_size=int64,
    plan=IntPointer,  # [router, expert] 1 for a member
    plan_worth=FloatPointer,  # [router, expert]
    plan_clock=IntPointer,  # [router] how many positions the plan has taken in
    # Neuron pools.
    sums=FloatPointer,
    neurons=IntPointer,
    offsets=FloatPointer,  # [layer, width]
)

Token = Struct(
    "Token",
    id=int64,
    position=int64,
    sequence=Sequence,
    predicts=int64,
    # In the layer under way.
    slot=int64,
    gate=float32,
    experts=IntPointer,
    expert_weights=FloatPointer,
)

# One SwiGLU of the layer under way, with the tokens that run it: the dense FFN, an expert, or a whole pool.
Group = Struct(
    "Group",
    swiglu=Swiglu,
    expert=int64,  # its index in the expert cache's tables, or -1
    base=BytePointer,  # what its matrices' offsets count from
    is_pool=int64,
    expanded=int64,  # `inner` has been computed
    count=int64,
    first_token=int64,
    tokens=IntPointer,
    weights=FloatPointer,
    inner=BytePointer,  # an operand row for each token
)

# What the expert cache evicts by. Each fades with every token that passes the expert's layer; see routing.py.
ExpertUse = Struct("ExpertUse", uses=float32, recent_uses=float32, planned=float32)

# One thread's own memory.
Scratch = Struct("Scratch", floats=FloatPointer, index=IntPointer)

# The addresses of the functions in jobs.py.
Jobs = Struct(
    "Jobs",
    **dict.fromkeys(("embed", "normalise", "project", "rotate", "attend", "expand", "contract", "bypass"), int64),
    **dict.fromkeys(("score_experts", "stick", "group_experts"), int64),
    **dict.fromkeys(("group_pool", "run_neurons", "add_neurons", "make_offsets"), int64),
)

Step = Struct(
    "Step",
    command=int64,
    jobs=Jobs,
    # The model.
    weights=BytePointer,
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
    cache_format=Format,
    cache_number_bytes=int64,
    qk_norm=int64,
    qk_norm_across_heads=int64,
    biased=int64,
    raw_gate=int64,
    router_count=int64,
    normalise_top_k=int64,
    eps=float32,
    embedding_scale=float32,
    # The expert cache.
    expert_addresses=IntPointer,  # 0 for an expert that is not in memory
    expert_use=ExpertUse,
    # The tokens, and a row for each in every buffer.
    tokens=Token,
    count=int64,
    hidden=FloatPointer,
    before=FloatPointer,  # `hidden` as it entered a routed block
    normed=FloatPointer,  # the input of a router, a pool or a bypass
    router_logits=FloatPointer,
    partials=FloatPointer,  # [planned token, slice, width]
    qkv=FloatPointer,
    rotations=FloatPointer,
    operands=BytePointer,
    operand_stride=int64,
    logits=FloatPointer,  # a row for each token that predicts
    overflowed=int64,  # some sequence has, at some time
    planning=Sequence,  # the one that MAKE_OFFSETS is for
    # The layer under way. A step that returns with `layer` below `layer_count` is waiting for experts.
    layer=int64,
    active=IntPointer,  # the tokens that run it
    active_count=int64,
    skipped=IntPointer,  # the other tokens
    planned=IntPointer,  # the active tokens that use a plan's neurons
    planned_count=int64,
    spans=IntPointer,  # where in `active` each span starts
    span_count=int64,
    groups=Group,
    group_count=int64,
    groups_done=int64,  # these have been added into `hidden`
    selection=IntPointer,  # the groups of the job under way
    selection_count=int64,
    group_of=IntPointer,  # [expert]
    group_tokens=IntPointer,
    group_weights=FloatPointer,
    inner=BytePointer,
    counting=IntPointer,  # 0, 1, 2, ...
    # The norm or the projection under way.
    norm_gain=FloatPointer,
    matrix=Matrix,
    product=FloatPointer,
    product_rows=IntPointer,
    product_adds=int64,
    # The threads.
    threads=int64,
    scratch=Scratch,
    board=IntPointer,
)
