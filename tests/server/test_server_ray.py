"""Two replicas on a private Ray instance, which reports to nobody."""

import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from kilnlm import KilnError
from servers import CHAT, HELLO, PATIENCE, Address

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not find_spec("ray"), reason="needs the `ray` extra")]

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def cluster(tiny_artifact):
    # Ray's sockets need a short path.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # On any system, this gives Ray the loopback address. Each replica still opens a port of Ray's on all of them.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("KILNLM_API_KEY", "sesame")
        import ray
        from ray import serve

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=10**8, _temp_dir=home)
        try:
            serve.start(http_options={"port": port})
            line = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address"]
            line += [ray.get_runtime_context().gcs_address, "kilnlm.server.replicas:application"]
            line += [f"model={tiny_artifact}", "replicas=2", "threads=1", "device=cpu", "speculate=false"]
            subprocess.run(line, check=True, timeout=600)
            yield Address(port)
        finally:
            serve.shutdown()
            ray.shutdown()


def each_replica(cluster):
    """The metrics of both, which their start times tell apart."""
    found, deadline = {}, time.monotonic() + PATIENCE
    while len(found) < 2:
        assert time.monotonic() < deadline
        # One call at a time would always go to the replica that is less busy.
        with ThreadPoolExecutor(8) as pool:
            found |= {each["process_start_time_seconds"]: each for each in pool.map(cluster.metrics, [KEY] * 8)}
    return found.values()


def test_both_replicas_answer_as_one_server_does(cluster, server):
    (expected,) = server.model.batch([server.model.chat(HELLO, temperature=0, max_tokens=20)])
    with cluster.client("sesame") as client, ThreadPoolExecutor(8) as pool:

        def ask(stream):
            reply = client.chat.completions.create(
                model="any", messages=HELLO, temperature=0, max_tokens=20, stream=stream
            )
            if stream:
                return "".join(event.choices[0].delta.content or "" for event in reply)
            return reply.choices[0].message.content

        assert set(pool.map(ask, [False, True] * 16)) == {expected.text}
    assert all(metrics["generated_tokens_total"] for metrics in each_replica(cluster))


def test_replicas_refuse_what_the_server_does(cluster):
    assert cluster.refusal("/v1/models")["code"] == "invalid_api_key"
    assert cluster.refusal("/v1/models", headers=KEY | {"Host": "kiln.test"})["code"] == "host_not_allowed"
    assert cluster.refusal(CHAT, {}, KEY | {"Origin": "http://kiln.test"})["code"] == "origin_not_allowed"
    assert cluster.refusal(CHAT, iter([b" " * 2**20] * 5), KEY)["status"] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_reaches_the_replica(cluster, stream):
    def total(name):
        return sum(metrics.get(name, 0) for metrics in each_replica(cluster))

    before, deadline = total(f"requests_total {CHAT} 499"), time.monotonic() + PATIENCE
    with cluster.begin(CHAT, {"messages": HELLO, "n": 128, "ignore_eos": True, "stream": stream}, KEY):
        while not total("requests_running"):
            assert time.monotonic() < deadline
    while total("queue_length") or total("cache_pages_in_use"):
        assert time.monotonic() < deadline
    assert total(f"requests_total {CHAT} 499") == before + 1


def test_an_unknown_option(cluster):
    from kilnlm.server.replicas import application

    with pytest.raises(KilnError, match="--host"):
        application({"model": "out", "host": "127.0.0.1"})
