"""Random mixes of all the sampler's stages, on this machine's best instruction set."""

from functools import cache

import numpy as np
import pytest
from kernel_rig import CONTEXT, Rig
from kernel_runner import check, runs_here
from sampler_cases import LARGE, sampling

from kilnlm.devices.native import this_platform
from kilnlm_compile.graph import Resources
from kilnlm_compile.kernels.cpu.isa import ISAS
from kilnlm_compile.operators import Bounds
from kilnlm_compile.targets import cpu
from kilnlm_compile.targets.linker import PLATFORMS

CHOICES = {
    "temperature": [0, 0.3, 1, 4],
    "top_k": [2, 40, 900, LARGE - 1],
    "tfs_z": [0, 0.5, 0.97],
    "typical_p": [0, 0.3, 0.95],
    "top_p": [0, 0.4, 0.96],
    "min_p": [1e-6, 0.1, 1],
    "mirostat": [1, 2],
    "mirostat_tau": [0, 2, 8],
    "repetition_penalty": [0.7, 3],
    "frequency_penalty": [-1, 2],
    "repeat_last_n": [0, 2, 16],
    "logprobs": [True],
    "spread": [0.1, 1, 12],
    "shift": [-40, 25],
    "rounded": [True],
    "allowed": [1e-9, 0.3],
    "biased": [True],
    "in_flight": [True],
}
KERNELS = {}


@cache
def library():
    host = PLATFORMS[this_platform()]
    needs = {
        isa: {"platform": host.name, "features": isa.features} for isa in ISAS if isa.architecture == host.architecture
    }
    isa = next(isa for isa in needs if runs_here({"library": needs[isa]}))
    described, code, _ = cpu.build_library({name: kernel for kernel, name in KERNELS.items()}, isa, host)
    return {"library": described, "code": code}


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(4, 80))])
def test_a_mix_of_stages_matches_numpy(seed, tmp_path):
    rng = np.random.default_rng(seed)
    settings = [
        {"temperature": 0.8}
        | {name: values[rng.integers(len(values))] for name, values in CHOICES.items() if rng.random() < 0.3}
        for _ in range(16)
    ]
    resources = Resources(kernels=KERNELS)
    rig = Rig(cpu.CpuOperators, resources, Bounds(32, CONTEXT), 1, 0)
    rows = sampling(rig, 0, size=LARGE, settings=settings)
    plan = {"buffers": resources.buffers, "stages": {"layers": [{"launches": rig.ops.graph.lower()}]}}
    case = {"plan": plan, "rows": rows, "state": rig.state, "contents": rig.contents, "expected": rig.expected}
    print(*enumerate(settings), sep="\n")
    check(library(), case, tmp_path)
