"""The description of a model that the engine runs from, and what the model costs. It needs no torch.

A multiply and an add are two FLOPs. Only matrix products count: norms, rotations and softmax do not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bypath.errors import UsageError, check_integer, check_number
from bypath.rope import RopeSpec

PRIOR_TOKENS = 24  # a converted model plans as if this many tokens of its calibration text came with each prompt
QUANTISED_BLOCK = 32  # the columns that share a scale in a stored quantised matrix
# The levels of int4n, from Lloyd's algorithm on blocks of bell-shaped weights. Stored models depend on them.
UNEVEN_LEVELS = (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27)
QUANTILES = 129  # that a depth router keeps of its scores
# The stickiness rule; docs/experts.md explains it.
ALWAYS_RUN = 2  # a token's best experts, whatever the plan
BONUS_DEVIATIONS = 4.5  # a stickiness of 1 lifts the plan's experts by this many deviations of the token's logits
PLAN_DECAY = 0.98  # what a plan remembers of a token fades by this with each later one
SIGMOID_EPS = 1e-6  # joins the sum by which a sigmoid router normalises
KEY_EPS = 1e-6  # joins the squared length of a Gated DeltaNet's query or key
FFN_MODULES = {"dense": "mlp", "sequence_moe": "experts", "token_moe": "moe", "neuron_pool": "neurons"}


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    kind: ClassVar[str] = "attention"  # the name of its file in model/mixer/ and in backends/cpu/mixer/
    name: ClassVar[str] = "self_attn"  # of its module in a layer

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    qk_norm: str | None  # "head" norms each head's query and key, and "token" all of a token's heads together
    qkv_bias: bool
    output_bias: bool
    scale: float  # on the product of a query and a key
    window: int | None = None  # a query sees this many tokens, its own among them
    gated: bool = False  # each head's query is followed by a sigmoid gate on its output
    sinks: bool = False  # each head has a logit that joins its softmax, and has no value
    value_norm: bool = False  # with no gain
    values_from_keys: bool = False  # as they are before their norm and rotation
    kv_source: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    @property
    def projections(self) -> dict[str, int]:
        """The rows of each matrix that reads the layer's input."""
        own = () if self.kv_source is not None else ("k_proj",) if self.values_from_keys else ("k_proj", "v_proj")
        queries = (1 + self.gated) * self.heads * self.head_dim
        return {"q_proj": queries} | dict.fromkeys(own, self.kv_heads * self.head_dim)

    @property
    def output_head_dim(self) -> int:
        return self.head_dim

    def rows(self) -> int:
        """How many rows of the hidden size a token reads."""
        return sum(self.projections.values()) + self.heads * self.head_dim

    def flops(self, tokens: float) -> float:
        """For one sequence, beside the projections."""
        seen = min(tokens, self.window or tokens)
        return 2 * self.heads * self.head_dim * seen * (2 * tokens - seen + 1)


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """A mixer that scans the tokens in order, between `in_proj` and `out_proj`, with a state of fixed size."""

    name: ClassVar[str] = "mixer"

    kind: str
    inputs: int  # that the scan reads for a token
    outputs: int  # that it writes
    state_size: int  # in floats, which are 0 at the start
    bias: bool  # on both projections
    tensors: dict[str, list[int]]  # the shapes of the scan's own
    sizes: dict[str, int] = field(default_factory=dict)  # whatever else its kind must know
    in_parts: dict[str, int] = field(default_factory=dict)  # the rows of each matrix, if `in_proj` is several

    @property
    def projections(self) -> dict[str, int]:
        """In the order of their names, which a saved config keeps."""
        return dict(sorted(self.in_parts.items())) or {"in_proj": self.inputs}

    @property
    def output_head_dim(self) -> int:
        return self.sizes.get("value_dim", QUANTISED_BLOCK)

    def rows(self) -> int:
        return self.inputs + self.outputs

    def flops(self, tokens: float) -> float:
        return 2 * self.state_size * tokens


def delta_net_spec(key_heads: int, key_dim: int, value_heads: int, value_dim: int, taps: int) -> RecurrentSpec:
    """A Gated DeltaNet. Its state is the convolution's last inputs, and a matrix for each value head."""
    sizes = {"key_heads": key_heads, "key_dim": key_dim, "value_heads": value_heads, "value_dim": value_dim}
    for name, size in sizes.items():
        check_integer(f"A Gated DeltaNet's {name}", size, most=2**16)
    check_integer("The length of a Gated DeltaNet's convolution", taps, least=2, most=2**8)
    if value_heads % key_heads:
        raise UsageError("A Gated DeltaNet's value heads must be a multiple of its key heads.")
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    in_parts = {"in_proj_a": value_heads, "in_proj_b": value_heads, "in_proj_qkv": channels, "in_proj_z": values}
    tensors = {"conv1d.weight": [channels, 1, taps], "norm.weight": [value_dim]}
    return RecurrentSpec(
        kind="delta_net",
        inputs=sum(in_parts.values()),
        outputs=values,
        state_size=(taps - 1) * channels + key_dim * values,
        bias=False,
        tensors=tensors | {"A_log": [value_heads], "dt_bias": [value_heads]},
        sizes=sizes | {"taps": taps},
        in_parts=in_parts,
    )


@dataclass(frozen=True)
class ActivationSpec:
    """What a neuron makes of its gate g and its up u.

    "silu" and "gelu" multiply u by that function of g. "clamped" cuts g at `limit` and u at both signs of it, and gives
    g sigmoid(slope g) (u + 1).
    """

    kind: str = "silu"
    slope: float = 1.0
    limit: float = math.inf


@dataclass(frozen=True)
class RouterSpec:
    """It scores every token against each of an FFN's experts. For a dense FFN, that one score gates the output."""

    normalise_top_k: bool = False  # whether the weights of a token's experts sum to 1
    has_bias: bool = False  # on the ranking only
    logit_bias: bool = False
    sigmoid: bool = False  # each expert is scored alone, and not by a softmax
    scale: float = 1.0  # on the weights of a token's experts


@dataclass(frozen=True)
class FfnSpec:
    """One term of a layer's FFN: a token runs `top_k` of its `experts`, each a SwiGLU of `width` neurons.

    A dense FFN is one expert of one. The experts of a neuron pool are single neurons.
    """

    kind: str  # the name of its file in model/ffn/ and in backends/cpu/ffn/
    width: int
    experts: int = 1
    top_k: int = 1
    router: RouterSpec | None = None
    correction_rank: int | None = None  # of the linear map that, with an offset, stands in for the idle experts
    activation: ActivationSpec = ActivationSpec()
    bias: bool = False  # on each expert's three matrices
    # It norms its own output. Experts then also have their own gains for their input, for their router's, and for each
    # one's output.
    own_norms: bool = False

    @property
    def name(self) -> str:
        """Of its module in a layer."""
        return FFN_MODULES[self.kind]

    @property
    def norms_its_input(self) -> bool:
        return self.own_norms and self.kind == "token_moe"

    def rows(self, whole: bool = False) -> int:
        """How many rows of the hidden size a token reads. With `whole`, every expert runs and nothing stands in."""
        router_rows = self.experts if self.router else 0
        if whole:
            return 3 * self.width * self.experts + router_rows
        stand_in = 0 if self.correction_rank is None else 2 * self.correction_rank + 1
        return 3 * self.width * self.top_k + router_rows + stand_in


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | RecurrentSpec
    ffns: tuple[FfnSpec, ...]  # their outputs are summed
    routed: bool = False  # a depth router chooses the tokens that run it
    dropped: bool = False  # no token runs it
    bypass_rank: int = 0  # of the linear map that a token takes when it skips the layer
    output_norms: bool = False  # on what the mixer and the FFNs add to the residual stream
    scaled: bool = False  # the whole stream is multiplied by a number at the layer's end
    input_size: int = 0  # of the token's embedding for this layer alone, which a last small FFN gates and adds

    @property
    def kv_source(self) -> int | None:
        return self.mixer.kv_source if isinstance(self.mixer, AttentionSpec) else None

    @property
    def activation(self) -> ActivationSpec:
        return self.ffns[0].activation if self.ffns else ActivationSpec()

    def ffn(self, kind: str) -> FfnSpec | None:
        return next((ffn for ffn in self.ffns if ffn.kind == kind), None)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    context: int  # the most tokens in a sequence
    tied: bool  # the head is the embedding
    norm_eps: float
    embedding_scale: float
    depth_gate: str
    depth_tracking: bool  # whether depth routers keep the quantiles of their scores
    planner: str
    planner_has_bias: bool
    plan_prefix: int
    plan_reads: str
    whole_experts: int  # how many copies of every matrix there are for a plan to choose from; 0 if none
    expert_scale: float  # on the weights of a plan's experts
    logit_cap: float | None = None  # a tanh keeps the logits within this

    @property
    def layer_input_size(self) -> int:
        return self.layers[0].input_size

    @property
    def routed_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.routed]

    def ffns(self, kind: str) -> dict[int, FfnSpec]:
        """By the index of their layer."""
        return {index: ffn for index, layer in enumerate(self.layers) if (ffn := layer.ffn(kind))}

    def experts(self, kind: str) -> int:
        """The most that an FFN of this kind has; 0 if the model has none."""
        return max((ffn.experts for ffn in self.ffns(kind).values()), default=0)

    def top_k(self, kind: str) -> int:
        return max((ffn.top_k for ffn in self.ffns(kind).values()), default=0)

    @property
    def planned_experts(self) -> int:
        """How many a response's plan chooses from."""
        return self.whole_experts or self.experts("sequence_moe")

    @property
    def experts_per_plan(self) -> int:
        return 1 if self.whole_experts else self.top_k("sequence_moe")

    def plan_size(self, expert_slots: int | None) -> int:
        """How many of a layer's token-routed experts a plan holds: its part of the slots, or else half of them."""
        layers = len(self.ffns("token_moe"))
        return expert_slots // layers if expert_slots and layers else self.experts("token_moe") // 2

    def ffn_weights(self, layer: int, whole: bool = False) -> int:
        own = self.layers[layer]
        return self.hidden * (sum(ffn.rows(whole) for ffn in own.ffns) + 3 * own.input_size)

    def block_weights(self, layer: int, whole: bool = False) -> int:
        return self.hidden * self.layers[layer].mixer.rows() + self.ffn_weights(layer, whole)

    def weights_used(self, tokens: int, ran: Sequence[float], prompt_ran: Sequence[float] = ()) -> float:
        """By the layers, summed over `tokens`, of which layer i ran `ran[i]`. A prompt runs the whole of a pool."""
        blocks = sum(count * self.block_weights(layer) for layer, count in enumerate(ran))
        routers = self.hidden * tokens * len(self.routed_layers)
        bypasses = sum((tokens - count) * 2 * self.hidden * layer.bypass_rank for layer, count in zip(self.layers, ran))
        pools = sum(
            count * (self.ffn_weights(layer, whole=True) - self.ffn_weights(layer))
            for layer, count in enumerate(prompt_ran)
        )
        return blocks + routers + bypasses + pools

    def flops(self, tokens: int, ran: Sequence[float], predictions: int, prompt_ran: Sequence[float] = ()) -> float:
        """For one sequence."""
        return 2 * self.weights_used(tokens, ran, prompt_ran) + self._mixers_and_head(ran, predictions)

    def dense_flops(self, tokens: int, predictions: int) -> float:
        """For the same sequence with nothing skipped: every block and every expert."""
        blocks = sum(self.block_weights(layer, whole=True) for layer in range(len(self.layers)))
        return 2 * tokens * blocks + self._mixers_and_head([tokens] * len(self.layers), predictions)

    def twin_weights(self) -> int:
        """In the layers of the dense twin, whose FFNs are as wide as the experts that a token runs here.

        A converted model's twin is the model that it was made from.
        """
        rows = sum(
            3 * ffn.width * (ffn.top_k if ffn.correction_rank is None else ffn.experts)
            for layer in self.layers
            for ffn in layer.ffns
        )
        return self.hidden * (rows + sum(layer.mixer.rows() + 3 * layer.input_size for layer in self.layers))

    def twin_flops(self, tokens: int, predictions: int) -> float:
        """For the same sequence in the dense twin, which is the model that a user would otherwise run."""
        return 2 * tokens * self.twin_weights() + self._mixers_and_head([tokens] * len(self.layers), predictions)

    def flops_per_token(self, context: int, capacity: float) -> float:
        """The mean over a full context in which each routed layer runs its capacity."""
        ran = [0 if layer.dropped else context * (capacity if layer.routed else 1) for layer in self.layers]
        return self.flops(context, ran, context) / context

    def _mixers_and_head(self, ran: Sequence[float], predictions: int) -> float:
        mixers = sum(layer.mixer.flops(count) for layer, count in zip(self.layers, ran))
        return mixers + 2 * predictions * self.hidden * self.vocab


def threshold_for_share(quantiles: np.ndarray | None, share: float) -> float:
    """The score that `share` of tokens pass, given evenly spaced quantiles of a router's scores."""
    check_number("share", share, most=1)
    if quantiles is None or quantiles[0] == quantiles[-1]:
        raise UsageError(
            "Another share needs depth routers that were trained with depth_tracking; this model has none."
        )
    if share in (0, 1):
        return np.inf if share == 0 else -np.inf
    return float(np.interp(1 - share, np.linspace(0, 1, len(quantiles)), quantiles))
