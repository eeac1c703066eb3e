"""The state buffer and the paged KV cache, as kernels see them."""

from dataclasses import dataclass

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.vectors import LOG2_E, Expr, greatest, select, split_index

PAGE = 32
SCALE_BYTES = 4
MAX_OUTPUTS = plan.MAX_OUTPUTS
OUTPUTS_AT = plan.HEADER_WORDS
TOKENS_AT = OUTPUTS_AT + MAX_OUTPUTS * plan.OUTPUT_WORDS


def state_layout(max_tokens: int, context: int, vocab_size: int = 0) -> plan.StateLayout:
    """The lists have room for every output's page table, token mask and entries."""
    sampler_words = -(-vocab_size // 32) + min(context + plan.MAX_BIASES, vocab_size) * plan.ENTRY_WORDS
    pages, lists_at = -(-context // PAGE), TOKENS_AT + max_tokens * plan.TOKEN_WORDS
    return {
        "max_tokens": max_tokens,
        "max_outputs": MAX_OUTPUTS,
        "page_size": PAGE,
        "pages": pages,
        "tokens_at": TOKENS_AT,
        "outputs_at": OUTPUTS_AT,
        "lists_at": lists_at,
        "words": lists_at + MAX_OUTPUTS * (pages + sampler_words),
    }


def window_pages(window: int, max_tokens: int) -> int:
    """A step writes all of its keys before its first token reads a window of them, which may start in mid-page."""
    return -(-(window + max_tokens) // PAGE) + 1


def details_at(output: Expr) -> Expr:
    """In the `sampled` buffer."""
    return MAX_OUTPUTS + output * plan.DETAIL_WORDS


class State:
    def __init__(self, k: Builder) -> None:
        self._k, self._words = k, k.buffer(plan.STATE, "int32")

    def word(self, at: Expr) -> Expr:
        return self._words[at]

    def rows(self, stage: plan.Stage) -> Expr:
        return self._words[plan.ROW_COUNT[stage]]

    def source(self, stage: plan.Stage, row: Expr) -> Expr:
        """The token that a row of this stage stands for."""
        return row if stage == "layers" else self.output(row, plan.OUTPUT_TOKEN)

    def token(self, token: Expr, field: int) -> Expr:
        return self._words[TOKENS_AT + field + token * plan.TOKEN_WORDS]

    def token_id(self, token: Expr) -> Expr:
        """A negative id names one of the last step's draws."""
        given = self._k.let(self.token(token, plan.TOKEN_ID))
        return self._k.let(select(given < 0, self._k.buffer(plan.SAMPLED, "int32")[greatest(-1 - given, 0)], given))

    def position(self, token: Expr) -> Expr:
        return self.token(token, plan.TOKEN_POSITION)

    def page_table(self, token: Expr) -> Expr:
        """Where the token's page table starts, which also identifies its sequence."""
        return self.token(token, plan.TOKEN_PAGE_TABLE)

    def page(self, heads: "Heads", table: Expr, index: Expr) -> Expr:
        entry = self._words[table + index]
        return entry >> plan.PAGE_BITS if heads.window else entry & 2**plan.PAGE_BITS - 1

    def place(self, heads: "Heads", token: Expr) -> tuple[Expr, Expr]:
        """The page and the slot that a token writes."""
        index, slot = map(self._k.let, split_index(self._k.let(self.position(token)), PAGE))
        return self._k.let(self.page(heads, self.page_table(token), index)), slot

    def copied_pages(self, heads: "Heads") -> tuple[Expr, Expr]:
        return self.page(heads, plan.COPY_FROM, 0), self.page(heads, plan.COPY_TO, 0)

    def is_long(self, token: Expr) -> Expr:
        return self.token(token, plan.TOKEN_LONG_ROPE) != 0

    def output(self, output: Expr, field: int) -> Expr:
        return self._words[OUTPUTS_AT + field + output * plan.OUTPUT_WORDS]


@dataclass(frozen=True)
class Heads:
    """The shape of attention, and with it of one layer's cache.

    The cache is `[page][KV head][keys, values]`, in elements that are f16. If it is `quantized` they are signed bytes,
    and a float32 scale for each slot's key, then one for each slot's value, follow them.
    """

    queries: int
    kv: int
    dim: int
    score_scale: float | None = None
    score_cap: float | None = None
    window: int | None = None
    """How many keys a token sees, its own included."""
    quantized: bool = False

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
    def element_bytes(self) -> int:
        return 1 if self.quantized else 2

    @property
    def head_elements(self) -> int:
        """Of one KV head in one page."""
        return 2 * PAGE * (self.dim + SCALE_BYTES * self.quantized)

    @property
    def page_bytes(self) -> int:
        return self.kv * self.head_elements * self.element_bytes

    def keys_at(self, page: Expr, head: Expr, unit: int = 1) -> Expr:
        """Where a head's keys start in a page, counted in units of that many elements."""
        return (page * self.kv + head) * (self.head_elements // unit)

    def values_at(self, page: Expr, head: Expr, unit: int = 1) -> Expr:
        return self.keys_at(page, head, unit) + PAGE * self.dim // unit

    def scales_at(self, page: Expr, head: Expr, unit: int = 1) -> Expr:
        return self.keys_at(page, head, unit) + 2 * PAGE * self.dim // unit

    def key_offset(self, slot: Expr, dim: Expr, key_run: int) -> Expr:
        """Keys are `[dim // run][slot][run]`, so that neighbouring lanes or threads read neighbouring keys."""
        # A dot product of bytes takes four at a time.
        run = max(key_run, 4) if self.quantized else key_run
        return (dim // run * PAGE + slot) * run + dim % run

    def value_offset(self, slot: Expr, dim: Expr, slot_run: int = 1) -> Expr:
        """Values are `[slot // run][dim][run]`."""
        return (slot // slot_run * self.dim + dim) * slot_run + slot % slot_run
