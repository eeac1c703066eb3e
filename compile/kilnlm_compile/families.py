"""Turns a checkpoint's config into a spec. A family is one short function; docs/families.md shows how to add one."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from kilnlm_compile.config import Config
from kilnlm_compile.formats import GROUP
from kilnlm_compile.rope import read_theta, rope_section, rope_type_key, with_rope
from kilnlm_compile.spec import Spec

HEAD_MULTIPLE = 16
MAX_HEAD_DIM = 256
MAX_LAYERS = 1024
SLIDING, FULL = "sliding_attention", "full_attention"

# Here and below, defaults are those of transformers' config classes.
GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}


def llama(config: Config) -> Spec:
    config.only("sliding_window")
    return _decoder(config, "llama", "LlamaForCausalLM", "LLaMAForCausalLM")


def aquila(config: Config) -> Spec:
    config.only("sliding_window")
    return _decoder(config, "aquila", "AquilaForCausalLM", "AquilaModel")


def mistral(config: Config) -> Spec:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    spec = _decoder(config, "mistral", "MistralForCausalLM")
    return _sliding(spec, config, range(spec.layers))


def phi3(config: Config) -> Spec:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    rope, spec = rope_section(config), _sizes(config, "phi3", "Phi3ForCausalLM")
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1, high=1), high=1)
    spec = replace(spec, joined_matrices=True, unrotated_dims=spec.head_dim - int(spec.head_dim * share))
    if spec.rotated_dims % 2 or not spec.rotated_dims:
        raise config.error("partial_rotary_factor", f"is {share}, which does not leave whole pairs to rotate")
    kind = "longrope" if rope.values.get(rope_type_key(rope)) in ("su", "yarn") else None
    original = rope.count("original_max_position_embeddings", 4096)
    spec = with_rope(spec, config.with_defaults(original_max_position_embeddings=original), rope, kind)
    return _sliding(spec, config, range(spec.layers))


def qwen2(config: Config) -> Spec:
    return replace(_qwen(config, "qwen2", "Qwen2ForCausalLM"), qkv_bias=True)


def qwen3(config: Config) -> Spec:
    return replace(_qwen(config.with_defaults(head_dim=128), "qwen3", "Qwen3ForCausalLM"), head_norms=True)


def gemma2(config: Config) -> Spec:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    config = config.with_defaults(**GEMMA_DEFAULTS, **caps, vocab_size=256000, max_position_embeddings=8192)
    spec = _rotary(_gemma(config, "gemma2", "Gemma2ForCausalLM"), config, rope_section(config))
    return _sliding(replace(spec, score_cap=_cap(config, "attn_logit_softcapping")), config, range(0, spec.layers, 2))


def gemma3_text(config: Config) -> Spec:
    config = config.with_defaults(**GEMMA_DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    config.only("attn_logit_softcapping")
    by_type, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    local = by_type.section(SLIDING)
    local.only(rope_type_key(local), "default")
    spec = replace(_gemma(config, "gemma3", "Gemma3ForCausalLM"), head_norms=True, rope_theta=1e6)
    spec = replace(spec, sliding_rope_theta=read_theta(config, local, "rope_local_base_freq", 10_000))
    full = by_type if by_type.values.keys() - {SLIDING, FULL} else by_type.section(FULL)
    spec = _rotary(spec, config, scaling.with_defaults(**full.values) if scaling.values else full)
    # Its limit already counts the scaling.
    spec = replace(spec, max_positions=config.count("max_position_embeddings"))
    pattern = config.count("sliding_window_pattern", 6)
    return _sliding(spec, config, (layer for layer in range(spec.layers) if (layer + 1) % pattern))


def gemma3(config: Config) -> Spec:
    """The text model of a checkpoint that also sees."""
    config.only("architectures", ["Gemma3ForConditionalGeneration"])
    spec = gemma3_text(config.section("text_config"))
    return replace(spec, tied_embeddings=config.get("tie_word_embeddings", bool, spec.tied_embeddings))


FAMILIES: dict[str, Callable[[Config], Spec]] = {
    family.__name__: family for family in (llama, aquila, mistral, phi3, qwen2, qwen3, gemma2, gemma3_text, gemma3)
}
"""By the config's `model_type`."""


def read_spec(config: Config) -> Spec:
    family = config.get("model_type", str, "")
    if family not in FAMILIES:
        found = f'is "{family}", an architecture that kilnlm does not support' if family else "is missing"
        raise config.error("model_type", f"{found}. Supported: {', '.join(FAMILIES)}")
    for key in "quantization_config", "quantization":
        if config.values.get(key):
            raise config.error(key, "says that the weights are already quantized. Use a bf16, f16 or f32 checkpoint")
    return FAMILIES[family](config)


def _decoder(config: Config, family: str, *classes: str) -> Spec:
    return _rotary(_sizes(config, family, *classes), config, rope_section(config))


def _qwen(config: Config, family: str, name: str) -> Spec:
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    spec = _decoder(config, family, name)
    if not config.get("use_sliding_window", bool, False):
        return spec
    return _sliding(spec, config, range(int(config.number("max_window_layers", 28)), spec.layers))


def _gemma(config: Config, family: str, name: str) -> Spec:
    config.only("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    # These families do not read `hidden_act`.
    spec = _sizes(replace(config, values=config.values | {"hidden_act": None}), family, name)
    return replace(
        spec,
        gelu=True,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=spec.hidden_size**0.5,
        score_scale=config.number("query_pre_attn_scalar", 256, low=1) ** -0.5,
        logit_cap=_cap(config, "final_logit_softcapping"),
    )


def _sizes(config: Config, family: str, *classes: str) -> Spec:
    """Llama's mathematics at the config's sizes, with an unscaled rotary embedding."""
    config.only("architectures", *([name] for name in classes))
    config.only("hidden_act", "silu", "swish")
    for key in "attention_bias", "mlp_bias", "lm_head_bias", "rope_interleaved", "use_bidirectional_attention":
        config.only(key, False)
    config.only("is_causal", True)
    config.only("per_layer_config", {})
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    spec = Spec(
        family=family,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers", high=MAX_LAYERS),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=config.count("head_dim", hidden // heads),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope_theta=10_000.0,
        max_positions=config.count("max_position_embeddings", 2048),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
    )
    _check_kernel_limits(spec, config)
    return spec


def _rotary(spec: Spec, config: Config, rope: Config) -> Spec:
    for section in config, rope:
        section.only("partial_rotary_factor", 1)
    return with_rope(spec, config, rope)


def _sliding(spec: Spec, config: Config, layers: Iterable[int]) -> Spec:
    """`layers` slide, unless the config lists each layer's type. A null window means none."""
    if config.values.get("layer_types") is not None:
        types = config.get("layer_types", list[str])
        if len(types) != spec.layers or not {SLIDING, FULL}.issuperset(types):
            raise config.error("layer_types", f"should be {SLIDING} or {FULL} for each of the {spec.layers} layers")
        layers = (layer for layer, kind in enumerate(types) if kind == SLIDING)
    if config.values.get("sliding_window") is None:
        return spec
    return replace(spec, window=config.count("sliding_window"), sliding_layers=tuple(layers))


def _cap(config: Config, key: str) -> float | None:
    return None if config.values.get(key) is None else config.number(key, low=1e-3)


def _check_kernel_limits(spec: Spec, config: Config) -> None:
    for name, size, multiple in (
        ("hidden_size", spec.hidden_size, GROUP),
        ("intermediate_size", spec.intermediate_size, GROUP),
        ("head_dim", spec.head_dim, HEAD_MULTIPLE),
        ("num_attention_heads x head_dim", spec.heads * spec.head_dim, GROUP),
        ("num_attention_heads", spec.heads, spec.kv_heads),
    ):
        if size % multiple:
            raise config.error(name, f"is {size}, and the kernels need a multiple of {multiple}")
    if spec.head_dim > MAX_HEAD_DIM:
        raise config.error("head_dim", f"is {spec.head_dim}, and the kernels handle at most {MAX_HEAD_DIM}")
