"""The host's copy of a plan's state buffer."""

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan


class HostState:
    """`tokens`, `outputs` and `pages` are views of `words`. It starts as one sequence that has every page in order."""

    def __init__(self, layout: plan.StateLayout) -> None:
        self.words = np.zeros(layout["pages_at"] + layout["pages"], np.int32)
        tokens, outputs = (self.words[layout["tokens_at"] :], self.words[layout["outputs_at"] :])
        self.tokens = tokens[: layout["max_tokens"] * plan.TOKEN_WORDS].reshape(-1, plan.TOKEN_WORDS)
        self.outputs = outputs[: layout["max_outputs"] * plan.OUTPUT_WORDS].reshape(-1, plan.OUTPUT_WORDS)
        self.pages = self.words[layout["pages_at"] :]
        self.pages[:] = range(layout["pages"])
        self.tokens[:, plan.TOKEN_PAGE_TABLE] = layout["pages_at"]

    def set_sampling(self, output: int, temperature: float, top_k: int, top_p: float, seed: int) -> None:
        record = self.outputs[output]
        record.view(np.float32)[[plan.OUTPUT_TEMPERATURE, plan.OUTPUT_TOP_P]] = temperature, top_p
        record[plan.OUTPUT_TOP_K] = top_k
        record.view(np.uint32)[[plan.OUTPUT_SEED_HIGH, plan.OUTPUT_SEED_LOW]] = divmod(seed % 2**64, 2**32)


def step_state(layout: plan.StateLayout, rows: int, depth: int) -> NDArray[np.int32]:
    """The state for a trial of any stage: `rows` tokens from position `depth`, and an output for each."""
    state = HostState(layout)
    state.words[[plan.TOKEN_COUNT, plan.OUTPUT_COUNT]] = rows, min(rows, len(state.outputs))
    state.tokens[:rows, plan.TOKEN_POSITION] = range(depth, depth + rows)
    state.outputs[:, plan.OUTPUT_TOKEN] = range(len(state.outputs))
    return state.words
