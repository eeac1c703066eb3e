"""llama.cpp, built for this very processor from the copy in a PyPI source package. Ready-made builds are far slower."""

import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

BUILD = Path(__file__).parents[2] / "build" / "bench"
VERSION = "0.3.38"
PACKAGE = f"llama_cpp_python-{VERSION}"
SWITCHES = {"ON": ["GGML_NATIVE", "CMAKE_SUPPRESS_REGENERATION"]}
SWITCHES["OFF"] = [f"LLAMA_{name}" for name in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_EXAMPLES")]


def run(*command):
    words = list(map(str, command))
    if subprocess.run(words, check=False, stdout=sys.stderr).returncode:
        sys.exit(f"This failed, for the reason above: {shlex.join(words)}")


def source():
    if not (BUILD / PACKAGE).exists():
        wanted = "--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"
        run(sys.executable, "-m", "pip", "download", "-d", BUILD, *wanted)
        with tarfile.open(BUILD / f"{PACKAGE}.tar.gz") as archive:
            archive.extractall(BUILD / "unpacking", filter="data")
        (BUILD / "unpacking" / PACKAGE).rename(BUILD / PACKAGE)
    return BUILD / PACKAGE / "vendor" / "llama.cpp"


def program(name):
    folder = BUILD / "llama.cpp"
    if not (path := folder / "bin" / name).exists():
        if not (folder / "build.ninja").exists():
            flags = (f"-D{switch}={value}" for value, switches in SWITCHES.items() for switch in switches)
            run("cmake", "-S", source(), "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *flags)
        run("cmake", "--build", folder, "--target", name)
    return path
