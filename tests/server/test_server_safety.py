"""Who gets in, what they can fetch, and the limits."""

import json
import socket

import openai
import pytest

from commands import fail
from kilnlm import KilnError, site
from kilnlm.server import body
from kilnlm.server.access import Access
from kilnlm.server.listener import MAX_HEADER_BYTES, listen
from servers import CHAT, COMPLETIONS, HELLO, PATIENCE, in_thread, read_to_end

SHORT = {"messages": HELLO, "max_tokens": 1}
KEY = {"Authorization": "Bearer sesame"}
FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def web_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    for name in "index.html", "kilnlm.js":
        (folder / name).write_text(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site, "WEB_FOLDER", folder)
        yield


@pytest.fixture(scope="module")
def keyed(tiny_artifact, web_folder):
    with in_thread(tiny_artifact, api_key="sesame\r\n", hosts=["Kiln.test"], origins=[f"{FRIEND}/"]) as address:
        yield address


def test_only_loopback_names_reach_a_server_with_no_key(server):
    for host in "localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:8000":
        assert server.call("/health", headers={"Host": host}).status == 200
    for host in "kiln.test", "localhost.kiln.test", "127.0.0.1.kiln.test", "localhost@kiln.test", "192.0.2.1", "", "é":
        for path in "/", "/health", "/v1/models":
            assert server.refusal(path, headers={"Host": host})["code"] == "host_not_allowed"


def test_only_its_own_page_may_call_it(server):
    own = server.call(CHAT, SHORT, {"Origin": server.url})
    assert (own.status, own.headers["Access-Control-Allow-Origin"]) == (200, None)
    for origin in "https://kiln.test", FRIEND, "http://127.0.0.1", "null", "":
        error = server.refusal(CHAT, SHORT, {"Origin": origin, "Content-Type": "text/plain"})
        assert (error["status"], error["code"]) == (403, "origin_not_allowed")


def test_allowed_hosts_and_origins(keyed):
    for host, status in {"kiln.test:80": 200, "192.0.2.1:8000": 200, "other.test": 403}.items():
        assert keyed.call("/v1/models", headers=KEY | {"Host": host, "Origin": f"http://{host}"}).status == status
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = keyed.call(CHAT, headers=asking | {"Origin": FRIEND}, method="OPTIONS")
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    answers = preflight, keyed.call(CHAT, SHORT, KEY | {"Origin": FRIEND}), keyed.call(CHAT, SHORT, {"Origin": FRIEND})
    assert [answer.status for answer in answers] == [200, 200, 401]
    assert {answer.headers["Access-Control-Allow-Origin"] for answer in answers} == {FRIEND}
    assert keyed.call(CHAT, headers=asking | {"Origin": "http://localhost:3001"}, method="OPTIONS").status == 403


def test_the_key(keyed):
    with keyed.client("sesame") as client:
        assert client.chat.completions.create(model="any", **SHORT).choices
    with keyed.client("sesam") as client, pytest.raises(openai.AuthenticationError, match="API key"):
        client.models.list()
    for given in "", "sesame", "Bearer ", "Basic sesame", "Bearer sésame", "Bearer sesame2":
        for call in (CHAT, SHORT), (COMPLETIONS, {}), ("/v1/models/tiny", None), ("/metrics", None):
            assert keyed.refusal(*call, {"Authorization": given})["status"] == 401
    assert [keyed.call(path).status for path in ("/health", "/", "/models.json")] == [200] * 3
    assert keyed.call("/metrics", headers=KEY).status == 200


def test_a_server_with_a_key_keeps_its_model_to_itself(keyed):
    assert [(each["url"], each["api"]) for each in json.loads(keyed.call("/models.json").content)] == [(None, "v1/")]
    for name in "kilnlm.json", *keyed.model.artifact.manifest["files"]:
        assert keyed.call(f"/models/tiny/{name}").status == 404


def test_only_listed_browser_files_are_served(artifact_copy, web_folder):
    (artifact_copy / "notes.txt").write_text("private")
    with in_thread(artifact_copy) as server:
        page, script = server.call("/"), server.call("/kilnlm.js")
        assert (page.content, script.headers.get_content_type()) == (b"index.html", "text/javascript")
        assert site.ISOLATION_HEADERS.items() <= {name: page.headers[name] for name in site.ISOLATION_HEADERS}.items()
        folder = "/" + json.loads(server.call("/models.json").content)[0]["url"]
        manifest = json.loads(server.call(f"{folder}kilnlm.json").content)
        assert "webgpu" in manifest["targets"]
        for name in manifest["files"]:
            assert server.call(folder + name).content == (artifact_copy / name).read_bytes()
        native = [f"cpu/{path.name}" for path in (artifact_copy / "cpu").iterdir()]
        for name in *native, "notes.txt", "", "weights", "weights/../notes.txt", "..%2f..%2findex.html", "%00":
            assert server.refusal(folder + name)["status"] == 404


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "kiln.test", "0"])
def test_another_address_needs_a_key(monkeypatch, host):
    asked = []

    def pretend(address, family):
        asked.append(address)
        raise OSError("not in a test")

    monkeypatch.setattr(socket, "create_server", pretend)
    with pytest.raises(KilnError, match="--api-key"):
        listen(host, 0, Access())
    with pytest.raises(KilnError, match="Cannot listen"):
        listen(host, 0, Access("sesame"))
    assert asked == [(host, 0)]


def test_behind_another_listener_a_stranger_needs_a_key():
    def caller(address):
        return {"client": (address, 1), "headers": [(b"host", b"localhost")]}

    assert Access().check_caller(caller("192.0.2.1")).status == 403
    assert Access().check_caller(caller("::ffff:127.0.0.1")) is None
    assert Access("sesame").check_caller(caller("192.0.2.1")) is None


@pytest.mark.parametrize(
    "settings", [{"api_key": ""}, {"api_key": "é"}, {"hosts": ["a:1"]}, {"origins": ["*"]}, {"origins": ["a.test"]}]
)
def test_bad_access_settings(settings):
    with pytest.raises(KilnError):
        Access(**settings)


def test_a_port_that_is_taken(server, tiny_artifact):
    assert "--port" in fail("serve", tiny_artifact, "--port", server.port)


def test_the_size_of_a_body(server):
    def padded(size):
        return b"\xef\xbb\xbf" + json.dumps(SHORT).encode().ljust(size - 3)

    assert server.call(CHAT, padded(body.MAX_BYTES)).status == 200
    assert server.refusal(CHAT, padded(body.MAX_BYTES + 1))["status"] == 413
    assert server.refusal(CHAT, iter([padded(body.MAX_BYTES), b" "]))["status"] == 413
    assert server.refusal(CHAT, b"", {"Content-Length": str(2**40)})["status"] == 413


def test_headers_that_never_end(server):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(MAX_HEADER_BYTES + 1, b"a"))
    assert read_to_end(connection).startswith(b"HTTP/1.1 400")


def test_a_body_that_never_ends(server, monkeypatch):
    monkeypatch.setattr(body, "MAX_SECONDS", 0.01)
    assert server.refusal(CHAT, b"{", {"Content-Length": "2"})["status"] == 408


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff", b'{"seed": NaN}', b'{"seed": %s}' % (b"1" * 5000)], ids=len
)
def test_bad_json(server, data):
    assert server.refusal(CHAT, data)["status"] == 400


def test_nesting(server):
    def nested(depth):
        return json.dumps(SHORT)[:-1] + f', "metadata": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'

    assert server.call(CHAT, nested(body.MAX_NESTING)).status == 200
    for depth in body.MAX_NESTING + 1, 100_000:
        assert "nested more than 100" in server.refusal(CHAT, nested(depth))["message"]
    schema = {"type": "null"}
    for _ in range(70):
        schema = {"type": "array", "items": schema}
    wanted = {"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}}
    assert b"nested more than 64" in read_to_end(server.begin(CHAT, SHORT | {"response_format": wanted}))
