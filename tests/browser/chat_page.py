"""Uses the chat page as a visitor would, by what its controls are called."""

import contextlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import expect

AXE = Path(__file__).parents[2] / "node_modules/axe-core/axe.min.js"
PHONE, DESKTOP = {"width": 320, "height": 640}, {"width": 1280, "height": 800}

# Stands in for a server's API, with replies that a test writes a piece at a time.
SCRIPTED_API = """{
  const realFetch = fetch;
  window.requests = [];
  window.fetch = async (url, init) => {
    if (url !== "v1/chat/completions") return realFetch(url, init);
    requests.push(JSON.parse(init.body));
    const start = (stream) => {
      window.stream = stream;
      init.signal.onabort = () => stream.error(init.signal.reason);
    };
    return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
  };
}"""


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message", exact=True)
        self.questions, self.answers = page.locator(".question"), page.locator(".answer")
        self.chats = page.locator("#chats a")
        self.alerts = page.get_by_role("alert").filter(visible=True)

    def visit(self, url):
        self.page.goto(url)
        return self.ready()

    def reload(self):
        self.page.reload()
        return self.ready()

    def ready(self):
        expect(self.button("Send")).to_be_enabled()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def say(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        """The whole answer."""
        self.say(text)
        self.ready()
        return self.answers.last.text_content()

    def configure(self, **settings):
        self.button("Settings").click()
        for name, value in settings.items():
            field = self.page.locator(f"#settings [name={name}]")
            (field.select_option if name in ("device", "theme") else field.fill)(str(value))
        self.button("Done").click()
        return self


class ScriptedChat(ChatPage):
    def __init__(self, page, server):
        super().__init__(page)
        server.replaced["models.json"] = b'[{"name": "scripted", "url": null, "bytes": 0, "api": "v1/"}]'
        server.isolate()
        page.add_init_script(SCRIPTED_API)

    def send_event(self, data):
        self.page.wait_for_function("() => window.stream")
        self.page.evaluate("(line) => stream.enqueue(line)", f"data: {data}\n\n")

    def write(self, text, finish_reason=None):
        self.send_event(json.dumps({"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}))

    def end(self, text=""):
        self.write(text, "stop")
        self.send_event("[DONE]")
        self.ended()

    def ended(self):
        self.ready()
        self.page.evaluate("delete window.stream")

    def exchange(self, question, answer):
        self.say(question)
        self.end(answer)

    def last_messages(self):
        return [message["content"] for message in self.page.evaluate("requests.at(-1).messages")]


def wait_until(page, promise):
    """Playwright's own wait takes any promise for true."""
    for _ in range(2000):
        if page.evaluate(promise):
            return
        page.wait_for_timeout(50)
    raise AssertionError(f"Never true: {promise}")


def assert_accessible(page):
    """By all of axe-core's rules, its best practices too, and with nothing wider than the window."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE.read_text(encoding="utf-8"))
    violations = page.evaluate("axe.run({ preload: false }).then((result) => result.violations)")
    assert [(each["id"], node["html"]) for each in violations for node in each["nodes"]] == []
    assert page.evaluate(
        "[...document.querySelectorAll('html, #scroller')].every((e) => e.scrollWidth <= e.clientWidth)"
    )


@contextlib.contextmanager
def file_host(folder, redirect=None):
    """A host that answers 304 where it can, as real ones do. Its `sent` lists the files whose content it sent."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if not redirect:
                return super().send_head()
            self.send_response(302)
            self.send_header("Location", redirect + self.path)
            self.end_headers()
            return None

        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            super().end_headers()

        def log_request(self, code, size=None):
            if code == 200:
                host.sent.append(unquote(urlsplit(self.path).path[1:]) or "index.html")

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as host:
        host.url, host.sent = f"http://127.0.0.1:{host.server_port}", []
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield host
        finally:
            host.shutdown()
