"""Finds the `wgpu` adapter for a target, and what it can do."""

from functools import cache
from typing import Any

import wgpu

from kilnlm.plan import F16, LARGE_WORKGROUP_BYTES, LARGE_WORKGROUP_THREADS, LARGE_WORKGROUPS, PACKED_DOT, SUBGROUPS

BACKENDS = {"vulkan": "Vulkan", "metal": "Metal"}
# By wgpu's names for them.
OPTIONAL_FEATURES = {"shader-f16": F16, "subgroup": SUBGROUPS}
LARGE_LIMITS = {
    "max-compute-workgroup-storage-size": LARGE_WORKGROUP_BYTES,
    "max-compute-workgroup-size-x": LARGE_WORKGROUP_THREADS,
    "max-compute-invocations-per-workgroup": LARGE_WORKGROUP_THREADS,
}
# Best first.
ADAPTER_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")


@cache
def find_adapter(target: str = "webgpu") -> Any | None:
    if target in BACKENDS:
        adapters = [
            each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] == BACKENDS[target]
        ]
        return next((each for kind in ADAPTER_TYPES for each in adapters if each.info["adapter_type"] == kind), None)
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        return None


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def features_of(adapter: Any) -> frozenset[str]:
    # wgpu compiles the packed dot product for every adapter, as plain arithmetic where there is no instruction.
    features = {PACKED_DOT, *(ours for theirs, ours in OPTIONAL_FEATURES.items() if theirs in adapter.features)}
    if all(adapter.limits[name] >= least for name, least in LARGE_LIMITS.items()):
        features.add(LARGE_WORKGROUPS)
    return frozenset(features)
