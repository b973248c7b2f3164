"""The flat fields of a config.json, checked without torch, and the spec that they make.

A saved config.json lists every field. A field added later must default to the behaviour without it.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from bypath.errors import (
    Count,
    CountOrZero,
    Flag,
    NonNegative,
    Positive,
    PositiveShare,
    Share,
    UsageError,
    check_choice,
    check_fields,
    check_integer,
)
from bypath.rope import RopeSpec, rope_parameters
from bypath.spec import ActivationSpec, AttentionSpec, FfnSpec, LayerSpec, ModelSpec, RecurrentSpec, RouterSpec

FORMAT_VERSION = 8  # a model states the oldest version that describes it, so that older releases open what they can
# A model that sets any of these needs format 8.
FAMILY_FIELDS = (
    *("layer_settings", "attention_scale", "attention_gate", "attention_sinks", "value_norm", "values_from_keys"),
    *("activation", "output_norms", "layer_scales", "layer_input_size", "final_logit_softcapping", "sigmoid_router"),
    *("ranking_bias", "token_expert_scale", "token_expert_bias", "separate_ffn_norms"),
)
PER_LAYER_FIELDS = (
    *("attention_window", "num_key_value_heads", "head_dim", "rope_parameters", "values_from_keys", "kv_source"),
    "intermediate_size",
)


@dataclass(kw_only=True, repr=False, eq=False)
class ModelFields:
    """With no `depth_layers` and no `num_experts` this is Llama or Qwen. docs/model.md explains each field."""

    format_version: int = 1
    vocab_size: Count = 8192
    hidden_size: Count = 256
    intermediate_size: CountOrZero = 768
    num_hidden_layers: Count = 8
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 2
    head_dim: Count = 32
    max_position_embeddings: Count = 2048
    rope_parameters: dict[str, Any] | None = None
    rms_norm_eps: Positive = 1e-6
    qk_norm: Flag = True
    qk_norm_across_heads: Flag = False
    attention_window: Count | None = None
    qkv_bias: Flag = False
    output_bias: Flag = False
    embedding_scale: Positive = 1.0
    tie_word_embeddings: Flag = True
    initializer_range: Positive = 0.02
    scale_residual_init: Flag = False
    freeze_pad_embedding: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    layer_mixers: list[dict[str, Any] | None] | None = None  # for each, a RecurrentSpec's fields; None for attention
    layer_settings: list[dict[str, Any]] | None = None  # for each, its own values of any of PER_LAYER_FIELDS

    attention_scale: Positive | None = None
    attention_gate: Flag = False
    attention_sinks: Flag = False
    value_norm: Flag = False
    values_from_keys: Flag = False
    kv_source: CountOrZero | None = None
    activation: Literal["silu", "gelu", "clamped"] = "silu"
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    output_norms: Flag = False
    layer_scales: Flag = False
    layer_input_size: CountOrZero = 0
    final_logit_softcapping: Positive | None = None

    depth_layers: list[int] | None = None
    depth_capacity: PositiveShare = 0.125
    depth_intermediate_size: CountOrZero | None = None
    depth_gate: Literal["raw", "sigmoid"] = "raw"
    depth_loss_weight: NonNegative = 0.01
    depth_tracking: Flag = False

    num_experts: CountOrZero = 0
    experts_per_plan: int = 2
    expert_intermediate_size: Count = 64
    expert_output_scale: NonNegative = 1.0
    whole_experts: Flag = False
    planner: Literal["learned", "clusters"] = "learned"
    plan_prefix: Count = 32
    plan_reads: Literal["first", "last"] = "first"
    plan_jitter: Share = 0.0
    balance_loss_weight: NonNegative = 0.01
    balance_bias_rate: NonNegative = 0.0
    z_loss_weight: NonNegative = 0.001

    num_token_experts: CountOrZero = 0
    experts_per_token: int = 2
    token_expert_intermediate_size: Count = 64
    token_expert_layers: list[int] | None = None
    normalise_top_k: Flag = True
    shared_expert_intermediate_size: CountOrZero = 0
    shared_expert_gate: Flag = False
    sigmoid_router: Flag = False
    ranking_bias: Flag = False
    token_expert_scale: Positive = 1.0
    token_expert_bias: Flag = False
    separate_ffn_norms: Flag = False

    shared_neurons: list[int] | None = None
    neurons_per_plan: list[int] | None = None
    correction_rank: int = 0
    dropped_layers: list[int] | None = None
    bypass_rank: int = 0

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """What is no field is left out."""
        known = {name: value for name, value in settings.items() if name in ModelFields.__annotations__}
        fields = cls(**known)
        fields.rope_parameters = rope_parameters(vars(fields) | settings)
        fields.check()
        return fields

    def check(self) -> None:
        check_integer("format_version", self.format_version)
        if self.format_version > FORMAT_VERSION:
            raise UsageError(f"This model has format_version {self.format_version}; upgrade Bypath to read it.")
        check_fields(self, ModelFields)
        self.depth_layers = self._checked_layers("depth_layers", self.depth_layers)
        self._check_layer_settings()
        self._check_experts()
        self._check_token_experts()
        self._check_conversion()
        self._check_mixers()
        self._check_family_fields()
        rope = RopeSpec.from_parameters(self.rope_parameters or {})
        is_new_mixer = any(each and each["kind"] != "short_conv" for each in self.layer_mixers or ())
        if self.family_fields() or is_new_mixer or rope.kind in ("yarn", "proportional") or rope.share < 1:
            self.format_version = 8
        elif self.layer_mixers:
            self.format_version = 7
        elif self.has_whole_experts():
            self.format_version = 5
        elif self.num_token_experts or self.qk_norm_across_heads or self.attention_window or self.has_clusters():
            self.format_version = 3
        elif self.is_converted():
            self.format_version = 2

    def family_fields(self) -> list[str]:
        """Those of FAMILY_FIELDS that are set."""
        return [name for name in FAMILY_FIELDS if getattr(self, name) != getattr(ModelFields, name)]

    def of_layer(self, layer: int) -> "ModelFields":
        if not self.layer_settings or not (own := self.layer_settings[layer]):
            return self
        return ModelFields(**{name: getattr(self, name) for name in ModelFields.__annotations__} | own)

    def windowless_context(self) -> int:
        """Within which `attention_window` changes nothing, for a format that has no window."""
        return min(self.max_position_embeddings, self.attention_window or self.max_position_embeddings)

    def is_routed(self, layer: int) -> bool:
        return layer in (self.depth_layers or ())

    def is_dropped(self, layer: int) -> bool:
        return layer in (self.dropped_layers or ())

    def is_converted(self) -> bool:
        return bool(self.shared_neurons or self.dropped_layers or self.bypass_rank)

    def has_pools(self) -> bool:
        return any(map(self.pool_width, range(self.num_hidden_layers)))

    def has_plan(self) -> bool:
        return bool(self.num_experts) or self.has_pools()

    def has_clusters(self) -> bool:
        return bool(self.num_experts) and self.planner == "clusters"

    def has_whole_experts(self) -> bool:
        return bool(self.num_experts) and self.whole_experts

    def has_token_experts(self, layer: int) -> bool:
        return bool(self.num_token_experts) and (self.token_expert_layers is None or layer in self.token_expert_layers)

    def pool_width(self, layer: int) -> int:
        return self.intermediate_size - self.shared_neurons[layer] if self.shared_neurons else 0

    def shared_width(self, layer: int) -> int:
        if self.shared_neurons:
            return self.shared_neurons[layer]
        if self.has_token_experts(layer):
            return self.shared_expert_intermediate_size
        if self.is_routed(layer) and self.depth_intermediate_size is not None:
            return self.depth_intermediate_size
        return self.of_layer(layer).intermediate_size

    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            layers=tuple(map(self.layer_spec, range(self.num_hidden_layers))),
            context=self.max_position_embeddings,
            tied=self.tie_word_embeddings,
            norm_eps=self.rms_norm_eps,
            embedding_scale=self.embedding_scale,
            depth_gate=self.depth_gate,
            depth_tracking=self.depth_tracking,
            planner=self.planner,
            planner_has_bias=bool(self.balance_bias_rate),
            plan_prefix=self.plan_prefix,
            plan_reads=self.plan_reads,
            whole_experts=self.num_experts * self.whole_experts,
            expert_scale=self.expert_output_scale,
            logit_cap=self.final_logit_softcapping,
        )

    def layer_spec(self, layer: int) -> LayerSpec:
        clamps = (self.swiglu_alpha, self.swiglu_limit) if self.activation == "clamped" else ()
        has_own_norms = self.separate_ffn_norms and self.has_token_experts(layer)
        options: dict[str, Any] = {"activation": ActivationSpec(self.activation, *clamps), "own_norms": has_own_norms}
        ffns = []
        if width := self.shared_width(layer):
            is_gated = self.shared_expert_gate and self.has_token_experts(layer)
            ffns.append(FfnSpec("dense", width, router=RouterSpec() if is_gated else None, **options))
        if self.num_experts and not self.whole_experts:
            ffns.append(FfnSpec("sequence_moe", self.expert_intermediate_size, self.num_experts, self.experts_per_plan))
        if self.has_token_experts(layer):
            experts, width = self.num_token_experts, self.token_expert_intermediate_size
            top_k, router, bias = self.experts_per_token, self._token_router(), self.token_expert_bias
            ffns.append(FfnSpec("token_moe", width, experts, top_k, router, bias=bias, **options))
        if self.neurons_per_plan and (neurons := self.pool_width(layer)):
            chosen = self.neurons_per_plan[layer]
            ffns.append(FfnSpec("neuron_pool", 1, neurons, chosen, correction_rank=self.correction_rank))
        routed, dropped = self.is_routed(layer), self.is_dropped(layer)
        return LayerSpec(
            mixer=self.of_layer(layer)._mixer(layer),
            ffns=tuple(ffns),
            routed=routed,
            dropped=dropped,
            bypass_rank=self.bypass_rank * (routed or dropped),
            output_norms=self.output_norms,
            scaled=self.layer_scales,
            input_size=self.layer_input_size,
        )

    def _token_router(self) -> RouterSpec:
        return RouterSpec(
            normalise_top_k=self.normalise_top_k,
            has_bias=bool(self.balance_bias_rate or self.ranking_bias),
            logit_bias=self.token_expert_bias,
            sigmoid=self.sigmoid_router,
            scale=self.token_expert_scale,
        )

    def _mixer(self, layer: int) -> AttentionSpec | RecurrentSpec:
        if self.layer_mixers and (recurrent := self.layer_mixers[layer]) is not None:
            return RecurrentSpec(**recurrent)
        return AttentionSpec(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rope=RopeSpec.from_parameters(self.rope_parameters or {}),
            qk_norm=("token" if self.qk_norm_across_heads else "head") if self.qk_norm else None,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            scale=self.attention_scale or 1 / math.sqrt(self.head_dim),
            window=window if (window := self.attention_window) and window < self.max_position_embeddings else None,
            gated=self.attention_gate,
            sinks=self.attention_sinks,
            value_norm=self.value_norm,
            values_from_keys=self.values_from_keys,
            kv_source=self.kv_source,
        )

    def _check_layer_settings(self) -> None:
        layers, settings = self.num_hidden_layers, self.layer_settings
        self._check_decoder()
        if settings in (None, [{}] * layers):
            self.layer_settings = None
        elif not isinstance(settings, list) or [isinstance(each, dict) for each in settings] != [True] * layers:
            raise UsageError(f"layer_settings must list {layers} objects, one for each layer.")
        for layer, own in enumerate(self.layer_settings or ()):
            for name in own:
                check_choice("Each name in layer_settings", name, PER_LAYER_FIELDS)
            check_fields(fields := self.of_layer(layer), ModelFields)
            fields._check_decoder()

    def _check_family_fields(self) -> None:
        if (used := self.family_fields()) and self.has_plan():
            raise UsageError(f"{used[0]} cannot go with num_experts or shared_neurons.")
        if (self.layer_scales or self.layer_input_size or self.separate_ffn_norms) and not self.output_norms:
            raise UsageError("layer_scales, layer_input_size and separate_ffn_norms each need output_norms.")
        if self.separate_ffn_norms and (self.shared_expert_gate or not self.shared_expert_intermediate_size):
            raise UsageError("separate_ffn_norms needs a shared expert with no gate.")
        sources = {layer: self.of_layer(layer).kv_source for layer in range(self.num_hidden_layers)}
        sharing = {layer: source for layer, source in sources.items() if source is not None}
        if (sharing or self.layer_input_size) and (self.depth_layers or self.dropped_layers or self.layer_mixers):
            raise UsageError("With kv_source or layer_input_size, every layer must attend, and none can be skipped.")
        for layer, source in sharing.items():
            if source >= layer or source in sharing or self._kv_shape(source) != self._kv_shape(layer):
                raise UsageError(f"Layer {layer}'s kv_source must be an earlier layer with keys of the same shape.")

    def _kv_shape(self, layer: int) -> tuple[int, int, int | None]:
        own = self.of_layer(layer)
        return own.num_key_value_heads, own.head_dim, own.attention_window

    def _check_mixers(self) -> None:
        if self.layer_mixers in (None, [None] * self.num_hidden_layers):
            self.layer_mixers = None
            return
        if not isinstance(self.layer_mixers, list) or len(self.layer_mixers) != self.num_hidden_layers:
            raise UsageError(f"layer_mixers must list {self.num_hidden_layers} entries, one for each layer.")
        if self.depth_layers or self.has_plan():
            raise UsageError("A model with recurrent layers can have neither depth routers nor a plan.")
        for mixer in (each for each in self.layer_mixers if each is not None):
            try:
                spec = RecurrentSpec(**mixer)
                sizes = [spec.inputs, spec.outputs, *(size for shape in spec.tensors.values() for size in shape)]
                sizes += [*spec.sizes.values(), *spec.in_parts.values()]
            except (TypeError, AttributeError) as error:
                raise UsageError(f"layer_mixers holds {mixer!r}, which describes no recurrent layer.") from error
            for size in (*sizes, spec.state_size):
                check_integer("Each size in layer_mixers", size)

    def _check_decoder(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise UsageError("num_attention_heads must be a multiple of num_key_value_heads.")
        if self.head_dim % 2:
            raise UsageError(f"head_dim must be even, since features rotate in pairs; it is {self.head_dim}.")
        if self.pad_token_id is not None:
            check_integer("pad_token_id", self.pad_token_id, least=-1, most=self.vocab_size - 1)
        if not isinstance(self.rope_parameters, dict | None):
            raise UsageError('rope_parameters must be an object, such as {"rope_theta": 10000}.')
        rope = RopeSpec.from_parameters(self.rope_parameters or {})
        if rope.kind != "proportional" and rope.share < 1:
            if (rotated := int(self.head_dim * rope.share)) % 2 or not rotated:
                raise UsageError(f"partial_rotary_factor must leave an even number of features, not {rotated}.")
            if self.values_from_keys:
                raise UsageError("values_from_keys cannot go with a partial_rotary_factor.")

    def _checked_layers(self, name: str, layers: list[int] | None) -> list[int]:
        """In order, and each once."""
        if not isinstance(layers, list | tuple | None):
            raise UsageError(f"{name} must be a list of layer numbers, not {layers!r}.")
        for layer in layers or ():
            check_integer(f"Each of {name}", layer, least=0, most=self.num_hidden_layers - 1)
        return sorted(set(layers or ()))

    def _check_experts(self) -> None:
        check_integer("experts_per_plan", self.experts_per_plan, most=self.num_experts or float("inf"))
        if self.has_clusters() and (self.plan_jitter or self.balance_bias_rate):
            raise UsageError('plan_jitter and balance_bias_rate need a planner that learns: planner="learned".')
        is_one_plan = self.has_clusters() and self.experts_per_plan == self.expert_output_scale == 1
        if self.has_whole_experts() and (not is_one_plan or self.tie_word_embeddings):
            raise UsageError(
                'whole_experts needs planner="clusters", experts_per_plan=1, expert_output_scale=1 '
                "and tie_word_embeddings=false."
            )

    def _check_token_experts(self) -> None:
        check_integer("experts_per_token", self.experts_per_token, most=self.num_token_experts or float("inf"))
        self._checked_layers("token_expert_layers", self.token_expert_layers)
        if self.num_token_experts and (self.num_experts or self.depth_layers or self.is_converted()):
            raise UsageError("num_token_experts cannot go with num_experts, depth_layers or a conversion.")

    def _check_conversion(self) -> None:
        layers = self.num_hidden_layers
        for name in ("correction_rank", "bypass_rank"):
            check_integer(name, getattr(self, name), least=0, most=self.hidden_size)
        for layer in self._checked_layers("dropped_layers", self.dropped_layers or None):
            if self.is_routed(layer):
                raise UsageError(f"Layer {layer} is in both depth_layers and dropped_layers.")
        lists = (self.shared_neurons, self.neurons_per_plan)
        if lists == (None, None):
            return
        if not all(isinstance(each, list | tuple) and len(each) == layers for each in lists):
            raise UsageError(
                f"shared_neurons and neurons_per_plan must each list {layers} numbers, one for each layer."
            )
        if self.num_experts or self.depth_intermediate_size is not None:
            raise UsageError("shared_neurons cannot go with num_experts or depth_intermediate_size.")
        for layer, (shared, chosen) in enumerate(zip(self.shared_neurons or (), self.neurons_per_plan or ())):
            least = self.intermediate_size if self.is_dropped(layer) else 0
            check_integer(f"shared_neurons[{layer}]", shared, least=least, most=self.intermediate_size)
            check_integer(f"neurons_per_plan[{layer}]", chosen, least=0, most=self.intermediate_size - shared)
