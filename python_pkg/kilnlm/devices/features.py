"""The instruction sets that this processor has and its system has turned on, by NumPy's names."""

from contextlib import suppress
from pathlib import Path

from kilnlm.devices.native import this_platform

CPU_INFO = Path("/proc/cpuinfo")
_HEADINGS = {"linux-x86_64": "flags", "linux-arm64": "Features"}
_SPELLINGS = {"fma": "FMA3", "avx512_vnni": "AVX512VNNI"}


def processor_features() -> set[str]:
    """NumPy knows them everywhere, but is slow to import, so it is asked only where the system does not list them."""
    platform = this_platform()
    if platform == "macos-arm64":
        return {"ASIMD", "ASIMDDP"}
    # Under an emulator the file may describe the host, and then has no such heading.
    with suppress(OSError), CPU_INFO.open() as lines:
        for heading, _, names in (line.partition(":") for line in lines):
            if heading.strip() == _HEADINGS.get(platform):
                return {_SPELLINGS.get(name, name.upper()) for name in names.split()}
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    return {name for name, present in __cpu_features__.items() if present}
