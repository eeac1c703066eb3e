"""Requests that wait, fail or are abandoned, and the server's own end."""

import signal

import openai
import pytest

from kilnlm import KilnError
from servers import CHAT, COMPLETIONS, HELLO, PATIENCE, as_command, held, in_thread, read_to_end

LONG = {"messages": HELLO, "max_tokens": 400, "ignore_eos": True}
SCORED = {"prompt": [5] * 500, "echo": True, "logprobs": 1, "max_tokens": 1}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [(CHAT, LONG | {"n": 2}), (COMPLETIONS, SCORED)], ids=["chat", "score"])
def test_hanging_up_frees_running_and_waiting_requests(server, path, body, stream):
    before = server.metrics()
    with held(server.model.device, "submit") as steps:
        running = server.begin(path, body | {"stream": stream})
        assert steps.reached.wait(PATIENCE)
        waiting = server.begin(CHAT, LONG | {"stream": stream})
        server.wait_for(queue_length=body.get("n", 1) + 1)
        waiting.close()
        running.close()
        server.wait_for(queue_length=0)
    server.wait_until_idle()
    after = server.metrics()
    assert after["generated_tokens_total"] - before["generated_tokens_total"] <= 2
    assert after[f"requests_total {path} 499"] > before.get(f"requests_total {path} 499", 0)


def test_a_client_that_stops_reading_loses_its_places(server, monkeypatch):
    monkeypatch.setattr("kilnlm.server.service.STALL_SECONDS", 0.05)
    name = f"requests_total {COMPLETIONS} 499"
    before = server.metrics().get(name, 0)
    # The echoes alone are more than a connection holds.
    with server.begin(COMPLETIONS, SCORED | {"logprobs": 20, "n": 128, "stream": True}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.wait_until_idle()
        assert server.metrics()[name] == before + 1


def test_slow_preparation_holds_nobody_up_and_can_be_abandoned(server):
    with held(server.model.generator, "chat_reply") as preparations:
        with server.begin(CHAT, LONG):
            assert preparations.reached.wait(PATIENCE)
            assert server.call(COMPLETIONS, {"prompt": "a"}).status == 200
        server.wait_until_idle()


def test_a_full_queue(tiny_artifact):
    short = {"model": "any", "messages": HELLO, "max_tokens": 1}
    with in_thread(tiny_artifact, max_queue=3) as server, server.client() as client:
        assert server.refusal(CHAT, short | {"n": 4})["status"] == 400
        with held(server.model.device, "submit"):
            first = server.begin(CHAT, short | {"n": 2})
            server.wait_for(queue_length=2)
            with pytest.raises(openai.RateLimitError) as caught:
                client.chat.completions.create(**short, n=2)
            assert caught.value.response.headers["Retry-After"] == "1"
            second = server.begin(CHAT, short)
            server.wait_for(queue_length=3)
            assert server.refusal(CHAT, short)["code"] == "queue_full"
        assert [read_to_end(each).split()[1] for each in (first, second)] == [b"200"] * 2
        assert len(client.chat.completions.create(**short, n=3).choices) == 3


@pytest.mark.parametrize(
    ("error", "told"), [(KilnError("The device was lost."), "lost"), (OSError("Hello"), "OSError")]
)
def test_a_failure_in_the_middle(server, client, monkeypatch, caplog, error, told):
    def fail(*arguments):
        raise error

    request = {"model": "any", "messages": HELLO, "n": 2, "max_tokens": 9, "extra_body": {"ignore_eos": True}}
    with monkeypatch.context() as patch:
        patch.setattr(server.model.device, "submit", fail)
        events = client.chat.completions.create(**request, stream=True)
        assert next(events).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match=told):
            list(events)
        with pytest.raises(openai.InternalServerError, match=told):
            client.chat.completions.create(**request)
    assert "A request failed" in caplog.text
    assert "Hello" not in caplog.text
    assert client.chat.completions.create(**request).usage.completion_tokens == 18


def test_metrics_count_what_was_served(server, client):
    before = server.metrics()
    usage = client.completions.create(
        model="any", prompt="Hello", max_tokens=200, extra_body={"ignore_eos": True}
    ).usage
    server.wait_until_idle()
    after = server.metrics()
    expected = {"prompt_tokens_total": usage.prompt_tokens, "generated_tokens_total": 200}
    expected |= {f"{name}_seconds_count": 1 for name in ("request", "first_token", "later_token")}
    expected[f"requests_total {COMPLETIONS} 200"] = 1
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert 0 < after["cache_pages_filled"] <= after["cache_pages"]


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT], [signal.SIGTERM] * 2], ids=str)
def test_only_a_first_sigterm_lets_replies_finish(tiny_artifact, monkeypatch, signals):
    monkeypatch.setattr("kilnlm.server.listener.GRACE_SECONDS", PATIENCE)
    with in_thread(tiny_artifact) as server, held(server.model.device, "submit") as steps:
        whole, events = (server.begin(CHAT, LONG | {"max_tokens": 3, "stream": stream}) for stream in (False, True))
        assert events.recv(4096).startswith(b"HTTP/1.1 200")
        server.wait_for(queue_length=2)
        for number in signals:
            server.server.handle_exit(number, None)
        if signals == [signal.SIGTERM]:
            while server.server.servers[0].is_serving():
                steps.reached.wait()
            steps.release(100)
            assert b" 200 OK" in read_to_end(whole)
            assert b"[DONE]" in read_to_end(events)
        else:
            assert b" 503 " in read_to_end(whole)
            assert b'data: {"error":{"message":"The server is shutting down."' in read_to_end(events)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_ends_cleanly_and_logs_no_prompt(tiny_artifact, monkeypatch, number):
    monkeypatch.setenv("KILNLM_API_KEY", "sesame")
    with as_command(tiny_artifact) as server, server.client("sesame") as client:
        assert server.call("/v1/models?Hello").status == 401
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="any", messages=[{"role": "Hello"}])
        events = client.completions.create(model="any", prompt="Hello", max_tokens=400, n=4, stream=True)
        next(events)
        server.process.send_signal(number)
        output = "".join(server.process.communicate(timeout=PATIENCE))
    assert server.process.returncode == 0
    assert not any(word in output for word in ("Hello", "sesame", "Traceback", "ERROR")), output
