"""How likely the model finds tokens that it is given."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kilnlm.errors import KilnError
from kilnlm.jobs import Scoring
from kilnlm.sampling import Draw

MAX_TOP = 20


class LogprobsJob(Scoring):
    """Keeps a few numbers of each row of logits, which for a whole prompt would take gigabytes."""

    def __init__(self, tokens: Sequence[int], top: int) -> None:
        if type(top) is not int or not 0 <= top <= MAX_TOP:
            raise KilnError(f"top must be an integer from 0 to {MAX_TOP}, not {top!r}.")
        draws = self.draws = list[Draw]()

        def receive(first: int, logits: NDArray[np.float32]) -> None:
            following = tokens[first + 1 : first + 1 + len(logits)]
            draws[first:] = (_scored(row, token, top) for row, token in zip(logits, following, strict=False))

        super().__init__(tokens, 0, receive)


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _scored(logits: NDArray[np.float32], token: int, top: int) -> Draw:
    logprobs = log_softmax(logits)
    likeliest = sorted(np.argpartition(-logits, top)[:top].tolist(), key=lambda each: -logprobs[each]) if top else []
    return Draw(token, float(logprobs[token]), [(each, float(logprobs[each])) for each in likeliest])
