"""Writes down the choices that a plan leaves to the device: each operator's variants, its check, and how to time it."""

from collections.abc import Sequence
from dataclasses import dataclass

from kilnlm import plan
from kilnlm.tuning.variants import launches_of
from kilnlm_compile.graph import Resources
from kilnlm_compile.kernels.state import Heads
from kilnlm_compile.reference import attention_check, product_check
from kilnlm_compile.variants import KernelMaker, Product, Variant

# Attention is checked over enough keys for several rounds and splits, which costs less for one token than for many.
CHECK_DEPTH, BATCH_CHECK_DEPTH = 600, 70
TIMING_DEPTH = 2048


@dataclass(frozen=True)
class Choice:
    work: Product | Heads
    variants: Sequence[Variant]
    rows: int
    context: int

    def describe(self, resources: Resources, kernel: KernelMaker, key_run: int) -> plan.Choice:
        variants = [variant.describe(resources, kernel) for variant in self.variants]
        # The first variant's temporaries are planned with its program's. The others share a few spare buffers.
        for variant, described in zip(self.variants[1:], variants[1:], strict=True):
            spare = {role: f"scratch.{index}" for index, role in enumerate(variant.temporaries)}
            for role, name in spare.items():
                resources.reserve(name, 4 * variant.temporaries[role])
            described["launches"] = launches_of(described, spare)
        rows = min(self.rows, self.context)
        depth = min((self.context - rows) // 2, TIMING_DEPTH) if isinstance(self.work, Heads) else 0
        return {"variants": variants, "rows": rows, "depth": depth, "check": self._check(key_run)}

    def _check(self, key_run: int) -> plan.Check:
        # A whole tile of tokens, and the start of another.
        tile = max(step.template.grid[1] for variant in self.variants for step in variant.steps)
        tokens = min(tile + 1, self.rows, self.context)
        if isinstance(self.work, Product):
            return product_check(self.work, tokens, key_run)
        depth = min(CHECK_DEPTH if tokens <= 2 else BATCH_CHECK_DEPTH, self.context - tokens)
        return attention_check(self.work, tokens, depth, key_run)
