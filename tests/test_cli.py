"""The commands, run as a user runs them."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

import kilnlm
from checkpoints import edit_json, folder_contents
from commands import fail, started, succeed
from kilnlm.cli import main
from kilnlm.cli.terminal import show

GREEDY = ["--temperature", "0", "--max-tokens", "12", "--ignore-eos"]


@pytest.fixture(scope="module")
def model(tiny_artifact):
    with kilnlm.load(tiny_artifact) as model:
        yield model


def text_of(stream, prompt, **options):
    chunks = stream(prompt, **{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | options)
    return "".join(chunk.text for chunk in chunks)


def turn(content, role="user"):
    return {"role": role, "content": content}


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "kilnlm", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "kilnlm.cli.arguments" in result.stderr
    assert not re.search(r"\b(numpy|tvm|kilnlm_compile|wgpu|tokenizers)\b", result.stderr)


def test_another_process_compiles_the_same_bytes(tiny_checkpoint, tiny_artifact, tmp_path):
    result = succeed("compile", tiny_checkpoint, "-o", tmp_path / "out", "--target", "cpu, webgpu, wasm")
    assert result.stdout == ""
    assert "100%" in result.stderr
    assert folder_contents(tmp_path / "out") == folder_contents(tiny_artifact)


def test_inspect_reports_the_options_given_to_compile(tiny_checkpoint, tmp_path):
    out = tmp_path / "out"
    options = ["--target", "cpu", "--quant", "q8", "--context", "100", "--cpu-platform", "windows-x86_64"]
    succeed("compile", tiny_checkpoint, "-o", out, *options)
    summary = json.loads(succeed("inspect", out, "--json").stdout)
    assert (summary["quant"], summary["context_length"], list(summary["targets"])) == ("q8", 100, ["cpu"])
    assert {library.split()[0] for library in summary["targets"]["cpu"]["libraries"]} == {"windows-x86_64"}
    assert summary["weight_bytes"] == sum(map(len, folder_contents(out / "weights").values()))
    assert re.search(r"^context +100 tokens$", succeed("inspect", out, "--verify").stdout, re.MULTILINE)
    (out / "chat_template.jinja").write_bytes((out / "chat_template.jinja").read_bytes().upper())
    assert "SHA-256" in fail("inspect", out, "--verify")


def test_run_answers_as_the_library_does_and_ends_with_timings(tiny_artifact, model):
    result = succeed("run", tiny_artifact, "--prompt", "Hello", "--system", "Be brief", *GREEDY)
    assert result.stdout == text_of(model.chat, [turn("Be brief", "system"), turn("Hello")]) + "\n"
    timings = r"12 tokens, time to first token \d+ ms, time between tokens [\d.]+ ms, [\d.]+ tokens/s\n$"
    assert re.search(timings, result.stderr)


def test_run_passes_on_a_raw_prompt_and_the_sampling_flags(tiny_artifact, model):
    flags = ["--temperature", "1.5", "--top-k", "30", "--top-p", "0.8", "--seed", "5", "--threads", "1"]
    result = succeed("run", tiny_artifact, "--raw", "--prompt", "Hello", *GREEDY, *flags)
    assert result.stdout == text_of(model.generate, "Hello", temperature=1.5, top_k=30, top_p=0.8, seed=5) + "\n"


def test_run_says_when_the_context_cuts_the_reply(tiny_artifact):
    assert "context of 512 tokens is full" in succeed("run", tiny_artifact, "-p", "Hi", "--ignore-eos").stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "?" * 600], "512"),
        (["--prompt", "Hi", "--temperature", "-1"], "temperature"),
        (["--prompt", "Hi", "--device", "abacus"], "abacus"),
        (["--prompt", "Hi", "--threads", "0"], "threads"),
    ],
)
def test_run_refuses_bad_input(tiny_artifact, flags, message):
    assert message in fail("run", tiny_artifact, *flags)


def test_a_closed_pipe_ends_the_command_quietly(tiny_artifact):
    with started("run", tiny_artifact, "--device", "cpu", "--prompt", "Hi", *GREEDY) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_terminal_gets_no_control_characters(monkeypatch):
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stream, os.fdopen(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stdout", stream)
        show("a\x1b[2J\x9b1m\r\x07\x08\tü", end="")
        assert shown.read(100).decode() == "a[2J1m\tü"


def test_chat_remembers_resets_and_survives_a_full_context(tiny_artifact, model):
    first = text_of(model.chat, [turn("Hello")])
    second = text_of(model.chat, [turn("Hello"), turn(first, "assistant"), turn("More")])
    result = succeed("chat", tiny_artifact, *GREEDY, input=f"Hello\n\n{'?' * 600}\nMore\n/reset\nHello\n".encode())
    assert result.stdout == f"{first}\n{second}\n{first}\n"
    assert "but the model's context holds 512" in result.stderr


def test_chat_drops_the_oldest_turns_and_says_so(tiny_artifact):
    lines = "".join(f"{letter}{'?' * 120}\n" for letter in "@$&=^").encode()
    flags = ["--system", "%", "--verbose-prompt", "--max-tokens", "2", "--threads", "1"]
    result = succeed("chat", tiny_artifact, *flags, input=lines)
    assert len(re.findall(r"Dropped the \d+ oldest messages", result.stderr)) == 1
    last = result.stderr.rpartition("The prompt has")[2]
    assert [f"'{letter}'" in last for letter in "%@=^"] == [True, False, True, True]


def test_run_lists_the_tokens_of_a_chosen_template(tiny_artifact, model, tmp_path):
    (tmp_path / "mine").write_text("<|im_start|>{{ mood }}{{ messages[0].content }}")
    flags = ["--chat-template", tmp_path / "mine", "--chat-template-kwargs", '{"mood": "?"}', "--verbose-prompt"]
    result = succeed("run", tiny_artifact, "-p", "@", *flags, *GREEDY)
    ids = model.tokenizer.encode("<|im_start|>?@")
    assert re.findall(r"(?m)^ +(\d+) '(.*)'$", result.stderr) == list(
        zip(map(str, ids), ["<|im_start|>", "?", "@"], strict=True)
    )


def test_a_line_that_cannot_be_read_does_not_end_the_chat(tiny_artifact, model):
    lines = b"caf\xe9\n" + b"x" * 40_000 + b"\nHello\n"
    result = succeed("chat", tiny_artifact, *GREEDY, input=lines, env=os.environ | {"PYTHONIOENCODING": "utf-8"})
    assert result.stdout == text_of(model.chat, [turn("Hello")]) + "\n"


@pytest.mark.parametrize("flag", ["--chat-template=chatml", "--speculate", "--draft=small"])
def test_eval_takes_no_flag_that_only_a_reply_needs(flag, capsys):
    with pytest.raises(SystemExit):
        main(["eval", "model", "--text", "file", flag])
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err


def test_chat_refuses_a_bad_option_before_the_first_message(tiny_artifact):
    assert "temperature" in fail("chat", tiny_artifact, "--temperature", "-1", input=b"")


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(real_artifact):
    with started("chat", real_artifact("135M", "q4"), "--temperature", "0", "--ignore-eos") as process:
        print("Tell a story.", file=process.stdin, flush=True)
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate("/exit\n")
    assert process.returncode == 0
    assert "is full" not in errors


def test_a_checkpoint_is_compiled_once_and_again_when_it_changes(checkpoint_copy, model, tmp_path, monkeypatch, capsys):
    def run():
        assert main(["run", str(checkpoint_copy), "--prompt", "Hello", *GREEDY]) == 0
        return SimpleNamespace(**dict(zip(("stdout", "stderr"), capsys.readouterr(), strict=True)))

    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("kilnlm_compile.cache.DEFAULT_TARGETS", ("cpu",))
    first, second = run(), run()
    assert first.stdout == second.stdout == text_of(model.chat, [turn("Hello")]) + "\n"
    assert ("Compiling" in first.stderr, "Compiling" in second.stderr) == (True, False)
    edit_json(checkpoint_copy / "config.json", rms_norm_eps=1.0)
    assert run().stdout != first.stdout
    assert len(list((tmp_path / "cache").rglob("kilnlm.json"))) == 1


def test_demo_answers_then_serves_the_page(tiny_artifact):
    with started("demo", tiny_artifact, "--port", "0") as process:
        address = next(match[0] for line in process.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+/", line)))
        with urlopen(address) as page, urlopen(address + "models.json") as index:
            assert b"<title>" in page.read()
            assert json.load(index)[0]["name"] == "tiny"
        process.send_signal(signal.SIGINT)
        assert "time to first token" in process.stderr.read()
        assert process.wait() == 0


def test_demo_names_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on port {port}" in fail("demo", "--port", port)
