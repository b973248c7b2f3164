"""What the kernels see of a model and of a step. Widths are padded to whole blocks, with zeros, unless marked true.

A field that is not filled in is 0, and a layer's flags say which of its pointers may be followed.
"""

from numba import float32, int64

from bypath.backends.cpu.kernels.memory import BytePointer, FloatPointer, IntPointer, Struct

# The addresses of a weight format's routines; see matmul.py.
Format = Struct(
    "Format",
    **dict.fromkeys(("multiply", "read_row", "row_dot", "add_row", "lay_out"), int64),
    **dict.fromkeys(("operand_block_bytes", "zero_point", "wide_sums", "rotated"), int64),
)

# An offset counts from the start of the packed model or, for an expert's matrices, from its slot in the expert cache.
Matrix = Struct("Matrix", format=Format, offset=int64, tiles=int64, tile_bytes=int64, columns=int64, number=int64)
RowTable = Struct("RowTable", format=Format, offset=int64, count=int64, row_bytes=int64, blocks=int64)

Swiglu = Struct("Swiglu", gate=Matrix, up=Matrix, down=Matrix, operand_bytes=int64)

# Matrices that read the same input, which is in the form that `reader` asks for. Their rows follow one another.
Projection = Struct(
    "Projection",
    matrices=Matrix,
    count=int64,
    reader=Format,
    tiles=int64,
    columns=int64,
    has_bias=int64,
    bias=FloatPointer,
)

# A neuron gives g sigmoid(g (slope + cubic g g)) (u + up_offset), once g is cut at the limit and u at both signs of it.
Activation = Struct("Activation", **dict.fromkeys(("slope", "cubic", "limit", "up_offset"), float32))

Layer = Struct(
    "Layer",
    input_gain=FloatPointer,
    mixer_in=Projection,
    mix=int64,  # the address of the job that goes from `Step.projected` to the operand rows of `mixer_out`
    mixer=BytePointer,  # its own struct
    mixer_out=Projection,
    ffn_gain=FloatPointer,
    ffn_reader=Format,
    activation=Activation,
    # With these norms, the mixer and the FFNs write into `Step.branch`. See block_end.py.
    has_output_norms=int64,
    mixer_output_gain=FloatPointer,
    ffn_output_gain=FloatPointer,
    output_scale=FloatPointer,
    has_layer_input=int64,
    layer_input_in=Projection,
    layer_input_out=Projection,
    layer_input_gain=FloatPointer,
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
    dense_gate_number=int64,  # as a matrix has
    dense_output_gain=FloatPointer,
    experts=int64,
    top_k=int64,
    expert=Swiglu,  # all have one shape
    first_expert=int64,  # where this layer starts in the expert cache's tables
    expert_bias_size=int64,  # of one expert's: those of gate, up and down in turn
    expert_biases=FloatPointer,
    expert_scales=FloatPointer,  # on the weight that a token gives each
    has_expert_norms=int64,  # the experts then have their own operands and their own branch
    expert_input_gain=FloatPointer,
    expert_reader=Format,
    expert_output_gain=FloatPointer,
    has_router=int64,  # each token chooses; without one, the sequence's plan does
    router=Matrix,
    router_gain=FloatPointer,  # of the norm before it
    logit_bias=FloatPointer,
    is_sigmoid=int64,
    router_bias=FloatPointer,  # on the ranking only
    router_index=int64,  # among the layers that have one
    normalise_top_k=int64,
)

# What an adapter adds to one matrix, or to each expert's. With a rank of 0, nothing. See adapters.py.
Update = Struct(
    "Update",
    rank=int64,
    columns=int64,
    tiles=int64,
    is_float=int64,  # otherwise both halves are bytes
    lora_a=BytePointer,  # [expert, rank / 4, columns / 16, 4, 16]
    lora_b=BytePointer,  # [expert, tile, rank, 16]
    scales=FloatPointer,  # [expert, rank]
)

Sequence = Struct(
    "Sequence",
    updates=Update,  # by `Matrix.number`
    states=IntPointer,  # [layer] the address of what its mixer keeps
    ran=IntPointer,  # [layer] how many tokens have run it
    prompt_length=int64,
    # How many tokens its recurrent states have taken in, before this step and after it. See recurrent.py.
    settled=int64,
    settles=int64,
    log_half=int64,  # that this step writes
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
)

Token = Struct(
    "Token",
    id=int64,
    position=int64,
    sequence=Sequence,
    predicts=int64,
    snapshot=int64,  # the address of the one to take after it, or 0
    # In the layer under way.
    slot=int64,  # how many tokens of its sequence ran the layer before it
    gate=float32,
    experts=IntPointer,
    expert_weights=FloatPointer,
)

# One SwiGLU of the layer under way, with the tokens that run it: the dense FFN, or an expert.
Group = Struct(
    "Group",
    swiglu=Swiglu,
    expert=int64,  # its index in the expert cache's tables, or -1
    base=BytePointer,  # what its matrices' offsets count from
    expanded=int64,  # `inner` has been computed
    count=int64,
    first_token=int64,
    first_member=int64,  # where its tokens start in `Step.group_tokens`
    tokens=IntPointer,
    weights=FloatPointer,
    inputs=BytePointer,  # the operand rows that it reads
    inner=BytePointer,  # an operand row for each token
    outputs=FloatPointer,  # the rows that it adds to
    has_bias=int64,
    bias=FloatPointer,
)

# What the expert cache evicts by. Each fades with every token that passes the expert's layer; see routing.py.
ExpertUse = Struct("ExpertUse", uses=float32, recent_uses=float32, planned=float32)

# Slots of one size, of which the first `touched` have been used.
Pool = Struct("Pool", first=int64, usable=int64, touched=int64)
# See packed.Read. With no `tiles_at_once` there is no matrix.
Read = Struct("Read", descriptor=int64, offset=int64, size=int64, stride=int64, matrix=Matrix, tiles_at_once=int64)
# The experts of one layer.
Bank = Struct("Bank", pool=Pool, first=int64, layer=int64, reads=Read, read_count=int64, read_bytes=int64)
# The record of reading an expert, and of the first token in the step that wanted it.
Load = Struct("Load", expert=int64, token=int64, bytes=int64)

Slot = Struct(
    "Slot",
    address=int64,
    expert=int64,  # that is in it or on its way, or -1
    bank=Bank,
    member=int64,  # the expert's index in its bank
    load=Load,
    unclaimed=IntPointer,  # how many of its reads no reader has begun
    unfinished=IntPointer,  # and how many have not ended
    has_failed=int64,
    wanted_at=int64,  # the cache's clock when it was last wanted, and its place in `wanted` then
    rank=int64,
    is_guess=int64,
)

ExpertCache = Struct(
    "ExpertCache",
    # By expert, counted through all layers.
    addresses=IntPointer,  # 0 for one that cannot run yet
    slot_of=IntPointer,  # -1 for one that has none
    bank_of=IntPointer,
    use=ExpertUse,
    slots=Slot,
    banks=Bank,
    layers=int64,
    # The experts that the layer under way needs, then those guessed for the next; and the token that asks for each.
    wanted=IntPointer,
    askers=IntPointer,
    needed_count=int64,
    guesses=IntPointer,
    guessers=IntPointer,
    guess_count=int64,
    clock=int64,
    # Tallies that fade with each layer.
    misses=float32,
    read_guesses=float32,
    right_guesses=float32,
    # The slots that are being filled, the most urgent first.
    queue=IntPointer,
    queue_length=int64,
    shared_length=IntPointer,  # the same, for the readers
    readers=int64,
    pipe_in=int64,  # the two ends of the pipe that wakes them
    pipe_out=int64,
    wake_bytes=BytePointer,  # to write into it
    is_closed=IntPointer,
    pread=int64,
    # For Python.
    loads=Load,
    load_count=int64,
    failed_expert=int64,
)

# The token that a thread is taking through a recurrent layer. One that is only replayed has no operand row.
Visit = Struct("Visit", state=FloatPointer, inputs=FloatPointer, has_operand=int64, operand=BytePointer)
# One thread's own memory.
Scratch = Struct(
    "Scratch",
    floats=FloatPointer,
    index=IntPointer,
    visit=Visit,
    thread=int64,
    # For the jobs of adapters.py that it calls.
    group=Group,
    row=FloatPointer,
)

# The addresses of the functions in jobs.py, block_end.py and adapters.py.
Jobs = Struct(
    "Jobs",
    **dict.fromkeys(("embed", "normalise", "project", "expand", "contract", "bypass", "share_router"), int64),
    **dict.fromkeys(
        ("score_experts", "stick", "group_experts", "fetch_experts", "guess_experts", "list_guesses"), int64
    ),
    **dict.fromkeys(("add_mixer", "add_ffns", "cap_logits", "start_layer_inputs"), int64),
    **dict.fromkeys(("run_layer_input", "copy_operands", "mix_layer_inputs", "gate_input", "add_layer_input"), int64),
    **dict.fromkeys(("shrink_projection", "expand_projection", "start_groups", "shrink_groups"), int64),
    **dict.fromkeys(("expand_gates", "expand_down", "update_router"), int64),
)

Step = Struct(
    "Step",
    resumes=int64,  # it returned to Python before its end, and goes on from there
    is_waiting=int64,  # it did so within a layer, for experts
    number=int64,  # of the steps so far
    jobs=Jobs,
    # The model.
    weights=BytePointer,
    layers=Layer,
    layer_count=int64,
    last_keeping_layer=int64,  # past its mixer nothing is kept of a token, so only those that predict go on
    embeds=int64,  # otherwise Python has filled in `hidden`
    embedding=Matrix,
    head=Projection,
    final_gain=FloatPointer,
    logit_cap=float32,
    layer_input_size=int64,
    true_layer_input_size=int64,
    layer_input_map=Projection,
    layer_input_gain=FloatPointer,
    width=int64,
    true_width=int64,
    raw_gate=int64,
    router_count=int64,
    eps=float32,
    embedding_scale=float32,
    expert_cache=ExpertCache,
    # The tokens, and a row for each in every buffer.
    tokens=Token,
    count=int64,
    hidden=FloatPointer,
    before=FloatPointer,  # `hidden` as it entered a routed block
    normed=FloatPointer,  # the input of a router or a bypass
    router_logits=FloatPointer,
    guessed=IntPointer,  # the experts that the next layer may choose
    projected=FloatPointer,  # by `mixer_in`, whose rows set the stride
    operands=BytePointer,
    expert_operands=BytePointer,
    operand_stride=int64,
    branch=FloatPointer,
    expert_branch=FloatPointer,
    layer_inputs=FloatPointer,  # [layer, size] for each token. Python puts the table's rows there
    logits=FloatPointer,  # a row for each token that predicts
    # The layer under way. A step that returns with `layer` below `layer_count` must be resumed.
    layer=int64,
    active=IntPointer,  # the tokens that run it
    active_count=int64,
    guessing_count=int64,  # the first of them ask the next layer's router too
    asked=Layer,  # whose router the threads share
    skipped=IntPointer,  # the other tokens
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
    norm_reader=Format,
    norm_operands=BytePointer,
    projection=Projection,
    product=FloatPointer,
    product_rows=IntPointer,
    product_adds=int64,
    # Adapters.
    has_adapters=int64,  # some token of this step has one
    most_rank=int64,
    ranks=FloatPointer,  # `most_rank` for each token and matrix of the product under way
    shrinks_downs=int64,
    # The threads.
    threads=int64,
    scratch=Scratch,
    board=IntPointer,
)
