"""An output folder is replaced whole or not at all, and never at the cost of someone's files."""

import resource
import signal
from pathlib import Path

import pytest

from checkpoints import folder_contents
from commands import fail, started
from kilnlm import KilnError
from kilnlm.artifact import artifact_files
from kilnlm.staging import staged_folder
from kilnlm_compile.pipeline import compile_model

QUICK = ("--target", "webgpu", "--no-calibrate")


@pytest.fixture
def earlier(tiny_checkpoint, tmp_path):
    return compile_model(tiny_checkpoint, tmp_path / "out", targets=(), quant="q8").folder


@pytest.fixture
def stays_whole(earlier):
    before = folder_contents(earlier)
    yield
    assert list(earlier.parent.iterdir()) == [earlier]
    assert folder_contents(earlier) == before


def test_an_earlier_artifact_is_replaced_even_if_files_are_missing(tiny_checkpoint, earlier):
    (earlier / "tokenizer.json").unlink()
    (earlier / ".DS_Store").touch()
    artifact = compile_model(tiny_checkpoint, earlier, targets=(), calibrate=False)
    assert artifact.manifest["quant"] == "q4"
    assert set(folder_contents(earlier)) == {"kilnlm.json", *artifact.manifest["files"]}
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_link_keeps_leading_to_the_output(tiny_checkpoint, earlier, tmp_path):
    (tmp_path / "link").symlink_to(earlier)
    compile_model(tiny_checkpoint, tmp_path / "link", targets=(), calibrate=False)
    assert (tmp_path / "link").readlink() == earlier
    assert '"quant": "q4"' in (earlier / "kilnlm.json").read_text()


@pytest.mark.parametrize("name", ["notes.txt", "weights/notes.txt", ".git/HEAD", "kilnlm.json"])
def test_someones_file_is_refused_before_the_model_is_looked_for(earlier, tmp_path, name):
    for output in earlier, tmp_path / "plain":
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text("mine")
        before = folder_contents(output)
        with pytest.raises(KilnError, match=f"{output.name} holds.*{name.split('/')[0]}"):
            compile_model(tmp_path / "absent", output)
        assert folder_contents(output) == before


def test_a_file_saved_during_the_work_survives(earlier):
    with pytest.raises(KilnError, match=r"notes\.txt"), staged_folder(earlier, artifact_files):
        (earlier / "notes.txt").write_text("mine")
    assert (earlier / "notes.txt").read_text() == "mine"


def test_missing_parents_are_made_only_for_a_result(tmp_path):
    output = tmp_path / "new" / "newer" / "out"
    with pytest.raises(KilnError, match="There is no folder"):
        compile_model(tmp_path / "absent", output)
    assert not any(tmp_path.iterdir())
    with staged_folder(output, artifact_files) as folder:
        # Not higher up, where the cache sweeps out older versions while another process may still be compiling.
        assert folder.is_relative_to(output.parent)
        (folder / "file").write_text("new")
    assert folder_contents(tmp_path) == {"new/newer/out/file": b"new"}
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]


def test_a_file_or_the_current_folder_is_no_output(earlier, stays_whole, monkeypatch):
    monkeypatch.chdir(earlier)
    for output, message in ("kilnlm.json", "is a file"), (".", "current folder"), ("kilnlm.json/x", "Cannot write"):
        with pytest.raises(KilnError, match=message), staged_folder(Path(output), artifact_files):
            pytest.fail("The work began.")


def test_an_interrupt_between_the_two_renames(earlier, stays_whole, monkeypatch):
    rename = Path.rename

    def interrupt_after_moving_away(source, target):
        rename(source, target)
        if source == earlier:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt_after_moving_away)
    with pytest.raises(KeyboardInterrupt), staged_folder(earlier, artifact_files) as folder:
        (folder / "new").touch()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["Building", "Converting"])
def test_a_signal_while_compiling(real_checkpoint, earlier, stays_whole, number, moment):
    with started("compile", real_checkpoint("135M"), "-o", earlier, *QUICK) as process:
        seen = ""
        while not seen.endswith(moment):
            seen += process.stderr.read(1) or pytest.fail(seen)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 128 + number


def test_a_disk_that_takes_no_more(real_checkpoint, earlier, stays_whole):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, 2**23))

    message = fail("compile", real_checkpoint("135M"), "-o", earlier, *QUICK, preexec_fn=limit_file_size)
    assert message == f"kilnlm: Cannot write {earlier}: File too large. Nothing there was changed."
