"""The instruction sets that this process may use, by NumPy's names. It has none for SSE4A, which is only a hint."""

import ctypes

from kilnlm.devices.native import this_platform

# As in glibc's <sys/platform/x86.h>: its number for a leaf of CPUID, a register, and a bit.
_LEAF_1, _LEAF_7, _LEAF_80000001 = range(3)
_ACTIVE_EBX, _ACTIVE_ECX = 5, 6
_X86 = {
    "FMA3": (_LEAF_1, _ACTIVE_ECX, 12),
    "F16C": (_LEAF_1, _ACTIVE_ECX, 29),
    "SSE4A": (_LEAF_80000001, _ACTIVE_ECX, 6),
    "AVX2": (_LEAF_7, _ACTIVE_EBX, 5),
    "AVX512F": (_LEAF_7, _ACTIVE_EBX, 16),
    "AVX512DQ": (_LEAF_7, _ACTIVE_EBX, 17),
    "AVX512BW": (_LEAF_7, _ACTIVE_EBX, 30),
    "AVX512VL": (_LEAF_7, _ACTIVE_EBX, 31),
    "AVX512VNNI": (_LEAF_7, _ACTIVE_ECX, 11),
}
_AT_HWCAP = 16
_ARM = {"ASIMD": 1, "ASIMDDP": 20}


def processor_features() -> set[str]:
    """NumPy knows them everywhere, but is slow to import, so it is asked only where the system has no call for them.

    /proc/cpuinfo would not do: under an emulator it describes the host.
    """
    platform = this_platform()
    if platform == "macos-arm64":
        return set(_ARM)
    if platform == "linux-arm64":
        bits = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
        return {name for name, bit in _ARM.items() if bits >> bit & 1}
    if platform == "linux-x86_64" and (read := getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)):
        read.restype = ctypes.POINTER(ctypes.c_uint32)
        return {name for name, (leaf, register, bit) in _X86.items() if read(leaf)[register] >> bit & 1}
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    return {name for name, present in __cpu_features__.items() if present}
