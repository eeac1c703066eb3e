"""Variants: the ways to carry out one operator, each a few launches over buffers that are named by their roles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kilnlm import plan
from kilnlm_compile.formats import Format
from kilnlm_compile.graph import Kernel, Resources
from kilnlm_compile.kernels.attention import Merge
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.epilogues import Epilogue
from kilnlm_compile.kernels.linear import Input, Linear
from kilnlm_compile.kernels.state import Heads

KernelMaker = Callable[[Template, tuple[str, ...], int], Kernel]
"""From a template, its bindings and its first row."""


@dataclass(frozen=True)
class Product:
    """A whole matrix product. Its roles are `x`, `gain` if the input has one, `weights.N` and the epilogue's."""

    input: Input
    format: Format
    epilogue: Epilogue
    parts: tuple[range, ...]
    """The rows that each buffer of weights holds."""
    epilogue_roles: tuple[str, ...] = ("out",)

    @property
    def rows(self) -> int:
        return self.parts[-1].stop


@dataclass(frozen=True)
class Step:
    template: Template
    roles: Mapping[str, str]
    """By binding, the state's aside."""
    first_row: int = 0


@dataclass(frozen=True)
class Variant:
    name: str
    steps: Sequence[Step]
    needs: Sequence[str] = ()
    """The features that a device must report."""
    temporaries: Mapping[str, int] = field(default_factory=dict)
    """The words of each further role, which only these steps see."""

    def describe(self, resources: Resources, kernel: KernelMaker) -> plan.Variant:
        launches = []
        for step in self.steps:
            bindings, roles = zip(*sorted({plan.STATE: plan.STATE, **step.roles}.items()), strict=True)
            launches.append(resources.launch(kernel(step.template, bindings, step.first_row), step.first_row, [*roles]))
        return {"name": self.name, "needs": list(self.needs), "launches": launches}


def product_variant(
    name: str,
    work: Product,
    multiply: Callable[[Linear], Template],
    *,
    prepare: tuple[Template, int] | None = None,
    needs: Sequence[str] = (),
) -> Variant:
    """One launch for each part. `prepare` is a kernel that transforms the input first, and the words that it writes."""
    input, steps = work.input, []
    source = {role: role for role in ("x", "gain")[: 1 + input.has_gain]}
    if prepare:
        steps.append(Step(prepare[0], source | {"out": "prepared"}))
        input, source = replace(input, norm_eps=None, rotated=False), {"x": "prepared"}
    for index, rows in enumerate(work.parts):
        roles = source | {"weights": f"weights.{index}"} | {role: role for role in work.epilogue_roles}
        steps.append(Step(multiply(Linear(input, work.format, len(rows), work.epilogue)), roles, rows.start))
    return Variant(name, steps, needs, {"prepared": prepare[1]} if prepare else {})


def attention_variant(
    name: str, heads: Heads, template: Template, *, splits: int = 1, rows: int = 1, merger: type[Merge] = Merge
) -> Variant:
    """Over the roles `queries`, `cache` and `out`. Splits of the context are merged, for up to `rows` tokens."""
    roles = {role: role for role in ("queries", "cache", "out")}
    if splits == 1:
        return Variant(name, [Step(template, roles)])
    merge = merger(heads, splits)
    steps = [Step(template, roles | {"out": "partial"}), Step(merge, {"partial": "partial", "out": "out"})]
    return Variant(name, steps, (), {"partial": rows * heads.queries * splits * merge.record})
