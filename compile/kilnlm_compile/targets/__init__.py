"""Targets: each turns the decoder into a plan and its kernels."""

import json
from collections.abc import Mapping, Sequence

from kilnlm.errors import KilnError
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets.linker import choose_platforms
from kilnlm_compile.weights import Weights

TARGETS = ("webgpu", "wasm", "cpu", "cuda", "vulkan", "metal")
DEFAULT_TARGETS = ("webgpu", "wasm", "cpu")


def check_targets(names: Sequence[str], platforms: Sequence[str] | None) -> None:
    for name in names:
        if name not in TARGETS:
            raise KilnError(f"There is no target {name!r}. The targets are {', '.join(TARGETS)}.")
    if "cpu" in names:
        choose_platforms(platforms)
    elif platforms is not None:
        raise KilnError("CPU platforms were given, but cpu is not among the targets.")


def build_target(
    name: str, spec: Spec, weights: Weights, context: int, platforms: Sequence[str] | None
) -> dict[str, bytes]:
    """The target's files, by their paths in the artifact."""
    # TVM takes seconds to import, which a refused request should not wait for.
    from kilnlm_compile.targets import cpu, cuda, wasm, webgpu

    plan: Mapping[str, object]
    if name == "cpu":
        plan, files = cpu.build(spec, weights, context, platforms)
    elif name == "wasm":
        plan, files = wasm.build(spec, weights, context)
    elif name == "cuda":
        plan, files = cuda.build(spec, weights, context), {}
    else:
        plan, files = webgpu.build(spec, weights, context, name), {}
    return files | {f"{name}/plan.json": json.dumps(plan, separators=(",", ":")).encode()}
