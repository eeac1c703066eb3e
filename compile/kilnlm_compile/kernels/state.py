"""The state buffer and the paged KV cache, as kernels see them."""

from dataclasses import dataclass

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.vectors import LOG2_E, Expr, bitcast

PAGE = 32
MAX_OUTPUTS = 32
OUTPUTS_AT = plan.HEADER_WORDS
TOKENS_AT = OUTPUTS_AT + MAX_OUTPUTS * plan.OUTPUT_WORDS


def state_layout(max_tokens: int, context: int) -> plan.StateLayout:
    pages, lists_at = -(-context // PAGE), TOKENS_AT + max_tokens * plan.TOKEN_WORDS
    return {
        "max_tokens": max_tokens,
        "max_outputs": MAX_OUTPUTS,
        "page_size": PAGE,
        "pages": pages,
        "tokens_at": TOKENS_AT,
        "outputs_at": OUTPUTS_AT,
        "lists_at": lists_at,
        "words": lists_at + MAX_OUTPUTS * pages,
    }


def window_pages(window: int, max_tokens: int) -> int:
    """A step writes all of its keys before its first token reads a window of them, which may start in mid-page."""
    return -(-(window + max_tokens) // PAGE) + 1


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

    def page(self, heads: "Heads", table: Expr, index: Expr) -> Expr:
        entry = self._words[table + index]
        return entry >> plan.PAGE_BITS if heads.window else entry & 2**plan.PAGE_BITS - 1

    def copied_pages(self, heads: "Heads") -> tuple[Expr, Expr]:
        return self.page(heads, plan.COPY_FROM, 0), self.page(heads, plan.COPY_TO, 0)

    def is_long(self, token: Expr) -> Expr:
        return self.token(token, plan.TOKEN_LONG_ROPE) != 0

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
    score_scale: float | None = None
    score_cap: float | None = None
    window: int | None = None
    """How many keys a token sees, its own included."""

    @property
    def query_scale(self) -> float:
        """Scores are in base 2, so that softmax is a plain `exp2`."""
        return LOG2_E * (self.score_scale or self.dim**-0.5)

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
