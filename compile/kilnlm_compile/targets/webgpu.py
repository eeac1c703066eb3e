"""The `webgpu` target: WGSL within the default limits, with no optional feature."""

import re
from functools import partial

import tvm
from tvm import tirx

from kilnlm import plan
from kilnlm.errors import KilnError
from kilnlm_compile.decoder import heads_of, lower_decoder
from kilnlm_compile.graph import Kernel
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.gpu.attention import DecodeAttention, PrefillAttention
from kilnlm_compile.kernels.gpu.builder import THREADS, GpuBuilder
from kilnlm_compile.kernels.gpu.matmul import MatMul, Transform
from kilnlm_compile.kernels.gpu.matvec import MatVec
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.state import MAX_OUTPUTS, PAGE, Heads
from kilnlm_compile.operators import Bounds, Operators
from kilnlm_compile.spec import Spec
from kilnlm_compile.variants import Product, Variant, attention_variant, product_variant
from kilnlm_compile.weights import Weights

MAX_BINDING_BYTES = 128 * 2**20
MAX_WORKGROUP_BYTES = 16 * 2**10
# Up to this many tokens, unpacking the weights again for each beats tiles that are too few to fill a GPU.
FEW_TOKENS = 32
SOME_TOKENS = 128
SPLITS = 32
# Up to this context, one workgroup a head beats splitting it and paying for another launch.
SHORT_CONTEXT = 512
# Windows resets a GPU that one submit keeps busy for two seconds. This is half a second of a weak one's time.
SUBMIT_MULTIPLIES = 25 * 10**9

MATVECS = {
    (wide, tall): partial(MatVec, threads=256 if wide else 128, tiles=2 if tall else 1)
    for wide in (False, True)
    for tall in (False, True)
}
MATMULS = {
    "small": partial(MatMul, rows=32, tokens=16, thread_rows=4, thread_tokens=2),
    "large": partial(MatMul, rows=64, tokens=64, thread_rows=4, thread_tokens=8),
}


class WebGpuOperators(Operators):
    max_buffer_bytes = MAX_BINDING_BYTES
    key_run = GpuBuilder.key_run

    def kernel(self, template: Template, bindings: tuple[str, ...], first_row: int) -> Kernel:
        return Kernel(template, bindings, first_row)

    def product_variants(self, work: Product) -> list[Variant]:
        return [portable_product(work, self.bounds.rows)]

    def attention_variants(self, heads: Heads) -> list[Variant]:
        return [portable_attention(heads, self.bounds)]


def portable_product(work: Product, tokens: int) -> Variant:
    separate = tokens > FEW_TOKENS and work.input.has_gain
    prepare = (Transform(work.input), tokens * work.input.columns) if separate else None
    return product_variant("portable", work, partial(choose_product, tokens=tokens), prepare=prepare)


def portable_attention(heads: Heads, bounds: Bounds) -> Variant:
    if bounds.rows > FEW_TOKENS:
        return attention_variant("portable", heads, PrefillAttention(heads))
    if bounds.context <= SHORT_CONTEXT:
        template = DecodeAttention(heads, threads=256)
    # With heads enough to fill a GPU, a workgroup takes a whole group and reads each key once.
    elif heads.queries >= 32 and 1 < heads.group <= 4:
        template = DecodeAttention(heads, threads=128, together=heads.group, splits=SPLITS)
    else:
        template = DecodeAttention(heads, threads=256, splits=SPLITS)
    return attention_variant("portable", heads, template, splits=template.splits, rows=bounds.rows)


def choose_product(op: Linear, tokens: int) -> Template:
    if tokens > FEW_TOKENS:
        return MATMULS["small" if tokens <= SOME_TOKENS else "large"](op)
    # Threads lie along the columns, four to a group. Two tiles share the input's loads, if there are rows to spare.
    return MATVECS[op.input.columns > 1024, op.rows > 4096](op)


def build(spec: Spec, weights: Weights, context: int) -> plan.Plan:
    longest = MAX_BINDING_BYTES // (2 * heads_of(spec).page_halves) * PAGE
    if context > longest:
        raise KilnError(
            f"On WebGPU this model's context can be at most {longest} tokens, not {context}: "
            f"one layer's cache must fit a binding of {MAX_BINDING_BYTES >> 20} MiB."
        )
    # A launch cannot be split across submits, so wide models take smaller batches.
    batch = 512 if spec.hidden_size <= 2048 else 256
    programs: dict[plan.Stage, list[Bounds]] = {
        "layers": [Bounds(1, SHORT_CONTEXT), *(Bounds(n, context) for n in (1, FEW_TOKENS, SOME_TOKENS, batch))],
        "head": [Bounds(MAX_OUTPUTS, context)],
        "sample": [Bounds(MAX_OUTPUTS, context)],
    }
    result, resources = lower_decoder(spec, weights, context, WebGpuOperators, programs)
    result["kernels"] = {name: build_kernel(name, kernel) for kernel, name in resources.kernels.items()}
    for program in result["stages"]["layers"]:
        _shorten_submits(program, spec)
    return result


def _shorten_submits(program: plan.Program, spec: Spec) -> None:
    heads = heads_of(spec)
    matrices = spec.hidden_size * (2 * heads.width + 2 * heads.kv * heads.dim + 3 * spec.intermediate_size)
    work = program["max_rows"] * spec.layers * (matrices + 2 * heads.width * program["max_context"])
    stride = max(len(program["launches"]) * SUBMIT_MULTIPLIES // work, 1)
    for launch in program["launches"][stride - 1 :: stride]:
        launch["ends_submit"] = True


def build_kernel(name: str, kernel: Kernel) -> plan.Kernel:
    k = GpuBuilder(getattr(kernel.template, "threads", THREADS), kernel.first_row)
    function = k.function(name, kernel.template, kernel.bindings)
    return {"writes": k.writes(), "source": wgsl(name, function)}


def wgsl(name: str, function: tirx.PrimFunc) -> str:
    target = tvm.target.Target({"kind": "webgpu", "max_shared_memory_per_block": MAX_WORKGROUP_BYTES})
    module = tirx.transform.LowerIntrin()(tvm.IRModule({name: function.with_attr("target", target)}))
    return strip_wgsl(tvm.get_global_func("target.build.webgpu")(module, target).inspect_source())


def strip_wgsl(source: str) -> str:
    """TVM guards against a padded grid through a uniform buffer. Our grids are exact, so both go, with the layout."""
    source = re.sub(r"struct PODArgs \{.*?\}", "", source, flags=re.DOTALL)
    lines = (line.strip() for line in source.splitlines())
    return "\n".join(line for line in lines if line and "podArgs" not in line and not line.startswith("//"))
