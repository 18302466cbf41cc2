"""Driving the playground as a user would."""

import json
import re
from contextlib import contextmanager

from playwright.sync_api import expect

KEY = "sesame"
ENDED = re.compile("Finished|Reached the token limit")
MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>&amp;</b>"


@contextmanager
def visiting(browser, server, **options):
    """Any script error, or any request that leaves the server, fails the test."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        page.goto(server.url)
        yield page
        assert not faults


def unlock(page):
    fill(page, {"API key": KEY})
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model", exact=True)).not_to_be_empty()


def fill(page, values):
    for label, value in values.items():
        page.get_by_label(re.compile(f"^{label}")).fill(str(value))


def choose(page, mode):
    page.locator("#modes").get_by_text(mode, exact=True).click()


def constrain(page, kind, pattern):
    page.get_by_label("Constraint").select_option(label=kind)
    page.locator("#pattern").fill(pattern)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def run(page, button="Run"):
    """The body that the page sent, once its answer is over."""
    with page.expect_request(re.compile("(completions|embeddings|rerank)$")) as sent:
        press(page, button)
    expect(page.get_by_role("status")).to_have_text(ENDED)
    return sent.value.post_data_json


def shown(page):
    return page.locator(".turn").all_text_contents()


def shades(page):
    """Each shaded piece's text, probability and opacity."""
    read = "e => [e.textContent, +e.style.getPropertyValue('--p'), getComputedStyle(e).backgroundColor]"
    pieces = page.locator(".token").evaluate_all(f"all => all.map({read})")
    return [(text, p, float(re.findall(r"[\d.]+", colour)[3])) for text, p, colour in pieces]


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def answer_with(page, chunks):
    """In the server's place."""
    stream = "".join(f"data: {json.dumps(each)}\n\n: keep-alive\n\n" for each in chunks) + "data: [DONE]\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=stream))
