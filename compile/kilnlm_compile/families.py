"""Turns a checkpoint's config into a spec. A family is one short function."""

from collections.abc import Callable

from kilnlm_compile.config import Config
from kilnlm_compile.formats import GROUP
from kilnlm_compile.spec import Spec

HEAD_MULTIPLE = 16
MAX_HEAD_DIM = 256
MAX_LAYERS = 1024


def llama(config: Config) -> Spec:
    config.only("architectures", ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
    config.only("hidden_act", "silu", "swish")
    for key in "attention_bias", "mlp_bias", "rope_interleaved":
        config.only(key, False)
    config.only("sliding_window")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return Spec(
        family="llama",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers", high=MAX_LAYERS),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=config.count("head_dim", hidden // heads),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope_theta=_rope_theta(config, 10_000),
        max_positions=config.count("max_position_embeddings", 2048),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
    )


FAMILIES: dict[str, Callable[[Config], Spec]] = {"llama": llama}
"""By the config's `model_type`."""


def read_spec(config: Config) -> Spec:
    family = config.get("model_type", str, "")
    if family not in FAMILIES:
        found = f'is "{family}", an architecture that kilnlm does not support' if family else "is missing"
        raise config.error("model_type", f"{found}. Supported: {', '.join(FAMILIES)}")
    for key in "quantization_config", "quantization":
        if config.values.get(key):
            raise config.error(key, "says that the weights are already quantized. Use a bf16, f16 or f32 checkpoint")
    spec = FAMILIES[family](config)
    _check_kernel_limits(spec, config)
    return spec


def _rope_theta(config: Config, default: float) -> float:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 puts both in `rope_parameters`."""
    theta = config.number("rope_theta", default, low=1, high=1e12)
    config.only("partial_rotary_factor", 1)
    for rope in config.section("rope_parameters"), config.section("rope_scaling"):
        rope.only("rope_type" if "rope_type" in rope.values else "type", "default")
        rope.only("partial_rotary_factor", 1)
        rope.only("factor", 1)
        theta = rope.number("rope_theta", theta, low=1, high=1e12)
    return theta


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
