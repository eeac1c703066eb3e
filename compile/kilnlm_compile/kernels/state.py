"""The state buffer and the paged KV cache, as kernels see them."""

from dataclasses import dataclass

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.vectors import Expr, bitcast

PAGE = 32
MAX_OUTPUTS = 32
OUTPUTS_AT = 2
TOKENS_AT = OUTPUTS_AT + MAX_OUTPUTS * plan.OUTPUT_WORDS


def state_layout(max_tokens: int, context: int) -> plan.StateLayout:
    return {
        "max_tokens": max_tokens,
        "max_outputs": MAX_OUTPUTS,
        "page_size": PAGE,
        "pages": -(-context // PAGE),
        "tokens_at": TOKENS_AT,
        "outputs_at": OUTPUTS_AT,
        "pages_at": TOKENS_AT + max_tokens * plan.TOKEN_WORDS,
    }


class State:
    def __init__(self, k: Builder) -> None:
        self._words = k.buffer(plan.STATE, "int32")

    def rows(self, stage: plan.Stage) -> Expr:
        return self._words[plan.ROW_COUNT[stage]]

    def source(self, stage: plan.Stage, row: Expr) -> Expr:
        """The token that a row of this stage stands for."""
        return row if stage == "layers" else self.output(row, plan.OUTPUT_TOKEN)

    def token(self, token: Expr, field: int) -> Expr:
        return self._words[TOKENS_AT + field + token * plan.TOKEN_WORDS]

    def position(self, token: Expr) -> Expr:
        return self.token(token, plan.TOKEN_POSITION)

    def page_table(self, token: Expr) -> Expr:
        """Where the token's page table starts, which also identifies its sequence."""
        return self.token(token, plan.TOKEN_PAGE_TABLE)

    def page(self, table: Expr, index: Expr) -> Expr:
        return self._words[table + index]

    def output(self, output: Expr, field: int, dtype: str = "int32") -> Expr:
        word = self._words[OUTPUTS_AT + field + output * plan.OUTPUT_WORDS]
        return word if dtype == "int32" else bitcast(dtype, word)


@dataclass(frozen=True)
class Heads:
    """The shape of attention, and with it of one layer's cache.

    The cache is f16, `[page][KV head][keys, values]`. Values are `[slot][dim]`. Keys are `[dim // run][slot][run]`,
    for the builder's `key_run`, so that neighbouring lanes or threads read neighbouring keys.
    """

    queries: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def width(self) -> int:
        return self.queries * self.dim

    @property
    def page_halves(self) -> int:
        return self.kv * 2 * PAGE * self.dim

    def keys_at(self, page: Expr, head: Expr, unit: int = 1) -> Expr:
        """Where a head's keys start in a page, counted in units of that many halves."""
        return (page * self.kv + head) * (2 * PAGE * self.dim // unit)

    def values_at(self, page: Expr, head: Expr, unit: int = 1) -> Expr:
        return self.keys_at(page, head, unit) + PAGE * self.dim // unit
