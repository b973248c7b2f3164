"""Every tensor that a spec implies, under the names of the torch model's state. A test holds the two together."""

from collections import defaultdict
from typing import NamedTuple

from bypath.spec import QUANTILES, AttentionSpec, FfnSpec, LayerSpec, ModelSpec, RecurrentSpec

EMBEDDING, HEAD, VOTES = "model.embed_tokens.weight", "lm_head.weight", "model.planner.votes"
LAYER_EMBEDDING, LAYER_MAP = "model.layer_inputs.table.weight", "model.layer_inputs.from_embedding.weight"
LAYER_NORM = "model.layer_inputs.norm.weight"
LOOKED_UP = ("embedding", "layer_embedding")  # the roles of tables, of which a token reads one row
PROJECTIONS = {"gate_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}  # a SwiGLU's, with their roles


class TensorSpec(NamedTuple):
    shape: list[int]
    # Of a matrix that may be quantised. In a layer, those of one role read the same input.
    role: str | None = None
    is_bank: bool = False  # its first axis counts experts
    is_exact: bool = False  # it stays in float32, since its rounding would change what a router chooses


Tensors = dict[str, TensorSpec]


def model_tensors(spec: ModelSpec) -> Tensors:
    """A layer's roles start with its index, as in "3.down". A tied pair is one tensor, whose role is "head"."""
    table = [spec.vocab, spec.hidden]
    found = {EMBEDDING: TensorSpec(table, "head" if spec.tied else "embedding")}
    found |= {} if spec.tied else {HEAD: TensorSpec(table, "head")}
    found |= _under("model.planner", _planner(spec))
    if size := len(spec.layers) * spec.layer_input_size:
        found[LAYER_EMBEDDING] = TensorSpec([spec.vocab, size], "layer_embedding")
        found |= {LAYER_MAP: TensorSpec([size, spec.hidden]), LAYER_NORM: TensorSpec([spec.layer_input_size])}
    for index, layer in enumerate(spec.layers):
        for name, tensor in layer_tensors(layer, spec).items():
            found[f"model.layers.{index}.{name}"] = tensor._replace(role=tensor.role and f"{index}.{tensor.role}")
    found["model.norm.weight"] = TensorSpec([spec.hidden])
    matrices = {name: tensor.shape for name, tensor in found.items() if tensor.role and spec.whole_experts}
    return found | {
        differences_name(name): TensorSpec([spec.whole_experts, *shape], is_bank=True)
        for name, shape in matrices.items()
    }


def layer_tensors(layer: LayerSpec, spec: ModelSpec) -> Tensors:
    hidden, found = spec.hidden, Tensors()
    if layer.routed:
        found |= {"router.weight": TensorSpec([1, hidden]), "router.threshold": _exact()}
        found |= {"router.quantiles": _exact(QUANTILES)} if spec.depth_tracking else {}
    if layer.bypass_rank:
        found |= _under("bypass", _low_rank(layer.bypass_rank, hidden) | {"bias": TensorSpec([hidden])})
    if layer.dropped:
        return found
    found |= dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), TensorSpec([hidden]))
    mixer = layer.mixer
    found |= _under(mixer.name, _attention(mixer, hidden) if isinstance(mixer, AttentionSpec) else _scan(mixer, hidden))
    for ffn in layer.ffns:
        found |= _under(ffn.name, _pool(ffn, hidden) if ffn.kind == "neuron_pool" else _swiglu(ffn, spec))
    if layer.output_norms:
        found |= dict.fromkeys(("mixer_output_norm.weight", "ffn_output_norm.weight"), TensorSpec([hidden]))
    if size := layer.input_size:
        found |= _linear("layer_input.in_proj", size, hidden, "layer_in", False)
        found |= _linear("layer_input.out_proj", hidden, size, "layer_out", False)
        found["layer_input.norm.weight"] = TensorSpec([hidden])
    return found | ({"output_scale": TensorSpec([1])} if layer.scaled else {})


def matrix_roles(tensors: Tensors) -> dict[str, list[str]]:
    """From each role to the names of its matrices."""
    roles = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.role:
            roles[tensor.role].append(name)
    return dict(roles)


def differences_name(name: str) -> str:
    """The bank that holds each whole expert's difference from the matrix `name`."""
    return "model.expert_embeddings.differences" if name == EMBEDDING else name.removesuffix("weight") + "differences"


def _attention(mixer: AttentionSpec, hidden: int) -> Tensors:
    queries, keys, found = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim, Tensors()
    for name, rows in mixer.projections.items():
        found |= _linear(name, rows, hidden, "mixer_in", mixer.qkv_bias)
    found |= _linear("o_proj", hidden, queries, "mixer_out", mixer.output_bias)
    for name, rows in (("q", queries), ("k", keys)) if mixer.qk_norm else ():
        if f"{name}_proj" in mixer.projections:
            found[f"{name}_norm.weight"] = TensorSpec([rows if mixer.qk_norm == "token" else mixer.head_dim])
    return found | ({"sinks": TensorSpec([mixer.heads])} if mixer.sinks else {})


def _scan(mixer: RecurrentSpec, hidden: int) -> Tensors:
    found = Tensors()
    for name, rows in mixer.projections.items():
        found |= _linear(name, rows, hidden, "mixer_in", mixer.bias)
    found |= _linear("out_proj", hidden, mixer.outputs, "mixer_out", mixer.bias)
    return found | {name: TensorSpec(list(shape)) for name, shape in mixer.tensors.items()}


def _swiglu(ffn: FfnSpec, spec: ModelSpec) -> Tensors:
    is_bank, found = ffn.kind != "dense", Tensors()
    for name, role in PROJECTIONS.items():
        shape = [spec.hidden, ffn.width] if role == "down" else [ffn.width, spec.hidden]
        found[name if is_bank else f"{name}.weight"] = TensorSpec([ffn.experts] * is_bank + shape, role, is_bank)
        found |= {name.replace("proj", "bias"): TensorSpec([ffn.experts, shape[0]])} if ffn.bias else {}
    if ffn.router:
        found["router.weight"] = TensorSpec([ffn.experts, spec.hidden], is_exact=is_bank)
        found |= {"router.balance_bias": _exact(ffn.experts)} if ffn.router.has_bias else {}
        found |= {"router.bias": _exact(ffn.experts)} if ffn.router.logit_bias else {}
    if ffn.own_norms:
        found["output_norm.weight"] = TensorSpec([spec.hidden])
    if ffn.norms_its_input:
        found |= {"input_norm.weight": TensorSpec([spec.hidden]), "router.gain": _exact(spec.hidden)}
        found["expert_scales"] = TensorSpec([ffn.experts])
    return found


def _pool(ffn: FfnSpec, hidden: int) -> Tensors:
    found = dict.fromkeys(PROJECTIONS, TensorSpec([ffn.experts, hidden])) | {"gain": TensorSpec([ffn.experts])}
    found |= {"prior": _exact(2, ffn.experts), "input_prior": _exact(hidden), "worth": _exact(ffn.experts)}
    return found | (_under("correction", _low_rank(ffn.correction_rank, hidden)) if ffn.correction_rank else {})


def _planner(spec: ModelSpec) -> Tensors:
    if not (experts := spec.planned_experts):
        return {}
    if spec.planner == "clusters":
        return {"votes": _exact(spec.vocab, experts)}
    found = {"weight": TensorSpec([experts, spec.hidden]), "norm.weight": TensorSpec([spec.hidden])}
    return found | ({"balance_bias": _exact(experts)} if spec.planner_has_bias else {})


def _linear(name: str, rows: int, columns: int, role: str, bias: bool) -> Tensors:
    return {f"{name}.weight": TensorSpec([rows, columns], role)} | (
        {f"{name}.bias": TensorSpec([rows])} if bias else {}
    )


def _low_rank(rank: int, hidden: int) -> Tensors:
    return dict.fromkeys(("reads", "writes"), TensorSpec([rank, hidden]))


def _exact(*shape: int) -> TensorSpec:
    return TensorSpec(list(shape), is_exact=True)


def _under(module: str, tensors: Tensors) -> Tensors:
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}
