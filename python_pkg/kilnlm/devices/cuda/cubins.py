"""Compiles CUDA source for one architecture, through NVRTC and a cache on disk."""

import contextlib
import hashlib

from cuda.bindings import nvrtc

from kilnlm.devices.base import NoDeviceError
from kilnlm.user_cache import cache_folder, keep

DIGEST_BYTES = 32
# Exact division and roots are subroutine calls. These are good to two units in the last place.
OPTIONS = b"--prec-div=false", b"--prec-sqrt=false", b"--ptxas-options=--verbose"


class CompileError(Exception):
    pass


def compiler_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise NoDeviceError('NVRTC was not found. It comes with: pip install "kilnlm[cuda]".') from error
    return f"NVRTC {major}.{minor}"


def cached_cubin(source: str, architecture: int) -> bytes:
    key = hashlib.sha256(repr((source, OPTIONS, compiler_version())).encode()).hexdigest()[:32]
    path = cache_folder() / "cuda" / f"sm_{architecture}-{key}"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        # The driver is not told a cubin's size, so a damaged one could crash it.
        if content[:DIGEST_BYTES] == hashlib.sha256(content[DIGEST_BYTES:]).digest():
            return content[DIGEST_BYTES:]
    cubin, _ = compile_cubin(source, architecture)
    keep(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code, and the assembler's report of its registers and memory."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), *OPTIONS]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(" ".join(report.split()) or status.name)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)
