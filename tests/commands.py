"""Runs the `kilnlm` command as a user does, in a process of its own."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

TIMEOUT = 600


def command_line(*arguments, python=sys.executable):
    return [str(part) for part in (python, "-m", "kilnlm", *arguments)]


def kilnlm(*arguments, python=sys.executable, **options):
    result = subprocess.run(command_line(*arguments, python=python), capture_output=True, timeout=TIMEOUT, **options)
    # Text mode would turn a model's carriage returns into newlines.
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def succeed(*arguments, **options):
    result = kilnlm(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def fail(*arguments, **options):
    """The one message that the command fails with."""
    result = kilnlm(*arguments, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("kilnlm: ")]
    return message


@contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # Tests started in the background would pass on their deafness to Ctrl-C.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command_line(*arguments), encoding="utf-8", preexec_fn=listen, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
