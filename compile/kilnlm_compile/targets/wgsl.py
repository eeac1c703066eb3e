"""Turns a kernel into WGSL."""

import re
from functools import lru_cache

import tvm
from tvm import tirx

from kilnlm import plan
from kilnlm_compile.graph import Kernel
from kilnlm_compile.kernels.gpu.builder import THREADS, GpuBuilder

ENTRY = "entry_point"


def build_kernel(name: str, kernel: Kernel) -> plan.Kernel:
    writes, source = _build(kernel)
    return {"writes": list(writes), "source": source.replace(ENTRY, name)}


# The WGSL targets have most of their kernels in common.
@lru_cache(maxsize=512)
def _build(kernel: Kernel) -> tuple[list[bool], str]:
    k = GpuBuilder(getattr(kernel.template, "threads", THREADS), kernel.first_row)
    function = k.function(ENTRY, kernel.template, kernel.bindings)
    target = tvm.target.Target({"kind": "webgpu", "max_shared_memory_per_block": plan.LARGE_WORKGROUP_BYTES})
    module = tirx.transform.LowerIntrin()(tvm.IRModule({ENTRY: function.with_attr("target", target)}))
    source = _shortened(strip_wgsl(tvm.get_global_func("target.build.webgpu")(module, target).inspect_source()))
    return k.writes(), "enable subgroups;\n" * ("quadBroadcast" in source) + source


def strip_wgsl(source: str) -> str:
    """TVM guards against a padded grid through a uniform buffer. Our grids are exact, so both go, with the layout."""
    source = re.sub(r"struct PODArgs \{.*?\}", "", source, flags=re.DOTALL)
    lines = (line.strip() for line in source.splitlines())
    return "\n".join(line for line in lines if line and "podArgs" not in line and not line.startswith("//"))


def with_relative_names(source: str) -> str:
    """Unrolled code then repeats byte for byte, which nearly halves its size once it is compressed."""
    numbers: dict[str, int] = {}

    def relative(name: re.Match[str]) -> str:
        if name[0] in numbers:
            return f"${len(numbers) - numbers[name[0]]}"
        numbers[name[0]] = len(numbers)
        return "$"

    return re.sub(r"\b[nrsv]\d+\b", relative, source)


def _shortened(source: str) -> str:
    """A page downloads this. TVM gives every literal a suffix, so a binding's type goes without saying."""
    source = re.sub(r"^(let \w+) : [\w<>]+ = ", r"\1=", source, flags=re.MULTILINE)
    source = re.sub(r"\bvec(\d)<([fiu])32>", r"vec\1\2", source)
    source = re.sub(r"\.?0*e\+00f\b", "f", source)
    # Beside a minus or an angle bracket, a space may be all that keeps two tokens apart.
    source = re.sub(r" ([*+&|^/]) |(,) ", r"\1\2", source)
    source = re.sub(r"(?<![\w>])\((v\d+)\)", r"\1", source)
    return re.sub(r"\b(vec4\w)\(([\w.+-]+),\2,\2,\2\)", r"\1(\2)", source)
