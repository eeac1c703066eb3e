"""The page as `kilnlm serve` offers it to another machine: plain HTTP, with a key."""

import re

from chat_page import ChatPage
from playwright.sync_api import expect
from static_server import LAN_HOST

import kilnlm
from commands import started

QUESTION = "The potter stacks the kiln in the evening. " * 5


def test_chat_through_the_api_where_the_page_is_not_a_secure_context(page, tiny_artifact):
    options = "--port", 0, "--device", "cpu", "--threads", 1, "--api-key", "secret", "--allow-host", LAN_HOST
    with started("serve", tiny_artifact, *options) as process:
        port = re.search(r":(\d+)/", process.stdout.readline())[1]
        chat = ChatPage(page).visit(f"http://{LAN_HOST}:{port}/").configure(max_tokens=8, temperature=0)
        assert not page.evaluate("isSecureContext")
        expect(page.locator("#device")).to_have_text(f"Server · {LAN_HOST}:{port}")

        chat.say(QUESTION)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("secret\n")
        expect(chat.alerts).to_have_text("The server needs an API key.")
        chat.button("Regenerate").click()
        chat.ready().button("Copy reply").click()
        chat.message.press("ControlOrMeta+v")
        with kilnlm.load(tiny_artifact, "cpu", threads=1) as model:
            chunks = model.chat([{"role": "user", "content": QUESTION.strip()}], max_tokens=8, temperature=0)
            expect(chat.message).to_have_value(re.sub("\r\n?", "\n", "".join(chunk.text for chunk in chunks)))

        for _ in range(4):
            chat.ask(QUESTION)
        expect(page.locator(".note").last).to_contain_text(re.compile(r"did not see the \d+ oldest messages"))
        expect(chat.alerts).to_have_count(0)
        chat.ask(QUESTION * 10)
        expect(chat.alerts).to_contain_text("512")
        assert "secret" not in page.evaluate("JSON.stringify(localStorage)")
    chat.ask("Anyone there?")
    expect(chat.alerts.last).to_have_text("The server cannot be reached.")
