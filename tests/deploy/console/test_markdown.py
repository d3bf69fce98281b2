"""A reply's Markdown, and what must stay text in it."""

import json

import pytest
from playwright.sync_api import expect

from tests.deploy.console.steps import (
    MARKUP,
    OTHER_HOST,
    answering,
    at_both_widths,
    button,
    choose,
    field,
    fits_the_window,
    open_chat,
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
FORMULAS = r"""So $a_1 * b_2 * c$ and \(f'(x) = \mathscr{L}\):
$$
\frac{1}{2}
- x
$$

1. Then
   \[ \sqrt{y} \]"""
NOT_FORMULAS = [
    "It costs $5 and $10, or $5-$10, or $1,000.50/$2.",
    "Pay 5$ or 6$, 7$/8$, $5 (US$), or $ 9 and $ 10.",
    "Set $HOME/$USER, ${A}/${B} and $(a)/$(b).",
    r"$\frac{1$ and $\nosuchcommand$",
]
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
    choice = {"delta": {"content": "\n\n".join(blocks)}, "finish_reason": "stop"}
    chunk = {"model": "tiny", "choices": [choice]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    stream = {"body": body, "content_type": "text/event-stream"}
    chat.route("**/chat/completions", lambda route: route.fulfill(**stream))
    expect(say(chat, "Loop.").locator(".answer pre")).to_have_text(blocks)


def test_the_browser_itself_would_refuse_markup(chat):
    with pytest.raises(Exception, match="TrustedHTML"):
        chat.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_a_text_that_grows_looks_as_it_would_whole_and_keeps_a_selection(chat):
    odd = "a\r\n===\r\n\n- a\n- b\n\n- c\n\n> q\n> ```js\n> x\n\n---\n\n    code\n"
    linked = "[x] and [y]\n\n[x]: https://example.invalid"
    assert chat.evaluate(GROW, [REPLY, odd, linked, FORMULAS, *HOSTILE]) == []
    assert chat.evaluate(SELECT_AND_GROW) == "One"


def test_a_chat_works_and_copies_over_plain_http_from_another_host(page, pool):
    open_chat(page, f"http://{OTHER_HOST}:{pool.port}")
    assert page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
    answering(page, "```\nplain\n  http\n```")
    answer = say(page, "Show me.").locator(".answer")
    button(answer, "Copy").click()
    expect(button(answer, "Copied")).to_be_visible()
    field(page).press("Control+V")
    expect(field(page)).to_have_value("plain\n  http")


@at_both_widths
def test_formulas_are_rendered_and_a_wide_one_scrolls(chat):
    wide = "x+" * 80 + "1"
    answering(chat, f"{FORMULAS}\n\n$${wide}$$\n\nIn a line: ${wide}$.")
    answer = say(chat, "Show me.").locator(".answer")
    expect(answer.locator("math")).to_have_count(6)
    expect(answer.locator("math[display=block]")).to_have_count(3)
    expect(answer.locator("msub")).to_have_text(["a1", "b2"])
    expect(answer.locator("li msqrt")).to_contain_text("y")
    above, below = (part.bounding_box() for part in answer.locator("mfrac > *").all())
    assert above["y"] + above["height"] <= below["y"]
    expect(answer.locator("em, ul")).to_have_count(0)
    assert chat.locator("#transcript").evaluate("box => box.scrollWidth === box.clientWidth")


def test_money_code_and_broken_formulas_stay_text(chat):
    answering(chat, "\n\n".join([*NOT_FORMULAS, r"`$x$`, \$y\$ \[1, 2\]", "```\n$$z$$\n```"]))
    answer = say(chat, "How much?").locator(".answer")
    expect(answer.locator("p, pre")).to_have_text([*NOT_FORMULAS, "$x$, $y$ [1, 2]", "$$z$$"])
    expect(answer.locator("math")).to_have_count(0)


def test_a_formula_makes_no_link_image_or_id(chat):
    formulas = [
        r"x \label{stop} \tag{1}",
        r"\ref{stop}",
        r"\href{https://example.invalid}{x}",
        r"\includegraphics{https://example.invalid/x.png}",
        r"\def\a{\a\a}\a",
    ]
    answering(chat, "\n\n".join(f"$${formula}$$" for formula in formulas))
    answer = say(chat, "Try.").locator(".answer")
    expect(answer.locator("math").first).to_contain_text("x")
    expect(answer.locator("[id], [href], img")).to_have_count(0)
