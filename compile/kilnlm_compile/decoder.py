"""The one decoder, as the stages of a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kilnlm import plan
from kilnlm.errors import KilnError
from kilnlm_compile.formats import padded
from kilnlm_compile.graph import Graph, Resources, Tensor
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.epilogues import Residual, RotateAndCache, Store, SwiGlu
from kilnlm_compile.kernels.inputs import Rotations
from kilnlm_compile.kernels.norms import NormalizeAndAdd, NormalizeHeads
from kilnlm_compile.kernels.pages import CopyPage
from kilnlm_compile.kernels.quantize_heads import QuantizeHeads
from kilnlm_compile.kernels.sampler.row import Vocabulary
from kilnlm_compile.kernels.state import PAGE, Heads, state_layout, window_pages
from kilnlm_compile.operators import Bounds, Operators
from kilnlm_compile.sampling import sample_from, sampled
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Matrix, Vector, Weights

# Half of a signed word.
MAX_PAGES = 2 ** (plan.PAGE_BITS - 1)
# Kernels count them in a signed word.
MAX_CACHE_ELEMENTS = 2**31


def heads_of(spec: Spec, window: int | None = None) -> Heads:
    quantized = spec.kv_cache == "q8"
    return Heads(spec.heads, spec.kv_heads, spec.head_dim, spec.score_scale, spec.score_cap, window, quantized)


def layers(ops: Operators, spec: Spec, weights: Weights) -> None:
    hidden = _hidden(ops, spec)

    def rotations_of(frequencies: Vector, template: Rotations) -> Tensor:
        ops.launch(template, frequencies=ops.vector(frequencies), out=(out := ops.rows_of(2 * spec.head_dim)))
        return out

    def add(x: Tensor, matrix: Matrix, norm: Vector | None) -> None:
        if norm is None:
            ops.linear(x, matrix, Residual(spec.hidden_size), out=hidden)
        else:
            ops.linear(x, matrix, Store(spec.hidden_size), out=(result := ops.rows_of(spec.hidden_size)))
            ops.launch(NormalizeAndAdd(spec.hidden_size, spec.norm_eps), x=result, gain=ops.vector(norm), out=hidden)

    ops.embed(weights.embedding, spec.embedding_scale, sampled=sampled(ops), out=hidden)
    plain = Rotations(spec.head_dim, spec.rotated_dims)
    full = rotations_of(weights.rope, replace(plain, gain=spec.rope_gain, switches="rope_switch" in ops.layout))
    sliding = rotations_of(weights.sliding_rope, plain) if weights.sliding_rope else full

    for index, (layer, vectors) in enumerate(zip(weights.layers, weights.layer_vectors, strict=True)):
        slides = index in spec.sliding_layers
        heads, cache = _cache(ops, spec, index)
        queries, attended = ops.rows_of(heads.width), ops.rows_of(heads.width)

        rotate = RotateAndCache(heads, spec.qkv_bias)
        buffers = {"rotations": sliding if slides else full, "cache": cache, "out": queries}
        if vectors.qkv_bias:
            buffers["bias"] = ops.vector(vectors.qkv_bias)
        if vectors.head_norms:
            buffers["gain"] = ops.vector(vectors.head_norms)
        if finish := _by_head(spec, rotate):
            ops.linear(hidden, layer.qkv, Store(layer.qkv.rows), out=(projected := ops.rows_of(layer.qkv.rows)))
            ops.launch(finish, x=projected, **buffers)
        else:
            ops.linear(hidden, layer.qkv, rotate, **buffers)
        if index == spec.layers - 1:
            ops.begin_tail()
        ops.attend(heads, queries, cache, attended)
        add(attended, layer.attention_out, vectors.attention_norm)

        activated = ops.rows_of(spec.intermediate_size)
        ops.linear(hidden, layer.gate_up, SwiGlu(spec.intermediate_size, spec.gelu), out=activated)
        add(activated, layer.down, vectors.mlp_norm)


def head(ops: Operators, spec: Spec, weights: Weights) -> None:
    ops.linear(_hidden(ops, spec), weights.head, Store(padded(spec.vocab_size), spec.logit_cap), out=_logits(ops, spec))


def sample(ops: Operators, spec: Spec, weights: Weights) -> None:
    sample_from(ops, _logits(ops, spec), Vocabulary(spec.tokenizer_size or spec.vocab_size, padded(spec.vocab_size)))


def copy(ops: Operators, spec: Spec, weights: Weights) -> None:
    for heads, cache in (_cache(ops, spec, index) for index in range(spec.layers)):
        ops.launch(CopyPage(heads), cache=cache)


STAGES: dict[plan.Stage, Callable[[Operators, Spec, Weights], None]] = {
    "layers": layers,
    "head": head,
    "sample": sample,
    "copy": copy,
}


def lower_decoder(
    spec: Spec,
    weights: Weights,
    context: int,
    operators: type[Operators],
    programs: Mapping[plan.Stage, Sequence[Bounds]],
) -> tuple[plan.Plan, Resources]:
    """A plan with every stage built for each of its bounds. The target fills in the kernels."""
    resources, layout = Resources(), state_layout(programs["layers"][-1].rows, context, spec.vocab_size)
    if spec.window and spec.window >= context:
        spec = replace(spec, window=None)
    if spec.window and spec.sliding_layers:
        layout["window"] = spec.window
        layout["window_pages"] = min(window_pages(spec.window, layout["max_tokens"]), layout["pages"])
    heads = heads_of(spec)
    cache_bytes = min(operators.max_cache_bytes, MAX_CACHE_ELEMENTS * heads.element_bytes)
    layout["max_pages"] = min(cache_bytes // heads.page_bytes, MAX_PAGES)
    only_slides = spec.window and len(spec.sliding_layers) == spec.layers
    if layout["window_pages" if only_slides else "pages"] > layout["max_pages"]:
        raise KilnError(
            f"For {operators.target}, this model's context can be at most {layout['max_pages'] * PAGE} tokens, not "
            f"{context}: one layer's cache must fit {cache_bytes >> 20} MiB and {MAX_PAGES:,} pages."
        )
    if spec.rope_switch and spec.rope_switch < context:
        layout["rope_switch"] = spec.rope_switch

    def program(stage: plan.Stage, bounds: Bounds) -> plan.Program:
        graph = Graph(resources)
        STAGES[stage](operators(graph, bounds, layout, stage, spec.norm_eps), spec, weights)
        built = plan.Program(max_rows=bounds.rows, max_context=bounds.context, launches=graph.lower())
        if graph.tail is not None:
            built["tail"] = graph.tail
        return built

    programs = {**programs, "copy": [Bounds(1, context)]}
    # A short context makes some programs the same.
    distinct = {
        stage: dict.fromkeys(Bounds(bounds.rows, min(bounds.context, context)) for bounds in programs[stage])
        for stage in STAGES
    }
    result: plan.Plan = {
        "stages": {stage: [program(stage, bounds) for bounds in distinct[stage]] for stage in STAGES},
        "buffers": resources.buffers,
        "kernels": {},
        "state": layout,
        "logits_stride": padded(spec.vocab_size),
    }
    if resources.choices:
        result["choices"] = resources.choices
        # Whatever its bounds, a stage's first program mostly decodes one token.
        for launch in (launch for stage in result["stages"].values() for launch in stage[0]["launches"]):
            if "choice" in launch:
                resources.choices[launch["choice"]]["rows"] = 1
    return result, resources


def _by_head(spec: Spec, rotate: RotateAndCache) -> Template | None:
    """The kernel that finishes the QKV product, if that takes whole heads."""
    if rotate.heads.quantized:
        return QuantizeHeads(rotate, spec.norm_eps if spec.head_norms else None)
    return NormalizeHeads(rotate, spec.norm_eps) if spec.head_norms else None


def _cache(ops: Operators, spec: Spec, layer: int) -> tuple[Heads, Tensor]:
    heads, name = heads_of(spec, spec.window if layer in spec.sliding_layers else None), f"cache.{layer}"
    cache = ops.graph.persistent(name, ops.layout["window_pages" if heads.window else "pages"] * heads.page_bytes // 4)
    ops.graph.resources.buffers[name] |= {"page_bytes": heads.page_bytes, "sliding": heads.window is not None}
    return heads, cache


def _hidden(ops: Operators, spec: Spec) -> Tensor:
    return ops.graph.persistent("hidden", ops.layout["max_tokens"] * spec.hidden_size)


def _logits(ops: Operators, spec: Spec) -> Tensor:
    return ops.graph.persistent(plan.LOGITS, ops.layout["max_outputs"] * padded(spec.vocab_size))
