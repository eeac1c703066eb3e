"""Builds suites of single WGSL kernels for `kilnlm.bench.kernels` to time. A suite runs without TVM."""

from collections.abc import Mapping
from dataclasses import replace

from kilnlm import plan
from kilnlm.bench.kernels import Case, Suite
from kilnlm_compile.formats import Format, padded
from kilnlm_compile.graph import Kernel, Resources
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.epilogues import Store
from kilnlm_compile.kernels.linear import Input, Linear
from kilnlm_compile.kernels.state import state_layout
from kilnlm_compile.spec import Spec
from kilnlm_compile.stock import stock_product
from kilnlm_compile.targets import webgpu
from kilnlm_compile.weights import describe_weights

MAX_TOKENS = 512
MAX_CONTEXT = 8192
# Launches take turns over this much of their large operand, which is more than any GPU's cache holds.
ROTATION_BYTES = 160 * 2**20
MAX_COPIES = 64


class SuiteBuilder:
    def __init__(self) -> None:
        self._resources, self._layout = Resources(), state_layout(MAX_TOKENS, MAX_CONTEXT)
        self._resources.reserve(plan.STATE, 4 * (self._layout["pages_at"] + self._layout["pages"]))
        self._kernels: dict[str, plan.Kernel] = {}
        self._cases: list[Case] = []

    def add(
        self, work: str, variant: str, template: Template, sizes: Mapping[str, int], rows: int, depth: int = 0
    ) -> None:
        """`sizes` has the bytes of each binding but the state."""
        name, bindings = f"k{len(self._kernels)}", tuple(sorted([*sizes, plan.STATE]))
        kernel = webgpu.build_kernel(name, Kernel(template, bindings))
        ordered = {binding: sizes.get(binding, 0) for binding in bindings}
        self._add(work, variant, kernel, template.grid, ordered, rows, depth)

    def add_product(self, work: str, variant: str, template: Template, op: Linear, tokens: int) -> None:
        sizes = {"weights": op.format.size(op.rows, op.input.columns), "x": 4 * tokens * op.input.columns}
        gain = {"gain": 4 * op.input.columns} if op.input.has_gain else {}
        self.add(work, variant, template, sizes | gain | {"out": 4 * tokens * padded(op.rows)}, tokens)

    def add_stock(self, work: str, op: Linear, tokens: int) -> None:
        for variant, dtype in (("dlight f32", "float32"), ("dlight f16", "float16")):
            stock = stock_product(f"k{len(self._kernels)}", op.format, op.rows, op.input.columns, tokens, dtype)
            if max(stock.sizes.values()) <= webgpu.MAX_BINDING_BYTES:
                self._add(work, variant, stock.kernel, (stock.grid[0], 1), stock.sizes, stock.grid[1], 0)

    def finish(self) -> Suite:
        return {
            "buffers": self._resources.buffers,
            "kernels": self._kernels,
            "state": self._layout,
            "cases": self._cases,
        }

    def _add(
        self,
        work: str,
        variant: str,
        kernel: plan.Kernel,
        grid: tuple[int, int],
        sizes: Mapping[str, int],
        rows: int,
        depth: int,
    ) -> None:
        name = f"k{len(self._kernels)}"
        self._kernels[name] = kernel
        streamed = [binding for binding in sizes if binding.startswith(("weights", "cache"))]
        size = sum(sizes[binding] for binding in streamed)
        copies: list[list[plan.Launch]] = []
        for copy in range(min(-(-ROTATION_BYTES // size), MAX_COPIES) if size else 1):
            # Buffers of a like size serve every case.
            buffers = [f"{b}.{sizes[b].bit_length()}.{copy}" if b in streamed else b for b in sizes]
            for buffer, needed in zip(buffers, sizes.values(), strict=True):
                self._resources.reserve(buffer, needed, [] if buffer == plan.STATE else [buffer])
            copies.append([{"kernel": name, "buffers": buffers, "groups": grid[0], "rows_per_group": grid[1]}])
        needs = [plan.F16] if "enable f16" in kernel["source"] else []
        self._cases.append(
            {
                "work": work,
                "variant": variant,
                "needs": needs,
                "copies": copies,
                "rows": rows,
                "depth": depth,
                "bytes": size,
            }
        )


def plain_product(format: Format, rows: int, columns: int) -> Linear:
    return Linear(Input(columns), format, rows, Store(padded(rows)))


def stock_comparison(spec: Spec, format: Format, prompt_tokens: int) -> Suite:
    """Each matrix of a layer, for one token and for a batch: the kernel that we choose, and the stock ones."""
    layer, builder = describe_weights(spec, format).layers[0], SuiteBuilder()
    for tokens in dict.fromkeys((1, min(prompt_tokens, MAX_TOKENS))):
        for matrix in layer:
            # Of a matrix that takes several bindings, one part stands for all.
            parts = -(-matrix.size // (webgpu.MAX_BINDING_BYTES * 7 // 8))
            op = plain_product(matrix.format, padded(matrix.rows // parts), matrix.columns)
            work = f"{matrix.name.split('.')[-1]} {op.format.name} {op.rows}x{matrix.columns}, {tokens} tok"
            # The transform that decoding fuses is timed too. The stock kernels need none.
            ours = replace(op, input=Input(matrix.columns, rotated=matrix.rotated and tokens <= webgpu.FEW_TOKENS))
            builder.add_product(work, "kilnlm", webgpu.choose_product(ours, tokens), ours, tokens)
            builder.add_stock(work, op, tokens)
    return builder.finish()
