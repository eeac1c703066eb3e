"""The `sample` stage: the sampler's two launches, and their buffers."""

from kilnlm import plan
from kilnlm_compile.graph import Tensor
from kilnlm_compile.kernels.sampler import Sample, Survey
from kilnlm_compile.kernels.sampler.row import READINGS, Vocabulary
from kilnlm_compile.operators import Operators


def sampled(ops: Operators) -> Tensor:
    return ops.graph.persistent(plan.SAMPLED, ops.layout["max_outputs"] * plan.RESULT_WORDS)


def sample_from(ops: Operators, logits: Tensor, vocabulary: Vocabulary) -> None:
    buffers = {
        "logits": logits,
        "sampled": sampled(ops),
        "edited": ops.rows_of(vocabulary.stride),
        "survey": ops.rows_of(READINGS * vocabulary.survey_words),
        "notes": ops.rows_of(READINGS * vocabulary.note_words),
    }
    ops.launch(Survey(vocabulary), **buffers)
    ops.launch(Sample(vocabulary), **buffers)
