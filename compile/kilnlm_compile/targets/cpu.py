"""The `cpu` target: one plan, and a shared library for each platform and instruction set."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from kilnlm import plan
from kilnlm.devices.cpu import choose_library
from kilnlm.devices.native import RUN, SERVE
from kilnlm_compile.decoder import lower_decoder
from kilnlm_compile.graph import Kernel, Resources
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.cpu.attention import PARTS, Attention, MergeParts
from kilnlm_compile.kernels.cpu.builder import CpuBuilder
from kilnlm_compile.kernels.cpu.isa import ISAS, Isa
from kilnlm_compile.kernels.cpu.matmul import MatMul
from kilnlm_compile.kernels.cpu.pool import pool_functions
from kilnlm_compile.kernels.cpu.prepare import TOKEN_BLOCK, Prepare, prepared_words
from kilnlm_compile.kernels.state import MAX_OUTPUTS, Heads
from kilnlm_compile.operators import Bounds, Operators
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets.linker import Platform, choose_platforms, link
from kilnlm_compile.variants import Product, Variant, attention_variant, product_variant
from kilnlm_compile.weights import Weights

BATCH = 256
# Past this context, a step of few tokens has too few KV heads to keep every core busy.
SHORT_CONTEXT, FEW_TOKENS = 128, 16


class CpuOperators(Operators):
    # Pieces are mapped where they lie in their shards, so none is joined to another.
    max_buffer_bytes = 0
    shared = True
    """Whether a step may hold many sequences."""

    def kernel(self, template: Template, bindings: tuple[str, ...], first_row: int) -> Kernel:
        return Kernel(template, bindings)

    def begin_tail(self) -> None:
        self.graph.begin_tail()

    def product_variants(self, work: Product) -> list[Variant]:
        prepare = Prepare(work.input, work.format), prepared_words(work.input, work.format, self.bounds.rows)
        return [product_variant("cpu", work, partial(MatMul, single=self.bounds.rows == 1), prepare=prepare)]

    def attention_variants(self, heads: Heads) -> list[Variant]:
        rows, split = self.bounds.rows, self.bounds.rows <= FEW_TOKENS and self.bounds.context > SHORT_CONTEXT
        template = Attention(heads, min(rows, TOKEN_BLOCK), split, self.shared)
        return [attention_variant("cpu", heads, template, splits=PARTS if split else 1, rows=rows, merger=MergeParts)]


class _Alone(CpuOperators):
    shared = False


def build(
    spec: Spec, weights: Weights, context: int, platforms: Sequence[str] | None
) -> tuple[plan.Plan, dict[str, bytes]]:
    return _with_libraries(*lower(spec, weights, context), _instruction_sets(platforms))


def build_to_run_here(spec: Spec, weights: Weights, context: int) -> tuple[plan.Plan, dict[str, bytes]]:
    return _with_libraries(*lower(spec, weights, context), [instruction_set_here()])


def instruction_set_here() -> tuple[Isa, Platform]:
    """The one that the runtime would choose on this machine."""
    offered = _instruction_sets(None)
    libraries = [_describe("", isa, platform) for isa, platform in offered]
    return offered[libraries.index(choose_library({"libraries": libraries}))]


def _instruction_sets(platforms: Sequence[str] | None) -> list[tuple[Isa, Platform]]:
    return [
        (isa, each) for each in choose_platforms(platforms) for isa in ISAS if isa.architecture == each.architecture
    ]


def _with_libraries(
    result: plan.Plan, resources: Resources, wanted: Sequence[tuple[Isa, Platform]]
) -> tuple[plan.Plan, dict[str, bytes]]:
    kernels = {name: kernel for kernel, name in resources.kernels.items()}
    result["libraries"], files = [], {}
    for isa, platform in wanted:
        library, code, result["kernels"] = build_library(kernels, isa, platform)
        result["libraries"].append(library)
        files[library["file"]] = code
    return result, files


def _describe(file: str, isa: Isa, platform: Platform) -> plan.Library:
    return {"file": file, "platform": platform.name, "isa": isa.name, "features": list(isa.features)}


def lower(spec: Spec, weights: Weights, context: int, shared: bool = True) -> tuple[plan.Plan, Resources]:
    programs: dict[plan.Stage, list[Bounds]] = {
        "layers": [
            Bounds(1, SHORT_CONTEXT),
            Bounds(1, context),
            *[Bounds(FEW_TOKENS, context)] * shared,
            Bounds(BATCH, context),
        ],
        "head": [Bounds(1, context), Bounds(MAX_OUTPUTS, context)],
        "sample": [Bounds(MAX_OUTPUTS, context)],
    }
    return lower_decoder(spec, weights, context, CpuOperators if shared else _Alone, programs)


def build_library(
    kernels: Mapping[str, Kernel], isa: Isa, platform: Platform
) -> tuple[plan.Library, bytes, dict[str, plan.Kernel]]:
    compiled, described = generate(kernels, isa, CpuBuilder, {"mtriple": platform.triple})
    code = link(compiled, [RUN, SERVE, *kernels], platform)
    # A process never loads one path twice, so other code needs another name.
    file = f"cpu/{platform.name}-{isa.name}-{hashlib.sha256(code).hexdigest()[:12]}{platform.suffix}"
    return _describe(file, isa, platform), code, described


def generate(
    kernels: Mapping[str, Kernel], isa: Isa, builder: type[CpuBuilder], options: dict[str, Any]
) -> tuple[Any, dict[str, plan.Kernel]]:
    """An LLVM module of the kernels and the pool that runs them."""
    functions, described = pool_functions(isa), dict[str, plan.Kernel]()
    for name, kernel in kernels.items():
        k = builder(isa)
        functions[name] = k.function(name, kernel.template, kernel.bindings)
        described[name] = {"writes": k.writes()}
    own = {"kind": "llvm", "mcpu": "generic", "mattr": list(isa.attributes), "cl-opt": list(isa.llvm_options)}
    target = tvm.target.Target(own | options)
    module = tvm.IRModule({name: function.with_attr("target", target) for name, function in functions.items()})
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target), described
