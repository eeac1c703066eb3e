"""Links object code into a shared library for any platform, with the linkers in the `ziglang` wheel."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.devices.native import this_platform
from kilnlm.errors import KilnError


@dataclass(frozen=True)
class Platform:
    system: str
    architecture: str

    @property
    def name(self) -> str:
        return f"{self.system}-{self.architecture}"

    @property
    def processor(self) -> str:
        return "aarch64" if self.architecture == "arm64" else self.architecture

    @property
    def triple(self) -> str:
        vendor_and_system = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0", "windows": "w64-windows-gnu"}
        return f"{self.processor}-{vendor_and_system[self.system]}"

    @property
    def suffix(self) -> str:
        return {"linux": ".so", "macos": ".dylib", "windows": ".dll"}[self.system]


PLATFORMS = {
    platform.name: platform
    for system in ("linux", "macos", "windows")
    for platform in (Platform(system, "x86_64"), Platform(system, "arm64"))
}


def choose_platforms(names: Sequence[str] | None) -> list[Platform]:
    names = names or [this_platform()]
    for name in names:
        if name not in PLATFORMS and name != "all":
            raise KilnError(f"There are no CPU kernels for {name!r}. The platforms are {', '.join(PLATFORMS)} and all.")
    return [platform for name, platform in PLATFORMS.items() if name in names or "all" in names]


def link(module: Any, exports: Sequence[str], platform: Platform) -> bytes:
    """A library that imports nothing, from a TVM LLVM module."""
    output = f"kernels{platform.suffix}"
    commands = {
        # The largest page size of any Linux on arm64.
        "linux": ["ld.lld", "-shared", "--no-undefined", "-s", "-z", "max-page-size=65536", "-o", output],
        "macos": [
            *("build-lib", "-dynamic", "-target", f"{platform.processor}-macos.11.0", "-fstrip", "-fno-compiler-rt"),
            *("--cache-dir", ".", "--global-cache-dir", ".", "--name", "kernels", f"-femit-bin={output}"),
        ],
        "windows": ["lld-link", "-dll", "-noentry", "-Brepro", f"-out:{output}", *(f"-export:{n}" for n in exports)],
    }
    return run_linker(module, commands[platform.system], output, platform.name)


def run_linker(module: Any, arguments: Sequence[str], output: str, system: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(str(Path(folder, "kernels.o")))
        command = [sys.executable, "-m", "ziglang", *arguments, "kernels.o"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise KilnError(f"Could not link the kernels for {system}: {result.stderr.strip()}")
        return Path(folder, output).read_bytes()
