"""The host's copy of a plan's state buffer."""

from array import array

from kilnlm import plan
from kilnlm.memory import zeros


class HostState:
    """`tokens` and `outputs` are tables in `words`. After them come lists, such as page tables, which a step adds."""

    def __init__(self, layout: plan.StateLayout) -> None:
        self.words = zeros(4 * layout["words"]).cast("i")
        self._tokens_at, self._outputs_at = layout["tokens_at"], layout["outputs_at"]
        self.tokens = self._table(self._tokens_at, layout["max_tokens"], plan.TOKEN_WORDS)
        self.outputs = self._table(self._outputs_at, layout["max_outputs"], plan.OUTPUT_WORDS)
        self._lists_at = self._end = layout["lists_at"]

    def set_tokens(self, records: list[int]) -> None:
        """The first rows of `tokens`, one after another."""
        self.words[self._tokens_at : self._tokens_at + len(records)] = array("i", records)
        self.words[plan.TOKEN_COUNT] = len(records) // plan.TOKEN_WORDS

    def set_sources(self, rows: list[int]) -> None:
        """Which of the tokens have an output."""
        for output, row in enumerate(rows):
            self.outputs[output, plan.OUTPUT_TOKEN] = row
        self.words[plan.OUTPUT_COUNT] = len(rows)

    def output(self, index: int) -> memoryview:
        start = self._outputs_at + index * plan.OUTPUT_WORDS
        return self.words[start : start + plan.OUTPUT_WORDS]

    def clear_lists(self) -> None:
        self._end = self._lists_at

    def add_list(self, words: "memoryview | array[int]") -> int:
        """Returns its offset."""
        start, self._end = self._end, self._end + len(words)
        self.words[start : self._end] = words
        return start

    def used(self) -> memoryview:
        return self.words[: self._end]

    def _table(self, start: int, rows: int, columns: int) -> memoryview:
        return self.words[start : start + rows * columns].cast("B").cast("i", (rows, columns))


def step_state(layout: plan.StateLayout, rows: int, depth: int) -> memoryview:
    """The state for a trial of any stage: `rows` tokens from position `depth`, and an output for each."""
    state, ring = HostState(layout), layout.get("window_pages", layout["pages"])
    # The sequence has the whole cache to itself. Sliding layers go round theirs.
    table = state.add_list(array("i", (page | page % ring << plan.PAGE_BITS for page in range(layout["pages"]))))
    state.set_tokens([word for position in range(depth, depth + rows) for word in (0, position, table, 0)])
    state.set_sources(list(range(min(rows, layout["max_outputs"]))))
    return state.used()
