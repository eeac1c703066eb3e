"""Properties of rounding."""

import gguf
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kilnlm_compile.formats import FORMATS, Q4, Q8
from kilnlm_compile.quantize import quantize

quick = settings(max_examples=40, deadline=None, derandomize=True)


@st.composite
def matrices(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = draw(st.integers(1, 70)), 32 * draw(st.integers(1, 5))
    matrix = rng.standard_t(draw(st.sampled_from([3, 30])), shape).clip(-50, 50) * draw(st.sampled_from([0.01, 1, 100]))
    return (matrix * (rng.random(shape) < draw(st.sampled_from([0, 0.1, 1])))).astype(np.float32)


@quick
@given(matrices(), st.sampled_from([Q4, Q8]))
def test_plain_rounding_loses_no_more_than_llama_cpps(matrix, format):
    kind = gguf.GGMLQuantizationType[f"Q{format.bits}_0"]
    ours, theirs = quantize(matrix, format).values(), gguf.dequantize(gguf.quantize(matrix, kind), kind)
    # The slack is the rounding of a scale to f16.
    assert np.linalg.norm(ours - matrix) <= np.linalg.norm(theirs - matrix) + 5e-4 * np.linalg.norm(matrix)


@quick
@given(matrices(), st.sampled_from(list(FORMATS.values())))
def test_a_packed_matrix_has_the_size_that_plans_reserve(matrix, format):
    assert quantize(matrix, format).pack().nbytes == format.size(*matrix.shape)
