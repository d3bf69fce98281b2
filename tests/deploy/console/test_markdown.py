"""A reply's Markdown, and what must stay text in it."""

import json

import pytest
from playwright.sync_api import expect

from tests.deploy.console.steps import (
    MARKUP,
    answering,
    at_both_widths,
    button,
    choose,
    fits_the_window,
    say,
)

CODE = f'def add(a, b):\n    if a < b:\n        return "{"wide " * 40}"'
REPLY = f"""\
# Title

Some **bold**, `a <b>` and [a link](https://example.invalid/x).

3. three
   - nested

| left | right |
|---|--:|
| a | 1 |

```python
{CODE}
```"""
HOSTILE = [
    "<script>alert(1)</script>",
    "<iframe src='//example.invalid'></iframe> <style>*{color:red}</style>",
    "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) <javascript:alert(1)>",
    "[c](data:text/html,x) [d](/models?reload=1) [e](//example.invalid) [f]()",
    "[g][ref]\n\n[ref]: vbscript:x",
    "![h](data:image/png;base64,AAAA) ![i](console/icon.svg)",
    '```"><img src=x onerror=alert(1)>\n</code><img src=x>\n```',
    "```html\n<img src=x onerror=alert(1)><script>alert(1)</script>\n```",
    "```constructor\nx\n```\n\n```__proto__\nx\n```",
]
GROW = """async (texts) => {
    const { setMarkdown } = await import("./console/chat/markdown.js");
    const [grown, differing] = [document.createElement("div"), []];
    for (const text of texts) {
        for (let end = 0; end <= text.length; end++) {
            const whole = document.createElement("div");
            for (const each of [grown, whole]) setMarkdown(each, text.slice(0, end));
            if (!grown.isEqualNode(whole)) differing.push(text.slice(0, end));
        }
    }
    return differing;
}"""
SELECT_AND_GROW = """async () => {
    const { setMarkdown } = await import("./console/chat/markdown.js");
    const box = document.body.appendChild(document.createElement("div"));
    setMarkdown(box, "One two");
    const text = box.firstChild.firstChild;
    getSelection().setBaseAndExtent(text, 0, text, 3);
    setMarkdown(box, "One two *three*\\n\\nFour");
    return String(getSelection());
}"""


@at_both_widths
def test_markdown_is_laid_out_and_code_is_highlighted_and_copied(chat):
    answering(chat, REPLY)
    turn = say(chat, "Show me.")
    answer = turn.locator(".answer")
    expect(answer.get_by_role("heading")).to_have_text("Title")
    expect(answer.locator("strong, p code")).to_have_text(["bold", "a <b>"])
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.invalid/x")
    expect(answer.locator("ol[start='3'] ul")).to_have_text("nested")
    expect(answer.get_by_role("cell", name="1")).to_have_css("text-align", "right")
    expect(answer.locator("[data-scope=keyword]")).to_have_text(["def", "if", "return"])
    expect(answer.locator("pre")).to_have_css("white-space", "pre")
    assert fits_the_window(chat)
    for place, text in [(answer, CODE), (turn.locator("footer"), REPLY)]:
        button(place, "Copy").click()
        expect(button(place, "Copied")).to_be_visible()
        assert chat.evaluate("navigator.clipboard.readText()") == text


def test_code_is_copied_where_the_page_is_no_secure_context(chat):
    answering(chat, "```\nplain\n  http\n```")
    answer = say(chat, "Show me.").locator(".answer")
    chat.evaluate("""() => {
        window.board = navigator.clipboard;
        Object.defineProperty(navigator, "clipboard", { value: undefined });
    }""")
    button(answer, "Copy").click()
    assert chat.evaluate("board.readText()") == "plain\n  http"


def test_markup_in_questions_reasoning_and_answers_stays_text(chat):
    answering(chat, f"<think>Hm, {MARKUP}</think>{MARKUP}")
    choose(chat, MARKUP)
    turn = say(chat, MARKUP)
    read = MARKUP.replace("&amp;", "&")  # as Markdown has it
    expect(turn.locator(".answer")).to_have_text(read)
    expect(turn.locator(".reasoning p")).to_have_text(f"Hm, {read}")
    expect(turn.locator(".question .text")).to_have_text(MARKUP)
    expect(chat.locator("#spoken")).to_have_text(MARKUP)
    expect(chat.locator("main img, .turn b, .model b, .conversation b")).to_have_count(0)


def test_no_script_link_or_image_of_a_model_is_live(chat):
    answering(chat, "\n\n".join([*HOSTILE, "![a cat](https://example.invalid/cat.png)"]))
    answer = say(chat, "Try.").locator(".answer")
    expect(answer.locator("a")).to_have_text(["[image: a cat]"])
    expect(answer.locator("img, script, iframe, style, [onerror]")).to_have_count(0)
    expect(answer).to_contain_text("<script>alert(1)</script>")
    expect(answer).to_contain_text("[a](javascript:alert(1))")


def test_what_is_nested_without_end_is_shown_as_it_was_written(chat):
    blocks = ["*" * 500 + "a" + "*" * 500, "```js\n" + "`${" * 6000]
    chunk = {"model": "tiny", "choices": [{"delta": {"content": "\n\n".join(blocks)}}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    chat.route("**/chat/completions", lambda route: route.fulfill(body=body))
    expect(say(chat, "Loop.").locator(".answer pre")).to_have_text(blocks)


def test_the_browser_itself_would_refuse_markup(chat):
    with pytest.raises(Exception, match="TrustedHTML"):
        chat.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_a_text_that_grows_looks_as_it_would_whole_and_keeps_a_selection(chat):
    odd = "a\r\n===\r\n\n- a\n- b\n\n- c\n\n> q\n> ```js\n> x\n\n---\n\n    code\n"
    linked = "[x] and [y]\n\n[x]: https://example.invalid"
    assert chat.evaluate(GROW, [REPLY, odd, linked, *HOSTILE]) == []
    assert chat.evaluate(SELECT_AND_GROW) == "One"
