"""Takes any GPU from empty buffers to a model that is ready to step."""

from kilnlm.devices.base import Gpu, Tensors
from kilnlm.errors import KilnError
from kilnlm.kv_cache import is_enlarged
from kilnlm.plan import Plan
from kilnlm.tuning.records import recall, remember
from kilnlm.tuning.tuner import Outcome, Tuner
from kilnlm.tuning.variants import with_variants

BUDGET_SECONDS = 2.0


def start(gpu: Gpu, plan: Plan, tensors: Tensors, budget: float | None = None) -> dict[str, Outcome]:
    """Choose variants, bind the programs and upload the weights. `gpu` holds the plan's buffers, as zeros.

    With a `budget`, the choice is made afresh and not remembered. `math.inf` checks and times every usable variant.
    """
    outcomes = _choose(gpu, plan, budget) if plan.get("choices") else {}
    chosen = with_variants(plan, {name: outcome["variant"] for name, outcome in outcomes.items()})
    for name, reason in gpu.load(chosen["kernels"]).items():
        raise KilnError(f"{gpu.description} cannot compile the kernel {name}: {reason}")
    gpu.bind(chosen["stages"])
    for name, buffer in plan["buffers"].items():
        offset = 0
        for data in map(tensors, buffer["tensors"]):
            gpu.write(name, offset, data)
            offset += data.nbytes
    return outcomes


def too_little_memory(description: str, plan: Plan, free: int, overhead: int = 0) -> KilnError:
    needed = overhead + sum(buffer["bytes"] for buffer in plan["buffers"].values())
    return KilnError(
        f"{description} has too little free memory: the model needs {-(-needed // 10**6):,} MB, and "
        f"{free // 10**6:,} MB is free. {remedy(plan, 'a shorter --context or a smaller --quant')}"
    )


def remedy(plan: Plan, when_compiling: str) -> str:
    return "Give a smaller --cache-mb." if is_enlarged(plan) else f"Compile it with {when_compiling}."


def _choose(gpu: Gpu, plan: Plan, budget: float | None) -> dict[str, Outcome]:
    if budget is not None:
        return Tuner(gpu, plan, budget).choose()
    outcomes = recall(gpu, plan)
    if len(outcomes) < len(plan["choices"]):
        # A software adapter would spend the budget on a launch or two.
        tuner = Tuner(gpu, plan, 0 if gpu.software else BUDGET_SECONDS)
        outcomes |= tuner.choose(outcomes)
        remember(gpu, plan, {name: outcome for name, outcome in outcomes.items() if name not in tuner.hurried})
    return outcomes
