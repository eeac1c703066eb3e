"""The `webgpu`, `vulkan` and `metal` targets. All are WGSL, and they differ in the variants that they carry."""

from kilnlm import plan
from kilnlm_compile.decoder import heads_of, lower_decoder
from kilnlm_compile.graph import Kernel, Resources
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.state import MAX_OUTPUTS, Heads
from kilnlm_compile.operators import Bounds, Operators
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets import gpu_variants
from kilnlm_compile.targets.gpu_variants import FEW_TOKENS, SHORT_CONTEXT, SOME_TOKENS
from kilnlm_compile.targets.wgsl import build_kernel, with_relative_names
from kilnlm_compile.variants import Product, Variant
from kilnlm_compile.weights import Weights

MAX_BINDING_BYTES = 128 * 2**20
# Most native drivers bind this much. The runtime refuses a cache that is too large for its own.
NATIVE_CACHE_BYTES = 2**30
# Windows resets a GPU that one submit keeps busy for two seconds. This is half a second of a weak one's time.
SUBMIT_MULTIPLIES = 25 * 10**9
MAX_BATCH = 512


class WebGpuOperators(Operators):
    target = "webgpu"
    max_buffer_bytes = MAX_BINDING_BYTES
    key_run = GpuBuilder.key_run

    def kernel(self, template: Template, bindings: tuple[str, ...], first_row: int) -> Kernel:
        return Kernel(template, bindings, first_row)

    def product_variants(self, work: Product) -> list[Variant]:
        return gpu_variants.product_variants(self.target, work, self.bounds.rows)

    def attention_variants(self, heads: Heads) -> list[Variant]:
        return gpu_variants.attention_variants(self.target, heads, self.bounds)


def build(spec: Spec, weights: Weights, context: int, name: str = "webgpu") -> plan.Plan:
    result, resources = lower(spec, weights, context, name)
    result["kernels"] = {name: build_kernel(name, kernel) for kernel, name in resources.kernels.items()}
    for kernel in result["kernels"].values():
        kernel["source"] = with_relative_names(kernel["source"])
    for program in result["stages"]["layers"]:
        _shorten_submits(program, spec)
    return result


def lower(spec: Spec, weights: Weights, context: int, name: str = "webgpu") -> tuple[plan.Plan, Resources]:
    class Target(WebGpuOperators):
        target = name
        max_cache_bytes = MAX_BINDING_BYTES if name == "webgpu" else NATIVE_CACHE_BYTES

    # A launch cannot be split across submits, so wide models take smaller batches.
    batch = MAX_BATCH if spec.hidden_size <= 2048 else MAX_BATCH // 2
    programs: dict[plan.Stage, list[Bounds]] = {
        "layers": [Bounds(1, SHORT_CONTEXT), *(Bounds(n, context) for n in (1, FEW_TOKENS, SOME_TOKENS, batch))],
        "head": [Bounds(MAX_OUTPUTS, context)],
        "sample": [Bounds(MAX_OUTPUTS, context)],
    }
    return lower_decoder(spec, weights, context, Target, programs)


def _shorten_submits(program: plan.Program, spec: Spec) -> None:
    heads = heads_of(spec)
    matrices = spec.hidden_size * (2 * heads.width + 2 * heads.kv * heads.dim + 3 * spec.intermediate_size)
    work = program["max_rows"] * spec.layers * (matrices + 2 * heads.width * program["max_context"])
    stride = max(len(program["launches"]) * SUBMIT_MULTIPLIES // work, 1)
    for launch in program["launches"][stride - 1 :: stride]:
        launch["ends_submit"] = True
