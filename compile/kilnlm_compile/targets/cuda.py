"""The `cuda` target: CUDA C that needs no header, for NVRTC to compile at load."""

from dataclasses import dataclass
from functools import partial

from kilnlm import plan
from kilnlm_compile.decoder import lower_decoder
from kilnlm_compile.graph import Kernel
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.cuda.attention import TensorDecodeAttention, TensorPrefillAttention, suits_tensor_cores
from kilnlm_compile.kernels.cuda.builder import MAX_REGISTERS, CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import TEAMS
from kilnlm_compile.kernels.cuda.matmul import TensorMatMul
from kilnlm_compile.kernels.cuda.matvec import TensorMatVec
from kilnlm_compile.kernels.cuda.pack import Pack
from kilnlm_compile.kernels.cuda.source import cuda_source
from kilnlm_compile.kernels.gpu.builder import THREADS
from kilnlm_compile.kernels.sampler import Sample
from kilnlm_compile.kernels.state import MAX_OUTPUTS, Heads, State
from kilnlm_compile.operators import Bounds, Operators
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets.gpu_variants import SHORT_CONTEXT, portable_attention, portable_product
from kilnlm_compile.variants import Product, Variant, attention_variant, product_variant
from kilnlm_compile.weights import Weights

FEW_TOKENS, SOME_TOKENS, BATCH = 16, 128, 1024
SAMPLER_THREADS = 512
# Split attention aims at about one block for each multiprocessor of a large GPU.
BLOCKS, MAX_SPLITS = 128, 32

MATVEC_WARPS = 16, 8, 4
MATMULS = {
    "8 split": partial(TensorMatMul, tokens=8, warps=8, depth=4, split_columns=True, narrow_registers=128),
    "16 split": partial(TensorMatMul, tokens=16, warps=8, depth=2, split_columns=True, narrow_registers=128),
    "64 split": partial(TensorMatMul, tokens=64, warps=4, depth=2, split_columns=True),
    "32": partial(TensorMatMul, tokens=32, warps=4, depth=4, narrow_registers=168),
    "64": partial(TensorMatMul, tokens=64, warps=4, depth=2, narrow_registers=168),
    "128": partial(TensorMatMul, tokens=128, warps=4, depth=1),
}
MATMULS_UP_TO = {
    FEW_TOKENS: ("16 split", "8 split"),
    SOME_TOKENS: ("64 split", "16 split", "32"),
    BATCH: ("128", "64", "64 split"),
}


@dataclass(frozen=True)
class Launched:
    """A template as a graph launches it: perhaps early, and perhaps on a grid that is larger than the step."""

    template: Template
    stage: plan.Stage | None
    """Whose rows the grid may overshoot."""

    @property
    def name(self) -> str:
        return self.template.name

    @property
    def grid(self) -> tuple[int, int]:
        return self.template.grid

    def emit(self, k: CudaBuilder) -> None:
        k.do("admit_next_launch")
        with k.when(self.stage is None or k.block * self.grid[1] < State(k).rows(self.stage)):
            if not getattr(self.template, "awaits_inputs", False):
                k.await_inputs()
            self.template.emit(k)


class CudaOperators(Operators):
    target = "cuda"
    # Kernels count words in 32 bits.
    max_buffer_bytes = 2**32
    key_run = CudaBuilder.key_run

    def kernel(self, template: Template, bindings: tuple[str, ...], first_row: int) -> Kernel:
        return Kernel(Launched(template, self.stage if self.bounds.rows > 1 else None), bindings, first_row)

    def product_variants(self, work: Product) -> list[Variant]:
        tokens, pack = self.bounds.rows, Pack(work.input, work.format)
        variants = [portable_product(work, tokens)]
        if tokens == 1:
            # As few warps as take the columns in the same number of turns, so that none idles.
            runs = -(-work.input.groups // TEAMS)
            counts = dict.fromkeys(-(-runs // -(-runs // most)) for most in MATVEC_WARPS)
            return variants + [product_variant(f"tensor {n}", work, partial(TensorMatVec, warps=n)) for n in counts]
        prepare = pack, pack.words(tokens)
        names = next(names for most, names in MATMULS_UP_TO.items() if tokens <= most)
        return variants + [product_variant(f"tensor {name}", work, MATMULS[name], prepare=prepare) for name in names]

    def attention_variants(self, heads: Heads) -> list[Variant]:
        tokens, portable = self.bounds.rows, portable_attention(heads, self.bounds)

        def by_token(warps: int, splits: int) -> Variant:
            # Wide groups leave shared memory for fewer warps.
            template = TensorDecodeAttention(heads, warps if heads.group <= TEAMS else 4, splits)
            return attention_variant(f"tensor {splits} parts", heads, template, splits=splits, rows=tokens)

        if not suits_tensor_cores(heads):
            return [portable]
        if tokens == 1 and self.bounds.context <= SHORT_CONTEXT:
            return [portable, by_token(4, 4)]
        if tokens == 1:
            return [portable, by_token(8, min(max(BLOCKS // heads.kv, 2), MAX_SPLITS))]
        if tokens <= FEW_TOKENS:
            return [portable, by_token(8, 1), by_token(4, 4)]
        blocks = attention_variant("tensor block", heads, TensorPrefillAttention(heads, warps=4))
        return [portable, blocks, *[by_token(8, 1)] * (tokens <= SOME_TOKENS)]


def build(spec: Spec, weights: Weights, context: int) -> plan.Plan:
    outputs = [Bounds(1, context), Bounds(MAX_OUTPUTS, context)]
    programs: dict[plan.Stage, list[Bounds]] = {
        "layers": [Bounds(1, SHORT_CONTEXT), *(Bounds(n, context) for n in (1, FEW_TOKENS, SOME_TOKENS, BATCH))],
        "head": outputs,
        "sample": outputs[1:],
    }
    result, resources = lower_decoder(spec, weights, context, CudaOperators, programs)
    result["kernels"] = {name: build_kernel(name, kernel) for kernel, name in resources.kernels.items()}
    return result


def build_kernel(name: str, kernel: Kernel) -> plan.Kernel:
    assert isinstance(kernel.template, Launched)
    template = kernel.template.template
    threads = getattr(template, "threads", SAMPLER_THREADS if isinstance(template, Sample) else THREADS)
    k = CudaBuilder(threads, kernel.first_row)
    source = cuda_source(k, name, kernel.template, kernel.bindings, getattr(template, "registers", MAX_REGISTERS))
    return {"writes": k.writes(), "threads": threads, "source": source}
