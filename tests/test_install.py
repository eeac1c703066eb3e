"""The package works when installed outside the checkout, with only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from commands import fail, succeed

CHECKOUT = Path(__file__).parents[1]
PROMPT = ["--prompt", "Hello", "--temperature", "0", "--max-tokens", "8", "--ignore-eos"]


def call(*line, **options):
    result = subprocess.run(line, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """Runs pip for some Python, on what looks like a machine with no Node."""
    broken = tmp_path_factory.mktemp("bin")
    for name in "node", "npm":
        (broken / name).symlink_to(shutil.which("false"))
    environment = os.environ | {"PATH": f"{broken}{os.pathsep}{os.environ['PATH']}"}
    return lambda python, *arguments: call(sys.executable, "-m", "pip", "--python", python, *arguments, env=environment)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted work is tested and built files are not."""
    folder = tmp_path_factory.mktemp("repository")
    call("git", "init", folder)
    call("git", "--work-tree", CHECKOUT, "add", "--all", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false", "commit", "-m.", cwd=folder)
    # pip 23 wants a host in the URL of a named requirement.
    return f"git+file://localhost{folder}"


@pytest.fixture(scope="module")
def wheel(pip, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, repository)
    (path,) = folder.iterdir()
    return path.as_uri()


@pytest.fixture(scope="module")
def compiler_python(tmp_path_factory):
    """Shared between cases, since the compiler's dependencies are large."""
    return empty_python(tmp_path_factory.mktemp("venv"))


def empty_python(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def check_run_and_site(python, artifact, expected, folder):
    for device in "cpu", "webgpu":
        line = ["run", "--device", device, *PROMPT]
        assert succeed(*line, artifact, python=python, cwd=folder).stdout == succeed(*line, expected).stdout
    call(python.with_name("kilnlm"), "site", artifact, "-o", "site", cwd=folder)
    assert {"index.html", "kilnlm.js", "models.json"} <= {path.name for path in (folder / "site").iterdir()}


def test_the_base_install_runs_artifacts_without_tvm(pip, wheel, tiny_checkpoint, tiny_artifact, tmp_path):
    python = empty_python(tmp_path / "venv")
    pip(python, "install", "--no-compile", wheel)
    assert "tvm" not in pip(python, "list")
    check_run_and_site(python, tiny_artifact, tiny_artifact, tmp_path)
    for line in ["compile", tiny_checkpoint, "-o", "out"], ["run", tiny_checkpoint, *PROMPT]:
        assert "`compile` extra" in fail(*line, python=python, cwd=tmp_path)


@pytest.mark.parametrize("origin", ["wheel", pytest.param("repository", marks=pytest.mark.thorough)])
def test_the_compile_extra(origin, request, pip, compiler_python, tiny_checkpoint, tiny_artifact, tmp_path):
    pip(compiler_python, "uninstall", "--yes", "kilnlm")
    pip(compiler_python, "install", "--no-compile", f"kilnlm[compile] @ {request.getfixturevalue(origin)}")
    # With an empty PATH, no C compiler or linker of this machine can help.
    bare = os.environ | {"PATH": ""}
    succeed("compile", tiny_checkpoint, "-o", "out", python=compiler_python, cwd=tmp_path, env=bare)
    check_run_and_site(compiler_python, "out", tiny_artifact, tmp_path)
    script = (
        "from kilnlm_compile.chat_templates import built_in_template; print(built_in_template(['AquilaChat-7B'], ''))"
    )
    assert "###Human" in call(compiler_python, "-c", script, cwd=tmp_path)
