"""Builds suites of WGSL operators for `kilnlm.bench.kernels` to time. A suite runs without TVM."""

from collections.abc import Mapping

from kilnlm import plan
from kilnlm.bench.kernels import Case, Suite
from kilnlm.tuning.variants import launches_of
from kilnlm_compile.formats import Format, padded
from kilnlm_compile.graph import Kernel, Resources
from kilnlm_compile.kernels.epilogues import Store
from kilnlm_compile.kernels.linear import Input
from kilnlm_compile.kernels.state import Heads, state_layout
from kilnlm_compile.spec import Spec
from kilnlm_compile.stock import stock_product
from kilnlm_compile.targets import webgpu
from kilnlm_compile.targets.gpu_variants import product_variants
from kilnlm_compile.targets.wgsl import build_kernel
from kilnlm_compile.variants import Product, Variant
from kilnlm_compile.weights import describe_weights

MAX_TOKENS = 512
MAX_CONTEXT = 8192
# Launches take turns over this much of their large operand, which is more than any GPU's cache holds.
ROTATION_BYTES = 160 * 2**20
MAX_COPIES = 64


class SuiteBuilder:
    def __init__(self) -> None:
        self._resources, self._layout = Resources(), state_layout(MAX_TOKENS, MAX_CONTEXT)
        self._resources.reserve(plan.STATE, 4 * self._layout["words"])
        self._kernels: dict[str, plan.Kernel] = {}
        self._cases: list[Case] = []

    def add_product(self, title: str, work: Product, variant: Variant, tokens: int) -> None:
        columns = work.input.columns
        sizes = {"x": 4 * tokens * columns, "gain": 4 * columns, "out": 4 * tokens * padded(work.rows)}
        sizes |= {f"weights.{index}": work.format.size(len(rows), columns) for index, rows in enumerate(work.parts)}
        self._add_variant(title, variant, sizes, tokens, 0)

    def add_attention(self, title: str, heads: Heads, variant: Variant, tokens: int, depth: int) -> None:
        sizes = dict.fromkeys(("queries", "out"), 4 * tokens * heads.width)
        self._add_variant(title, variant, sizes | {"cache": heads.page_bytes * self._layout["pages"]}, tokens, depth)

    def add_stock(self, title: str, work: Product, tokens: int) -> None:
        for variant, dtype in (("dlight f32", "float32"), ("dlight f16", "float16")):
            name = f"stock_{len(self._kernels)}"
            stock = stock_product(name, work.format, work.rows, work.input.columns, tokens, dtype)
            if max(stock.sizes.values()) <= webgpu.MAX_BINDING_BYTES:
                self._kernels[name] = stock.kernel
                launch = plan.Launch(kernel=name, buffers=list(stock.sizes), groups=stock.grid[0], rows_per_group=1)
                needs = [plan.F16] if "enable f16" in stock.kernel["source"] else []
                self._add(title, {"name": variant, "needs": needs, "launches": [launch]}, stock.sizes, stock.grid[1], 0)

    def finish(self) -> Suite:
        ours = {name: build_kernel(name, kernel) for kernel, name in self._resources.kernels.items()}
        return {
            "buffers": self._resources.buffers,
            "kernels": self._kernels | ours,
            "state": self._layout,
            "cases": self._cases,
        }

    def _add_variant(self, title: str, variant: Variant, sizes: Mapping[str, int], rows: int, depth: int) -> None:
        temporaries = {role: 4 * words for role, words in variant.temporaries.items()}
        self._add(title, variant.describe(self._resources, Kernel), {**sizes, **temporaries}, rows, depth)

    def _add(self, title: str, variant: plan.Variant, sizes: Mapping[str, int], rows: int, depth: int) -> None:
        """`sizes` has the bytes of each role but the state."""
        streamed = [role for role in sizes if role.startswith(("weights", "cache"))]
        size, copies = sum(sizes[role] for role in streamed), []
        for copy in range(min(-(-ROTATION_BYTES // size), MAX_COPIES)):
            # Buffers of a like size serve every case.
            roles = {role: f"{role}.{sizes[role].bit_length()}.{copy}" if role in streamed else role for role in sizes}
            for role, buffer in roles.items():
                self._resources.reserve(buffer, sizes[role], [buffer])
            copies.append(launches_of(variant, roles))
        name, needs = variant["name"], variant["needs"]
        self._cases.append(
            Case(work=title, variant=name, needs=needs, copies=copies, rows=rows, depth=depth, bytes=size)
        )


def plain_product(format: Format, rows: int, input: Input) -> Product:
    return Product(input, format, Store(padded(rows)), (range(rows),))


def stock_comparison(spec: Spec, format: Format, prompt_tokens: int, target: str = "webgpu") -> Suite:
    """Each matrix of a layer, for one token and for a batch: our variants, and the stock ones."""
    layer, builder = describe_weights(spec, format).layers[0], SuiteBuilder()
    for tokens in dict.fromkeys((1, min(prompt_tokens, MAX_TOKENS))):
        for matrix in layer:
            # Of a matrix that takes several bindings, one part stands for all.
            parts = -(-matrix.size // (webgpu.MAX_BINDING_BYTES * 7 // 8))
            # Our input's rotation is timed too. The stock kernels need none.
            input = Input(matrix.columns, rotated=matrix.rotated)
            work = plain_product(matrix.format, padded(matrix.rows // parts), input)
            title = f"{matrix.name.split('.')[-1]} {work.format.name} {work.rows}x{matrix.columns}, {tokens} tok"
            for variant in product_variants(target, work, tokens):
                builder.add_product(title, work, variant, tokens)
            builder.add_stock(title, work, tokens)
    return builder.finish()
