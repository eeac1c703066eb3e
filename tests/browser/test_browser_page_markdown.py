"""Markdown becomes harmless elements, the same whether it arrives whole or in pieces."""

import random

import pytest
from static_server import StaticServer

SETUP = """async () => {
  const { MarkdownStream, showWhole } = await import("./markdown.js");
  window.whole = (text) => {
    const root = document.createElement("div");
    showWhole(root, text);
    return root;
  };
  window.streamed = (pieces) => {
    const root = document.createElement("div");
    const stream = new MarkdownStream(root);
    for (const piece of pieces) stream.append(piece);
    return root;
  };
}"""
LINK = '<a href="{0}" title="{0}" target="_blank" rel="noreferrer">{1}</a>'
BLOCKS = [
    "Plain *words* and `code`",
    "# Heading",
    "Underlined\n---",
    "1. one\n\n2. two\n   - inner\n\n   more",
    "- [x] done\n- next",
    "```js\nlet a;\n\n# not a heading\n```",
    "    indented\n\n    code",
    "> quoted\n> > deeper",
    "| a | b |\n|---|---|\n| 1 | 2 |",
    "<div>\nhtml</div>",
    "***",
]


@pytest.fixture(scope="module")
def renderer(browser, tiny_site):
    with browser.new_page() as page, StaticServer(tiny_site) as server:
        page.goto(server.blank_url)
        page.evaluate(SETUP)
        yield page


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**a** ~~b~~ `<i>`\r\nc", "<strong>a</strong> <del>b</del> <code>&lt;i&gt;</code><br>c"),
        ("a <img src=x onerror=alert(1)>", "a &lt;img src=x onerror=alert(1)&gt;"),
        ("1 &lt; 2 &copy; &#38;amp; \\* AT&T", "1 &lt; 2 © &amp;amp; * AT&amp;T"),
        ("[a](javascript:alert(1)) [b](data:text/html,x) [c](//example.com) [d](&#106;avascript:x)", "a b c d"),
        ("![cat](https://example.com/c.png)", LINK.format("https://example.com/c.png", "cat")),
        ("see https://example.com", "see " + LINK.format("https://example.com", "https://example.com")),
    ],
)
def test_inline_markdown(renderer, text, html):
    assert renderer.evaluate("(text) => whole(text).firstChild.innerHTML", text) == html


@pytest.mark.parametrize("text", ["<script>alert(1)</script>", "<svg onload=alert(1)>", "<style>*{}</style>"])
def test_html_stays_text(renderer, text):
    script = "(text) => [...whole(text).querySelectorAll('*')].map((node) => [node.localName, node.textContent])"
    assert renderer.evaluate(script, text) == [["p", text]]


@pytest.mark.parametrize("nesting", ["> " * 5000, "- " * 500])
def test_deep_nesting_stays_shallow_and_keeps_its_text(renderer, nesting):
    script = "(text) => [whole(text)].flatMap((root) => [root.querySelectorAll('*').length, root.textContent])"
    count, text = renderer.evaluate(script, nesting + "end")
    assert count < 100
    assert text.strip().endswith("end")


def test_pieces_give_the_same_as_the_whole(renderer):
    generator = random.Random(0)
    for _ in range(30):
        text = "".join(block + generator.choice(["\n", "\n\n", "\r\n\r\n"]) for block in generator.sample(BLOCKS, 6))
        cuts = sorted(generator.sample(range(len(text)), len(text) // 3))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        script = "(pieces) => [streamed(pieces).innerHTML, whole(pieces.join('')).innerHTML]"
        in_pieces, whole = renderer.evaluate(script, pieces)
        assert in_pieces == whole, text


@pytest.mark.parametrize(
    ("start", "line"),
    [("", "A paragraph.\n\n"), ("```\n", "code\n"), pytest.param("", "- an item\n", marks=pytest.mark.thorough)],
)
def test_work_grows_with_the_length_and_not_its_square(renderer, start, line):
    """Counted as the text that goes into elements."""
    script = """([start, line, count]) => {
      const { append } = Element.prototype;
      let work = 0;
      Element.prototype.append = function (...nodes) {
        for (const node of nodes) work += (node.textContent ?? node).length;
        append.apply(this, nodes);
      };
      const { textContent } = streamed([start, ...Array(count).fill(line.repeat(10))]);
      Element.prototype.append = append;
      return [work, textContent.split(line.trim().slice(2)).length - 1];
    }"""
    (short, _), (long, shown) = (renderer.evaluate(script, [start, line, count]) for count in (50, 400))
    assert shown == 4000
    assert long < 16 * short


def test_a_long_block_is_laid_out_for_ever_larger_pieces(renderer):
    """Counted as the length of the text that each change falls in."""
    script = """(count) => {
      const { appendData } = Text.prototype;
      let work = 0;
      Text.prototype.appendData = function (text) {
        work += this.length;
        appendData.call(this, text);
      };
      const { textContent } = streamed(Array(count).fill("word "));
      Text.prototype.appendData = appendData;
      return [work, textContent.length / (5 * count)];
    }"""
    (short, _), (long, shown) = (renderer.evaluate(script, count) for count in (2000, 20_000))
    assert 0.997 < shown <= 1
    assert long < 16 * short
