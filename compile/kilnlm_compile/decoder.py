"""The one decoder, as the three stages of a step."""

from collections.abc import Callable, Mapping, Sequence

from kilnlm import plan
from kilnlm_compile.formats import padded
from kilnlm_compile.graph import Graph, Resources, Tensor
from kilnlm_compile.kernels.epilogues import Residual, RotateAndCache, Store, SwiGlu
from kilnlm_compile.kernels.inputs import Rotations
from kilnlm_compile.kernels.sampler import Sample
from kilnlm_compile.kernels.state import Heads, state_layout
from kilnlm_compile.operators import Bounds, Operators
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Weights


def heads_of(spec: Spec) -> Heads:
    return Heads(spec.heads, spec.kv_heads, spec.head_dim)


def layers(ops: Operators, spec: Spec, weights: Weights) -> None:
    heads, hidden = heads_of(spec), _hidden(ops, spec)
    residual = Residual(spec.hidden_size)

    ops.embed(weights.embedding, sampled=_sampled(ops), out=hidden)
    rotations = ops.rows_of(2 * heads.dim)
    ops.launch(Rotations(heads.dim), frequencies=ops.vector(weights.rope), out=rotations)

    for index, layer in enumerate(weights.layers):
        cache = ops.graph.persistent(f"cache.{index}", ops.layout["pages"] * heads.page_halves // 2)
        queries, attended = ops.rows_of(heads.width), ops.rows_of(heads.width)
        ops.linear(hidden, layer.qkv, RotateAndCache(heads), rotations=rotations, cache=cache, out=queries)
        ops.attend(heads, queries, cache, attended)
        ops.linear(attended, layer.attention_out, residual, out=hidden)

        activated = ops.rows_of(spec.intermediate_size)
        ops.linear(hidden, layer.gate_up, SwiGlu(spec.intermediate_size), out=activated)
        ops.linear(activated, layer.down, residual, out=hidden)


def head(ops: Operators, spec: Spec, weights: Weights) -> None:
    ops.linear(_hidden(ops, spec), weights.head, Store(padded(spec.vocab_size)), out=_logits(ops, spec))


def sample(ops: Operators, spec: Spec, weights: Weights) -> None:
    ops.launch(Sample(spec.vocab_size), logits=_logits(ops, spec), sampled=_sampled(ops))


STAGES: dict[plan.Stage, Callable[[Operators, Spec, Weights], None]] = {
    "layers": layers,
    "head": head,
    "sample": sample,
}


def lower_decoder(
    spec: Spec,
    weights: Weights,
    context: int,
    operators: type[Operators],
    programs: Mapping[plan.Stage, Sequence[Bounds]],
) -> tuple[plan.Plan, Resources]:
    """A plan with every stage built for each of its bounds. The target fills in the kernels."""
    resources, layout = Resources(), state_layout(programs["layers"][-1].rows, context)

    def program(stage: plan.Stage, bounds: Bounds) -> plan.Program:
        graph = Graph(resources)
        STAGES[stage](operators(graph, bounds, layout, stage, spec.norm_eps), spec, weights)
        return {"max_rows": bounds.rows, "max_context": bounds.context, "launches": graph.lower()}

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


def _hidden(ops: Operators, spec: Spec) -> Tensor:
    return ops.graph.persistent("hidden", ops.layout["max_tokens"] * spec.hidden_size)


def _logits(ops: Operators, spec: Spec) -> Tensor:
    return ops.graph.persistent(plan.LOGITS, ops.layout["max_outputs"] * padded(spec.vocab_size))


def _sampled(ops: Operators) -> Tensor:
    return ops.graph.persistent(plan.SAMPLED, ops.layout["max_outputs"])
