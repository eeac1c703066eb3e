"""Runs a script in the system's Firefox, which Playwright cannot drive. `KILNLM_FIREFOX` names another binary."""

import json
import os
import queue
import shutil
import subprocess

import pytest
from static_server import Handler

PATIENCE_SECONDS = 180
PAGE = """<!doctype html><meta charset=utf-8><script type=module>
const outcome = await (%s)(%s).then((value) => ({ value }), (error) => ({ error: `${error}\\n${error.stack}` }));
await fetch("outcome", { method: "POST", body: JSON.stringify(outcome) });
</script>"""


def run_in_firefox(server, profile, script, argument):
    """The result of an async function of that argument, on a page of the server's."""
    path = os.environ.get("KILNLM_FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
    if not path:
        pytest.fail("This test needs Firefox. Put it on PATH, or set KILNLM_FIREFOX.")
    outcomes = queue.Queue()

    class Listening(Handler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_head(204, "", 0, {})
            if self.path.endswith("/outcome"):
                outcomes.put(json.loads(body))

    server.RequestHandlerClass = Listening
    server.replaced["script.html"] = (PAGE % (script, json.dumps(argument))).encode()
    # Whatever Firefox would ask of other hosts goes to this server instead.
    proxy = {"type": 1, "allow_bypass": False, "failover_direct": False}
    for scheme in ("http", "ssl"):
        proxy |= {scheme: "127.0.0.1", f"{scheme}_port": server.server_port}
    settings = {f"network.proxy.{name}": value for name, value in proxy.items()}
    settings |= {"network.connectivity-service.enabled": False, "network.captive-portal-service.enabled": False}
    settings |= {"network.trr.mode": 5, "browser.newtabpage.enabled": False, "browser.preonboarding.enabled": False}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))

    command = [path, "--headless", "--no-remote", "--profile", profile, f"{server.url}script.html"]
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}) as process:
        try:
            outcome = outcomes.get(timeout=PATIENCE_SECONDS)
        finally:
            process.terminate()
    assert "error" not in outcome, outcome["error"]
    return outcome["value"]
