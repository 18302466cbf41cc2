"""Chats in the playground: Markdown, what the browser keeps, pictures, and following the server."""

import base64
import math
import re
import shutil

import pytest
from playwright.sync_api import expect
from transformers import AutoModelForSequenceClassification

from tests.chat.pictures.drawing import plain, saved, seeing
from tests.embeddings.tiny import save_network
from tests.server.playground.browsing import (
    KEY,
    MARKUP,
    answer_with,
    clipboard,
    constrain,
    fill,
    press,
    run,
    shades,
    shown,
    unlock,
    visiting,
)
from tests.server.sdk import THINKING_TEMPLATE, writing
from tests.server.serving import serving
from tests.server.watching import braked, until_idle
from tests.tiny import byte_tokenizer

CODE = 'if a < b:\n    print("<b>")\n'
MARKDOWN = f"""# Plan
1. **one** and `two`
2. [site](https://example.com/) [bad](javascript:alert(1)) ![pixel](https://example.com/p.png)

{MARKUP}

| a | b |
|---|--:|
| 1 | 2 |

```python
{CODE}```"""


def said(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def history(page):
    return page.get_by_label("History").locator("option").all_text_contents()


def test_markdown_is_formatted_and_its_code_is_copied_and_nothing_in_it_runs_or_loads(chat, server):
    with writing(server, MARKDOWN):
        run(chat)
    answer = chat.locator(".markdown")
    expect(answer.locator("pre")).to_have_text(CODE)
    assert [answer.locator(tag).all_text_contents() for tag in ("h1", "li strong", "td[align=right]")] == [
        ["Plan"],
        ["one"],
        ["2"],
    ]
    links = answer.locator("a").evaluate_all("all => all.map(a => [a.href, a.rel])")
    assert links == [["https://example.com/", "noreferrer"], ["https://example.com/p.png", "noreferrer"]]
    assert MARKUP.replace("&amp;", "&") in answer.text_content() and chat.locator("img, b").count() == 0
    answer.get_by_role("button", name="Copy").click()
    assert clipboard(chat) == CODE
    chat.get_by_label("Markdown").uncheck()
    assert shown(chat)[1] == MARKDOWN


def test_formatted_text_keeps_the_shades_of_its_own_tokens(chat):
    tokens = {"**": 0.1, "a": 0.2, "** [": 0.3, "b": 0.4, "](http://c/)": 0.5, "c": 0.6, "\n```py\n": 0.7, "py": 0.8}
    scores = {"content": [{"bytes": list(text.encode()), "logprob": math.log(p)} for text, p in tokens.items()]}
    answer_with(
        chat, [{"choices": [{"delta": {"content": "".join(tokens)}, "logprobs": scores, "finish_reason": "stop"}]}]
    )
    run(chat)
    expect(chat.locator(".markdown")).to_be_visible()
    assert [(text, p) for text, p, _ in shades(chat)] == [("a", 0.2), ("b", 0.4), ("c", 0.6), ("py", 0.8)]


def test_text_that_is_too_slow_to_format_is_refused_and_shown_as_it_is(chat):
    text = "[" * 200_000
    answer_with(chat, [{"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}])
    with chat.expect_response("**/playground/markdown") as formatted:
        run(chat)
    assert "too long" in formatted.value.json()["error"]["message"] and shown(chat)[1] == text


def test_a_reload_keeps_the_chat_its_settings_and_unsent_text_and_not_the_key(chat, server):
    fill(chat, {"System message": "Be brief.", "Top k": 7, "Message": "one"})
    with writing(server, "*ok*"):
        run(chat)
        expect(chat.locator("em")).to_have_text("ok")
        fill(chat, {"Message": "two"})
        chat.reload()
        assert shown(chat) == ["one", "ok"]
        expect(chat.get_by_role("note")).to_have_text("This server needs a key.")
        expect(chat.get_by_label("API key")).to_be_focused()
        assert KEY not in chat.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        unlock(chat)
        body = run(chat)
    assert said(body) == [("system", "Be brief."), ("user", "one"), ("assistant", "*ok*"), ("user", "two")]
    assert body["top_k"] == 7


def test_nothing_typed_is_lost_to_an_example_an_edit_a_second_tab_or_a_slip_on_clear(chat, server):
    with writing(server, "ok"):
        fill(chat, {"Message": "mine"})
        run(chat)
        chat.get_by_label("Tool calls").select_option(label="Auto")
        assert shown(chat)[0] == "mine"
        constrain(chat, "Regex", "ok|no")
        fill(chat, {"Message": "unsent"})
        press(chat, "Example")
        assert shown(chat) == []
        chat.get_by_label("History").select_option(label="mine")
        expect(chat.get_by_label("Message", exact=True)).to_have_value("unsent")
        expect(chat.locator("#pattern")).to_have_value("ok|no")
        press(chat, "Clear")
        expect(chat.get_by_role("status")).to_have_text("Cleared.")
        assert "mine" not in history(chat)
        press(chat, "Undo")
        assert said(run(chat))[::2] == [("user", "mine"), ("user", "unsent")]
        assert said(run(chat, "Retry"))[-1] == ("user", "unsent") and len(shown(chat)) == 4

        other = chat.context.new_page()
        other.goto(server.url)
        fill(other, {"Message": "in the second tab"})
        fill(chat, {"Message": "in the first tab"})
        press(chat, "Edit")
        fill(chat, {"Message": "edited"})
        assert said(run(chat))[::2] == [("user", "mine"), ("user", "edited")]
    kept = chat.evaluate("JSON.stringify(localStorage)")
    assert all(text in kept for text in ("unsent", "in the second tab", "in the first tab", "edited"))


def test_after_a_stop_before_any_text_or_within_a_call_the_next_message_is_the_users(chat, server, slow):
    fill(chat, {"Message": "one", "Temperature": 1})
    with braked(server):
        press(chat, "Run")
        expect(chat.locator(".turn")).to_have_count(2)
        press(chat, "Stop")
        expect(chat.get_by_role("status")).to_have_text(re.compile(r"Stopped\. Seed \d+\."))
    until_idle(server)
    assert shown(chat) == ["one"]
    chat.get_by_label("Tool calls").select_option(label="Auto")
    with writing(server, '<tool_call>{"name": "get_weather", "arguments": {"city": "' + "a" * 400, "ok"):
        fill(chat, {"Message": "two"})
        press(chat, "Run")
        expect(chat.locator(".call")).to_be_visible()
        press(chat, "Stop")
        expect(chat.locator(".call.cut")).to_be_visible()
        until_idle(server)
        fill(chat, {"Message": "three"})
        assert said(run(chat)) == [("user", "one"), ("user", "two"), ("user", "three")]


def test_long_integers_are_sent_as_typed(chat):
    constrain(chat, "JSON schema", '{\n  "const": 12345678901234567891\n}')
    run(chat)
    assert shown(chat)[1].strip() == "12345678901234567891"


def test_on_a_phone_an_error_comes_into_view_and_a_probability_is_a_tap_or_a_key_away(browser, server):
    with visiting(browser, server, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True) as page:
        unlock(page)
        constrain(page, "Regex", "a(")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("alert")).to_contain_text("Regex: ")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        constrain(page, "Regex", "[a-c][d-f]")
        run(page)
        page.locator(".token").first.tap()
        for text, p, _ in shades(page):
            expect(page.locator("#chance")).to_contain_text(f'"{text}"')
            assert float(re.search(r"of (.*)%", page.locator("#chance").text_content())[1]) == pytest.approx(
                100 * p, 0.01
            )
            page.locator("#output").press("ArrowRight")


def test_a_picture_can_be_attached_pasted_or_dropped_and_outlasts_a_reload(browser, tmp_path):
    def hand_over(kind, data, name="picture"):
        page.evaluate(
            """([kind, data, name]) => {
                const files = new DataTransfer();
                files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
                const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
                const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
                document.querySelector("#prompt").dispatchEvent(event);
            }""",
            [kind, base64.b64encode(data).decode(), name],
        )

    with seeing(tmp_path) as (path, eyes), serving(path, threads=1) as server, visiting(browser, server) as page:
        with page.expect_file_chooser() as chooser:
            press(page, "Attach")
        chooser.value.set_files(
            [{"name": f"{c}.png", "mimeType": "image/png", "buffer": saved(plain(c))} for c in ("white", "red")]
        )
        press(page, "Remove picture 1")
        hand_over("paste", saved(plain("lime"), "GIF"))
        expect(page.locator("#attached img")).to_have_count(2)
        hand_over("drop", saved(plain("blue"), "WEBP", lossless=True))
        expect(page.locator("#attached img")).to_have_count(3)
        hand_over("drop", b"%PDF-1.7", "notes.pdf")
        expect(page.get_by_role("alert")).to_contain_text("notes.pdf is not a PNG")
        fill(page, {"Max new tokens": 2})
        run(page)
        colours = eyes.take_colours()
        page.reload()
        expect(page.locator(".turn img").last).to_have_js_property("naturalWidth", 8)
        fill(page, {"Message": "And?"})
        run(page)
        assert colours == eyes.take_colours() == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def test_the_picker_leads_to_reasoning_embeddings_and_reranking(browser, tiny_llama, tmp_path):
    embedder = save_network(tmp_path / "embedder", "bert")
    reranker = save_network(tmp_path / "reranker", "bert", AutoModelForSequenceClassification)
    models, texts = [tiny_llama, embedder, reranker], ["one", "<b>two</b>", "three"]
    with serving(models, chat_template=THINKING_TEMPLATE, threads=1) as server, visiting(browser, server) as page:
        page.get_by_label("Reasoning").select_option(label="High")
        fill(page, {"Message": "mine", "Max new tokens": 1})
        assert run(page)["reasoning_effort"] == "high"
        server.runtime = server.service.registry.offers[str(tiny_llama)].runtime
        fill(page, {"Max new tokens": 50})
        with writing(server, "<think>Hm.</think>ok"):
            run(page, "Retry")
        expect(page.locator(".reasoning")).to_have_text("ReasoningHm.")
        expect(page.locator(".markdown")).to_have_text("ok")

        page.get_by_label("Model", exact=True).select_option(reranker)
        fill(page, {"Query": "two", "Documents": "\n".join(texts)})
        run(page)
        results = server.client.post("/v1/rerank", json={"query": "two", "documents": texts}).json()["results"]
        ranked = [
            [str(at), f"{each['relevance_score']:.3f}", texts[each["index"]]] for at, each in enumerate(results, 1)
        ]
        assert [row.locator("td").all_text_contents() for row in page.locator("tr").all()[1:]] == ranked

        page.get_by_label("Model", exact=True).select_option(embedder)
        fill(page, {"Texts": "one\n\ntwo"})
        run(page)
        a, b = (
            each["embedding"]
            for each in server.client.post("/v1/embeddings", json={"input": ["one", "two"]}).json()["data"]
        )
        cosine = f"{sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b):.3f}"
        assert page.locator(".score").all_text_contents() == ["1.000", cosine, cosine, "1.000"]

        page.get_by_label("Model", exact=True).select_option(str(tiny_llama))
        assert shown(page)[0] == "mine"


def test_the_page_waits_for_a_server_that_loads_and_follows_one_that_is_restarted(browser, tiny_llama):
    with browser.new_context() as context:
        page = context.new_page()
        with serving(tiny_llama, {"served_model_name": "old"}, chat_template=THINKING_TEMPLATE, threads=1) as server:
            server.service.registry.started = False
            page.goto(server.url)
            expect(page.get_by_role("note")).to_contain_text("still loading")
            server.service.registry.started = True
            expect(page.get_by_label("Model", exact=True)).to_have_value("old")
            fill(page, {"Message": "mine", "Max new tokens": 2})
        press(page, "Run")
        expect(page.get_by_role("alert")).to_have_text("Cannot reach the server.")
        with serving(tiny_llama, {"served_model_name": "new", "port": server.port}, chat_template=THINKING_TEMPLATE):
            body = run(page)
            assert (body["model"], said(body)) == ("new", [("user", "mine")])
            expect(page.get_by_role("note")).to_be_empty()


def test_every_example_of_the_api_page_works(tiny_llama, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"])
    tokenizer.save_pretrained(folder := shutil.copytree(tiny_llama, tmp_path / "model"))
    reranker = save_network(tmp_path / "reranker", "bert", AutoModelForSequenceClassification)
    models = [folder, save_network(tmp_path / "embedder", "bert"), reranker]
    with serving(models, chat_template=THINKING_TEMPLATE, threads=1) as server:
        document = server.client.get("/openapi.json").json()
        posts = {path: each["post"] for path, each in document["paths"].items() if "post" in each}
        for path, post in posts.items():
            name = post["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            response = server.client.post(path, json=document["components"]["schemas"][name]["examples"][0])
            assert response.status_code == 200, (path, response.text)
    assert {"/tokenize", "/detokenize", "/v1/messages/count_tokens", "/api/chat"} < posts.keys()
