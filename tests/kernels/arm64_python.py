"""An arm64 Python under qemu-user, from Debian's packages and PyPI's wheels. Run this file to fetch it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
ROOT = REPOSITORY / "build" / "arm64"
WHEELS = ("numpy", "tokenizers")


def arm64_command(processor):
    import pytest

    pythons = sorted(ROOT.glob("usr/bin/python3.*"))
    if not pythons or not shutil.which("qemu-aarch64"):
        if os.environ.get("CI"):
            pytest.fail("CI must run the arm64 kernels.")
        pytest.skip(f"needs qemu-user, and `python {Path(__file__).relative_to(REPOSITORY)}` on Debian")
    path = f"PYTHONPATH={ROOT / 'wheels'}:{REPOSITORY / 'python_pkg'}"
    return ["qemu-aarch64", "-cpu", processor, "-L", ROOT, "-E", f"PYTHONHOME={ROOT / 'usr'}", "-E", path, pythons[0]]


def fetch():
    """Unpacks beside the project. The system's own packages and lists are not touched."""
    from importlib.metadata import version

    for folder in ("lists/partial", "cache/archives/partial"):
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
    (ROOT / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Debug::NoLocking": "true",
        "Dir::State::Lists": ROOT / "lists",
        "Dir::State::status": ROOT / "status",
        "Dir::Cache": ROOT / "cache",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"], check=True)
    for package in ROOT.glob("cache/archives/*.deb"):
        subprocess.run(["dpkg", "-x", package, ROOT], check=True)
    if not (ROOT / "lib").exists():
        (ROOT / "lib").symlink_to("usr/lib")

    python = min(ROOT.glob("usr/bin/python3.*")).name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 27, 28)]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--no-deps", "--only-binary=:all:", *platforms]
    pinned = [f"{name}=={version(name)}" for name in WHEELS]
    subprocess.run([*pip, "--python-version", python, "--target", ROOT / "wheels", *pinned], check=True)


if __name__ == "__main__":
    fetch()
