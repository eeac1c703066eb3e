"""Conversations on the page, with replies that the tests write."""

import json

import pytest
from chat_page import DESKTOP, PHONE, ScriptedChat, assert_accessible
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp; **plain**"
RICH = f"""# Title
Some **bold** text, `code` and [a link](https://example.com).

1. One
2. Two

> Quoted

| Name | {"Wide" * 30} |
|---|--:|
| a | 1 |

```python
print("{"long " * 40}")
```"""
FILL_STORAGE = """() => {
  for (let size = 1 << 22, key = 0; size; ) {
    try { localStorage.setItem(`filler${key++}`, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""


@pytest.fixture
def chat(page, server):
    return ScriptedChat(page, server).visit(server.url)


def test_stop_regenerate_edit_and_delete(page, chat):
    chat.configure(system="Be brief", temperature=0.5, seed=7)
    chat.say(MARKUP)
    chat.write("Half a *thought*")
    expect(chat.answers.locator("em")).to_have_text("thought")
    chat.button("Stop").click()
    chat.ended()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(chat.questions).to_have_text([MARKUP])
    expect(chat.chats).to_have_text([MARKUP])
    assert page.evaluate("requests[0]").items() >= {"temperature": 0.5, "seed": 7, "stream": True}.items()

    # An answer is not given up for one that never comes.
    chat.button("Regenerate").click()
    chat.send_event(json.dumps({"error": {"message": "Out of memory"}}))
    chat.ended()
    expect(chat.alerts).to_have_text("Out of memory")
    expect(chat.answers).to_have_text(["Half a thought"])
    chat.button("Regenerate").click()
    chat.end("One")
    assert chat.last_messages() == ["Be brief", MARKUP]
    expect(page.get_by_role("status")).to_have_text("One")

    chat.exchange("Second", "Two")
    for button, question, chats in (chat.button("Edit"), "Mended", 1), (page.locator(".edit").first, "Fresh", 2):
        button.click()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(f"{question}\n")
        chat.end("Three")
        expect(chat.chats).to_have_count(chats)
    assert chat.last_messages() == ["Be brief", "Fresh"]

    chat.message.fill("A draft")
    expect(chat.reload().questions).to_have_text(["Fresh"])
    expect(chat.message).to_have_value("A draft")
    chat.button(f"Delete {MARKUP}").click()
    expect(chat.chats).to_have_text(["Fresh"])
    page.keyboard.press("Enter")
    chat.chats.first.click()
    expect(chat.questions).to_have_text([MARKUP, "Mended"])
    expect(chat.answers).to_have_text(["One", "Three"])
    chat.exchange("More", "Four")
    assert chat.last_messages() == ["Be brief", MARKUP, "One", "Mended", "Three", "More"]


def test_tabs_follow_each_other_and_lose_nothing_when_both_write(page, server, chat):
    chat.exchange("Start", "Yes")
    other = ScriptedChat(page.context.new_page(), server).visit(page.url)
    unchanged = chat.questions.element_handle()
    other.exchange("From the other", "Fine")
    expect(chat.questions).to_have_text(["Start", "From the other"])
    assert unchanged.is_visible()

    chat.say("Left")
    chat.write("L1")
    expect(other.answers.last).to_have_text("L1")
    other.exchange("Right", "R")
    chat.write(" L2")
    expect(chat.answers.last).to_have_text("L1 L2")
    # Leaving in the middle of a reply keeps it too.
    page.goto(server.blank_url)
    expect(other.chats).to_have_count(2)
    with other.page.expect_download() as download:
        other.button("Download chats").click()
    saved = [[each["answer"] for each in one["exchanges"]] for one in json.loads(download.value.path().read_text())]
    assert sorted(saved) == [["Yes", "Fine", "L1", "R"], ["Yes", "Fine", "L1 L2"]]


def test_a_full_quota_is_reported_and_the_chat_is_saved_once_there_is_room(page, chat):
    chat.exchange("Old", "word " * 200)
    page.evaluate(FILL_STORAGE)
    chat.button("New chat").click()
    chat.exchange("New", "Precious")
    expect(chat.alerts).to_contain_text("no room")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    chat.button("Delete Old").click()
    expect(chat.alerts).to_have_count(0)
    expect(chat.reload().answers).to_have_text(["Precious"])


@pytest.mark.thorough
def test_the_page_works_where_storage_and_service_workers_are_refused(page, server):
    page.add_init_script("""delete Navigator.prototype.serviceWorker;
      for (const area of ["localStorage", "sessionStorage"])
        Object.defineProperty(window, area, { get() { throw 1; } });""")
    chat = ScriptedChat(page, server).visit(server.url).configure(seed=3)
    chat.exchange("Hello", "Hi")
    assert page.evaluate("requests[0].seed") == 3
    expect(chat.answers).to_have_text(["Hi"])
    expect(chat.alerts).to_contain_text("no room")


@pytest.mark.parametrize(
    ("size", "scheme"),
    [
        (PHONE, "dark"),
        pytest.param(DESKTOP, "light", marks=pytest.mark.thorough),
        pytest.param(PHONE, "light", marks=pytest.mark.thorough),
        pytest.param(DESKTOP, "dark", marks=pytest.mark.thorough),
    ],
)
def test_every_view_is_accessible_and_the_keyboard_is_enough(page, chat, size, scheme):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    assert_accessible(page)

    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(chat.message)
    page.keyboard.type("Hello\n")
    chat.write(RICH)
    expect(chat.answers.locator("pre")).to_be_attached()
    page.keyboard.press("Escape")
    chat.ended()
    assert_accessible(page)
    for name in "Settings", "Edit", *(["Chats"] if size == PHONE else []):
        tab_to(button := chat.button(name))
        page.keyboard.press("Enter")
        assert_accessible(page)
        page.keyboard.press("Escape")
        expect(button).to_be_focused()
