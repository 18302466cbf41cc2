"""The playground in a real browser, against a real server."""

import json
import math
import os
import re
import shutil
import subprocess
import time

import pytest
from peft import LoraConfig, get_peft_model
from playwright.sync_api import expect

from tests.server.playground.browsing import (
    ENDED,
    KEY,
    MARKUP,
    answer_with,
    choose,
    clipboard,
    constrain,
    fill,
    press,
    run,
    shades,
    shown,
    visiting,
)
from tests.server.serving import serving
from tests.tiny import SMOLLM2, tiny_network


def test_a_completion_is_the_servers_answer_with_its_timings(page, server, slow):
    fill(page, {"Prompt": "Hello", "Temperature": 0.9, "Top k": 20, "Seed": 4, "Repetition penalty": 1.1})
    run(page)
    body = {"prompt": "Hello", "max_length": 12, "temperature": 0.9, "top_k": 20, "seed": 4, "repetition_penalty": 1.1}
    answer = server.client.post("/generate", json=body).json()
    assert shown(page) == ["Hello" + answer["text"]]
    expect(page.locator("#count")).to_have_text(str(len(answer["token_ids"])))
    expect(page.locator("#first")).to_have_text(re.compile(r"^\d+ ms$"))
    expect(page.locator("#rate")).to_have_text(re.compile(r"^\d+\.\d$"))
    expect(page.get_by_role("status")).to_contain_text("Seed 4.")


@pytest.mark.parametrize("mode", ["Completion", "Chat"])
def test_each_character_is_shaded_by_the_probability_of_its_tokens(page, server, mode):
    choose(page, mode)
    page.locator("#prompt").fill("Hi")
    constrain(page, "Regex", "[a-z]{3}🦩[a-z]")
    run(page)
    body = {"prompt": "Hi" if mode == "Completion" else "[user]Hi>", "regex": "[a-z]{3}🦩[a-z]", "logprobs": True}
    answer = server.client.post("/generate", json=body).json()
    scores = answer["logprobs"]
    texts, chances, _ = zip(*shades(page), strict=True)
    assert list(texts) == list(answer["text"])
    assert [math.log(p) for p in chances] == pytest.approx([*scores[:3], sum(scores[3:7]), scores[7]], abs=0.01)


def test_shading_follows_text_that_lags_its_tokens_and_is_darker_where_less_likely(page):
    def chunk(text, tokens, chances, reason=None):
        logprobs = {"tokens": tokens, "token_logprobs": [math.log(p) for p in chances]}
        return {"choices": [{"text": text, "logprobs": logprobs, "finish_reason": reason}]}

    chunks = [
        chunk("one tw", ["one", "<|pad|>", " two"], [0.9, 0.3, 0.5]),
        chunk("o!", ["!", " end"], [0.1, 1], "stop"),
    ]
    answer_with(page, chunks)
    run(page)
    texts, chances, opacities = zip(*shades(page), strict=True)
    assert texts == ("one", " tw", "o", "!")
    assert chances == pytest.approx((0.9, 0.5, 0.5, 0.1))
    assert opacities[0] < opacities[1] < opacities[3]


def test_a_stop_string_ends_the_answer(page, server):
    fill(page, {"Prompt": "Hello", "Max new tokens": 200, "Temperature": 1, "Seed": 1})
    whole = server.client.post("/generate", json={"prompt": "Hello", "max_length": 200, "temperature": 1, "seed": 1})
    letter = re.findall("[a-z]", whole.json()["text"])[0]
    fill(page, {"Stop strings": f"{letter}\n\\n\\n\n"})
    assert run(page)["stop"] == [letter, "\n\n"]
    assert shown(page) == ["Hello" + whole.json()["text"].split(letter)[0]]


def test_a_chat_sends_its_history_which_survives_a_change_of_mode_until_it_is_cleared(page):
    choose(page, "Chat")
    constrain(page, "Regex", "ok")
    fill(page, {"System message": "Be brief.", "Message": "one"})
    run(page)
    choose(page, "Completion")
    assert shown(page) == []
    choose(page, "Chat")
    fill(page, {"Message": "two"})
    turns = [(message["role"], message["content"]) for message in run(page)["messages"]]
    assert turns == [("system", "Be brief."), ("user", "one"), ("assistant", "ok"), ("user", "two")]
    assert shown(page) == ["one", "ok", "two", "ok"]
    press(page, "Clear")
    fill(page, {"Message": "three"})
    assert [message["content"] for message in run(page)["messages"]] == ["Be brief.", "three"]


def test_a_schema_gives_json_that_fits_within_the_limit(page):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    constrain(page, "JSON schema", json.dumps(schema | {"additionalProperties": False}, indent=2) + "\n")
    fill(page, {"Prompt": "", "Max new tokens": 20})
    run(page)
    assert isinstance(json.loads(shown(page)[0])["a"], str)


@pytest.mark.parametrize("mode", ["Completion", "Chat"])
def test_markup_from_the_model_the_user_or_the_server_stays_text(page, mode):
    choose(page, mode)
    page.locator("#prompt").fill(MARKUP)
    fill(page, {"Max new tokens": 100})
    constrain(page, "Regex", re.escape(MARKUP))
    run(page)
    assert "".join(shown(page)) == MARKUP * 2
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")
    assert page.locator("img, b, i").count() == 0


def test_tokens_show_as_they_come_and_stop_ends_the_servers_work(page, server, slow):
    def aborted():
        return server.service.metrics.registry.get_sample_value(
            "tokenloom_request_failure_total", {"reason": "aborted"}
        )

    fill(page, {"Max new tokens": 900})
    constrain(page, "Regex", "[a-z]{900}")
    for stop in (lambda: press(page, "Stop"), lambda: page.keyboard.press("Escape")):
        before, deadline = aborted() or 0, time.monotonic() + 20
        press(page, "Clear")
        press(page, "Run")
        expect(page.locator(".token").nth(2)).to_be_visible()
        stop()
        expect(page.get_by_role("status")).to_have_text("Stopped.")
        while aborted() != before + 1 or not server.runtime.worker.engine.idle:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert 3 <= page.locator(".token").count() < 900


def test_errors_are_shown_and_cost_no_message(page):
    choose(page, "Chat")
    fill(page, {"Message": "keep me"})
    for change, said in [
        (lambda: fill(page, {"API key": "wrong"}), "key"),
        (lambda: fill(page, {"API key": KEY, "Top k": 2**32}), "Top k: must be from"),
        (lambda: (fill(page, {"Top k": ""}), constrain(page, "Regex", "(")), "Regex: "),
        (lambda: constrain(page, "JSON schema", "{oops"), "JSON schema: "),
        (lambda: constrain(page, "Regex", ""), "the box is empty"),
    ]:
        change()
        press(page, "Run")
        expect(page.get_by_role("alert")).to_contain_text(said)
    constrain(page, "Regex", "ok")
    assert run(page)["messages"] == [{"role": "user", "content": "keep me"}]
    expect(page.get_by_role("alert")).to_be_empty()


@pytest.mark.parametrize(
    ("stream", "said"), [('data: {"error": {"message": "Broke."}}\n\n', "Broke."), (": cut\n\n", "connection closed")]
)
def test_a_stream_that_breaks_says_so(page, stream, said):
    page.route("**/v1/completions", lambda route: route.fulfill(body=stream))
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text(said)


@pytest.mark.skipif(shutil.which("curl") is None, reason="no curl on PATH")
def test_the_copied_command_gets_the_same_answer_in_a_shell_and_holds_no_key(page, tmp_path):
    prompt = 'it\'s "$(touch owned)" `touch owned` \\ !!\né'
    fill(page, {"Prompt": prompt, "Temperature": 1})
    run(page)
    press(page, "Copy as curl")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    command = clipboard(page)
    environment = {"PATH": os.environ["PATH"], "TOKENLOOM_API_KEY": KEY}
    printed = subprocess.run(["sh", "-c", command], env=environment, cwd=tmp_path, capture_output=True, timeout=60)
    assert shown(page) == [prompt + json.loads(printed.stdout)["choices"][0]["text"]]
    assert KEY not in command
    assert not list(tmp_path.iterdir())


def test_a_chat_can_be_held_by_keyboard_alone(page):
    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.name || document.activeElement.id") == name:
                return
        pytest.fail(f"Tab never reaches {name}")

    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(KEY)
    tab_to("mode")
    page.keyboard.press("ArrowLeft")
    for name, typed in {"prompt": "Hi", "kind": "R", "pattern": "yes"}.items():
        tab_to(name)
        page.keyboard.press("Control+a")
        page.keyboard.type(typed)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_have_text(ENDED)
    assert shown(page) == ["Hi", "yes"]
    tab_to("clear")
    page.keyboard.press("Enter")
    expect(page.locator(".turn")).to_have_count(0)


def test_nothing_overflows_a_phones_width(page):
    page.set_viewport_size({"width": 320, "height": 640})
    fill(page, {"Prompt": "x" * 300})
    run(page)
    press(page, "Copy as curl")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#output").evaluate("e => e.scrollWidth <= e.clientWidth")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_least_likely_text_is_readable_in_either_scheme(page, scheme):
    def colour(selector, name):
        value = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
        return [float(number) for number in re.findall(r"[\d.]+", value)]

    def luminance(rgb):  # as WCAG defines it
        linear = [c / 255 / 12.92 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in rgb]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page.emulate_media(color_scheme=scheme)
    constrain(page, "Regex", "🦩")
    run(page)
    *shade, alpha = colour(".token", "backgroundColor")
    behind = [alpha * a + (1 - alpha) * b for a, b in zip(shade, colour("#output", "backgroundColor"), strict=True)]
    ink, paper = luminance(colour(".token", "color")), luminance(behind)
    assert (ink > paper) == (scheme == "dark")
    assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5


def test_every_example_gets_the_right_answer_from_the_default_model(browser):
    answers = {
        "Regex": "1969-07-20",
        "JSON schema": {"name": "Maria", "age": 34, "city": "Lisbon"},
        "Choice": "Rome",
        "Grammar": "SELECT name FROM users WHERE age > 30;",
    }
    with serving(SMOLLM2, threads=1) as server, visiting(browser, server) as page:
        for mode, free in {"Completion": "evaporation, condensation, and precipitation", "Chat": "Paris"}.items():
            choose(page, mode)
            for kind, right in answers.items():
                page.get_by_label("Constraint").select_option(label=kind)
                text = run(page).get("prompt", "")
                text = shown(page)[-1].removeprefix(text)
                assert (json.loads(text) if kind == "JSON schema" else text) == right
            page.get_by_label("Constraint").select_option(label="None")
            fill(page, {"Max new tokens": 12})
            run(page)
            assert free in shown(page)[-1]
            fill(page, {"Max new tokens": 128})
        page.get_by_label("Tool calls").select_option(label="Required")
        run(page)
        assert json.loads(page.locator(".call").first.text_content()) == {"city": "Paris"}


def test_an_example_replaces_the_users_own_text_only_when_asked_to(page):
    fill(page, {"Prompt": "Mine"})
    page.get_by_label("Constraint").select_option(label="Regex")
    expect(page.locator("#prompt")).to_have_value("Mine")
    press(page, "Example")
    expect(page.locator("#prompt")).to_have_value(re.compile("Apollo"))
    expect(page.locator("#pattern")).to_have_value(r"\d{4}-\d{2}-\d{2}")


def test_an_error_in_a_constraint_is_pointed_at(page):
    for kind, value, where in [
        ("Regex", "a🦩b(c", "a🦩b(c\n   ^"),
        ("JSON schema", '{\n "type": oops\n}', ' "type": oops\n         ^'),
        ("JSON schema", '{\n "type": "string",\n}', "}\n^"),
        ("Grammar", 'start: word\nword: "a" ) "b"', 'word: "a" ) "b"\n          ^'),
        ("Grammar", 'start: "hello " x nam\nx: "a"', 'start: "hello " x nam\n' + " " * 18 + "^"),
        ("JSON schema", '{"enum": [', '{"enum": [\n          ^'),
    ]:
        constrain(page, kind, value)
        press(page, "Run")
        expect(page.get_by_role("alert")).not_to_be_empty()
        assert page.locator("#where").text_content() == where


def test_reasoning_calls_and_warnings_stand_apart_from_the_text_and_calls_get_their_results(page):
    def call(index, arguments, **start):
        return {"tool_calls": [{"index": index, "id": f"id{index}", "function": {"arguments": arguments, **start}}]}

    deltas = [{"reasoning_content": "Hm"}, {"reasoning_content": "m."}, {"content": "Looking."}]
    deltas += [call(0, '{"a"', name="first"), call(0, ": 1}"), call(1, "{}", name="<b>second</b>")]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "warnings": ["Mind <b>this</b>."]})
    answer_with(page, chunks)
    choose(page, "Chat")
    run(page)
    assert page.locator(".reasoning").all_text_contents() == ["ReasoningHmm."]
    assert page.locator(".call").all_text_contents() == ['{"a": 1}', "{}"]
    assert page.locator("#warnings li").all_text_contents() == ["Warning: Mind <b>this</b>."]
    fill(page, {"Result of first": "one"})
    press(page, "Run")
    fill(page, {"Result of <b>second": "two"})
    _, turn, *results = run(page)["messages"]
    assert (turn["content"], turn["reasoning_content"]) == ("Looking.", "Hmm.")
    assert turn["tool_calls"][0]["function"] == {"name": "first", "arguments": '{"a": 1}'}
    assert [(each["tool_call_id"], each["content"]) for each in results] == [("id0", "one"), ("id1", "two")]
    assert page.locator("b").count() == 0


def test_a_schema_that_says_nothing_gets_the_servers_warning(page):
    constrain(page, "JSON schema", '{"name": "string"}')
    run(page)
    expect(page.get_by_label("Warnings")).to_contain_text("name")


def test_without_a_chat_template_the_page_leads_to_completion_and_an_adapter_can_be_picked(
    browser, tiny_llama, tmp_path
):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64, init_lora_weights=False)
    get_peft_model(tiny_network(), config).save_pretrained(tmp_path)
    with serving(tiny_llama, lora={"mine": tmp_path}, threads=1) as server, visiting(browser, server) as page:
        expect(page.get_by_role("note")).to_contain_text("no chat template")
        expect(page.get_by_role("radio")).to_have_count(1)
        expect(page.get_by_role("radio", name="Completion")).to_be_checked()
        fill(page, {"Prompt": "Hello", "Max new tokens": 12})
        page.get_by_label("Adapter").select_option(label="mine")
        run(page)
        bodies = [{"prompt": "Hello", "max_length": 12, "adapter": name} for name in ("mine", None)]
        adapted, plain = (server.client.post("/generate", json=body).json()["text"] for body in bodies)
        assert shown(page) == ["Hello" + adapted] != ["Hello" + plain]


def test_the_api_page_lists_the_routes_with_nothing_from_elsewhere(page):
    page.get_by_role("link", name="API").click()
    for route in ("/generate", "/v1/embeddings", "/v1/messages"):
        expect(page.locator(f'[data-path="{route}"]')).to_be_visible()
