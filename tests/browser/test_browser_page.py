"""The chat page, used as a visitor would, on the real runtime. Replies are forced where their text matters."""

import re

import pytest
from playwright.sync_api import expect
from runtime_page import MANIFEST, SHARD
from tokenizers import Tokenizer

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp;"
END_OF_TURN = "<|im_end|>"


@pytest.fixture
def visit(page, server, tiny_artifact):
    """Open the page, with the model made to say `replies` and any other `setup` of the probe."""
    tokenizer = Tokenizer.from_file(str(tiny_artifact / "tokenizer.json"))

    def visit(replies="", setup=""):
        server.add_probe(f"probe.forcedTokens = {tokenizer.encode(replies).ids}; {setup}")
        page.goto(server.url)

    return visit


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    button(page, "Send").click()


def test_download_shows_its_size_and_progress_and_can_be_stopped(page, server, visit):
    server.stalled.add(SHARD)
    visit()
    expect(page.locator("#download")).to_contain_text(re.compile(r"tiny\s*[\d.]+ MB to download"))
    expect(page.locator("#device")).to_have_text(re.compile("Software adapter: .*swiftshader", re.IGNORECASE))
    expect(page.get_by_text("No GPU in use")).to_be_visible()
    assert MANIFEST not in server.requested

    button(page, "Load model").click()
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"0\.[5-9]"))
    button(page, "Stop").click()
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()

    server.resume.set()
    button(page, "Load model").click()
    expect(page.locator("#download")).to_be_hidden()


def test_reply_streams_with_its_speed_until_stopped(page, visit):
    visit("0123456789", "probe.readsBeforePause = 4")
    say(page, "Hello")
    expect(page.get_by_role("article")).to_have_text(["Hello", "0123"])
    expect(page.locator("#speed")).to_have_text(re.compile(r"first token in [\d.]+ m?s · [\d.]+ tokens/s"))
    button(page, "Stop").click()
    expect(button(page, "Send")).to_be_visible()

    page.workers[0].evaluate("probe.forcedTokens = Array(9).fill(2), probe.resume()")
    say(page, "Again")
    expect(page.locator("[aria-busy=false]")).to_have_text(["Hello", "0123", "Again", ""])
    expect(page.get_by_role("alert")).to_be_hidden()

    button(page, "New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)


def test_markup_stays_text(page, visit):
    visit(MARKUP + END_OF_TURN)
    page.get_by_label("Message", exact=True).fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("[aria-busy=false]")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("article *")).to_have_count(0)


def test_chosen_model_is_the_one_that_loads(page, server, visit):
    visit("Yes" + END_OF_TURN)
    button(page, "Load model").click()
    expect(page.locator("#download")).to_be_hidden()
    page.get_by_label("Model", exact=True).select_option(index=1)
    say(page, "Hello")
    expect(page.locator("[aria-busy=false]")).to_have_text(["Hello", "Yes"])
    assert "models/tiny #2/weights/00000.safetensors" in server.requested


def test_full_context_is_explained(page, server, visit):
    server.edit_json(MANIFEST, context_length=32, stop_token_ids=[])
    visit()
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("context of 32 tokens is full")
    say(page, "More")
    expect(page.get_by_label("Message", exact=True)).to_have_value("More")
    expect(page.get_by_role("alert")).to_contain_text("context of 32 tokens is full")
    expect(page.get_by_role("article")).to_have_count(2)


def test_lost_device_is_reported_and_the_next_message_reloads(page, visit):
    visit("Back" + END_OF_TURN)
    button(page, "Load model").click()
    expect(page.locator("#download")).to_be_hidden()
    page.workers[0].evaluate("probe.device.destroy()")
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("device was lost")
    button(page, "Send").click()
    expect(page.locator("[aria-busy=false]")).to_have_text(["Hello", "Back"])


def test_browser_without_webgpu_gets_one_message(page, visit):
    visit(setup="delete Navigator.prototype.gpu")
    expect(page.get_by_role("alert")).to_contain_text("This browser has no WebGPU")
    expect(button(page, "Send")).to_be_disabled()


def test_policy_blocks_other_origins(page, serve, visit, tmp_path):
    other = serve(tmp_path)
    visit()
    script = """(url) => new Promise((resolve) => {
      addEventListener("securitypolicyviolation", (event) => resolve(event.effectiveDirective));
      fetch(url, { mode: "no-cors" }).then(() => resolve("allowed"), () => {});
    })"""
    assert page.evaluate(script, other.blank_url) == "connect-src"
    assert other.requested == []
