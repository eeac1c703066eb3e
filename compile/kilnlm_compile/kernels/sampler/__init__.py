"""The sampler, for every target. docs/sampling.md gives its stages and their order.

`Survey` makes the one pass over a row of logits, shared among many groups. `Sample` then runs the filters and the draw
in one group, over the few tokens that the survey shows to matter.
"""

from kilnlm_compile.kernels.sampler.sample import Sample
from kilnlm_compile.kernels.sampler.survey import Survey

__all__ = ["Sample", "Survey"]
