"""Pictures through each protocol's own SDK, and from hosts of the test's own."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import anthropic
import openai
import pytest

import tokenloom
from tests.chat.pictures.drawing import asking, data_url, encoded, part, plain, png, saved, seeing
from tests.server.sdk import MODEL, serving_sdk
from tests.server.watching import braked, post, read, until
from tokenloom.chat.pictures import fetching
from tokenloom.config import EngineConfig
from tokenloom.errors import RequestError, StartupError

RED, GREEN, BLUE = (255, 0, 0), (0, 128, 0), (0, 0, 255)
CHAT, TEXT_BYTES, PICTURE_BYTES = "/v1/chat/completions", 2**16, 2**20
ANSWER = {"model": MODEL, "temperature": 0}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, rest = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(name, 200))
        self.send_header("Location", rest or self.path)
        self.end_headers()
        try:
            self.wfile.write(saved(plain("blue")) + b"\0" * (name == "large") * PICTURE_BYTES)
            while name == "slow" and not self.server.over.wait(0.02):
                self.wfile.write(b"\0")
        except OSError:
            pass

    def log_message(self, *_):
        pass


@contextmanager
def hosting():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.asked, site.over, site.host = [], threading.Event(), f"127.0.0.1:{site.server_port}"
        site.url = f"http://{site.host}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.over.set()
        site.shutdown()


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    limits = {"max_body_bytes": TEXT_BYTES, "max_picture_bytes": PICTURE_BYTES, "api_key": "none,other"}
    with (
        seeing(tmp_path_factory.mktemp("seeing")) as (path, eyes),
        hosting() as named,
        hosting() as unnamed,
        serving_sdk(path, limits, chat_template=None, media_host=named.host) as served,
    ):
        served.path, served.eyes, served.named, served.unnamed = path, eyes, named, unnamed
        served.client.headers["x-api-key"] = "none"
        options = {"max_retries": 0, "timeout": 120, "http_client": anthropic.DefaultHttpxClient(trust_env=False)}
        with anthropic.Anthropic(base_url=served.url, api_key="none", **options) as served.anthropic:
            yield served


@pytest.fixture
def served(everything):
    everything.eyes.shown.clear()
    everything.named.asked.clear()
    return everything


def chat(served, *parts, **fields):
    return served.sdk.chat.completions.create(**ANSWER, messages=asking(*parts), max_tokens=6, **fields)


def test_every_protocol_shows_the_same_pictures_counts_them_and_gives_the_same_answer(served):
    sdk, link = served.sdk, f"{served.named.url}/blue"
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [*asking(part(data_url("red")), "Or", part(link)), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "c", "content": [part(data_url("green"))]})

    def image(url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    items = [{"role": "user", "content": [image(data_url("red")), {"type": "input_text", "text": "Or"}, image(link)]}]
    items.append({"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"})
    items.append({"type": "function_call_output", "call_id": "c", "output": [image(data_url("green"))]})

    def block(colour):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded(colour)}}

    turns = asking(block("red"), "Or", {"type": "image", "source": {"type": "url", "url": link}})
    turns.append({"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]})
    turns += asking({"type": "tool_result", "tool_use_id": "c", "content": [block("green")]})

    counts = {
        served.client.post("/tokenize", json={"messages": messages}).json()["count"],
        sdk.responses.input_tokens.count(model=MODEL, input=items).input_tokens,
        served.anthropic.messages.count_tokens(model=MODEL, messages=turns).input_tokens,
    }
    assert not served.eyes.shown
    completion = sdk.chat.completions.create(**ANSWER, messages=messages, max_tokens=16)
    response = sdk.responses.create(**ANSWER, input=items, max_output_tokens=16)
    message = served.anthropic.messages.create(model=MODEL, messages=turns, max_tokens=16, extra_body=ANSWER)
    assert served.eyes.take_colours() == [RED, BLUE, GREEN] * 3
    assert counts == {completion.usage.prompt_tokens} == {response.usage.input_tokens}
    assert completion.choices[0].message.content == response.output_text == message.content[0].text

    sdk.responses.create(**ANSWER, input="More?", previous_response_id=response.id, max_output_tokens=1)
    assert served.eyes.take_colours() == [RED, BLUE, GREEN]


def test_an_answer_goes_by_the_picture_and_each_choice_has_it(served):
    def scores(colour, **fields):
        choices = chat(served, part(data_url(colour)), logprobs=True, **fields).choices
        return [[each.logprob for each in choice.logprobs.content] for choice in choices]

    assert scores("red") * 2 == scores("red", n=2) != scores("blue") * 2


def test_low_detail_fits_a_picture_in_512_pixels(served):
    url = data_url(saved(plain("red", (1024, 300))))
    chat(served, part(url, detail="low"), part(url, detail="high"))
    assert [image.size for image in served.eyes.shown] == [(512, 150), (1024, 300)]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "sound"),
        ({"type": "video_url", "video_url": {"url": "a"}}, "video"),
        (part(data_url(png(10**5, 10**5))), "100,000 by 100,000"),
        (part(data_url(png(9, 9))), "damaged"),
        (part(data_url("red"), detail="huge"), "detail of picture 1"),
        (part(__file__), "never opened as a path"),
        ({"type": "image", "image": {"url": 1}}, "needs a URL"),
    ],
)
def test_what_is_no_picture_is_refused_by_name(served, given, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        chat(served, given)


def test_pictures_that_overfill_the_context_are_not_decoded(served):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(served, "a" * 900, *[part(data_url("red"))] * 100)
    assert raised.value.code == "context_length_exceeded" and not served.eyes.shown


def test_only_a_named_host_is_asked_and_that_holds_on_redirects(served):
    named, unnamed = served.named, served.unnamed
    chat(served, *[part(f"{named.url}/to?/blue")] * 2)
    assert (served.eyes.take_colours(), named.asked) == ([BLUE, BLUE], ["/to?/blue", "/blue"])
    for url, problem in {
        unnamed.url: f"is at {unnamed.host}.*--media-host",
        f"http://{named.host}@{unnamed.host}/": f"is at {unnamed.host}",
        f"{named.url}/to?{unnamed.url}": f"is redirected to {unnamed.host}",
        f"{named.url}/to?file://{__file__}": "not an http URL",
        f"{named.url}/loop": "redirected more than 5 times",
        f"{named.url}/missing": "answered 404",
        f"{named.url}/large": "--max-picture-bytes",
    }.items():
        with pytest.raises(openai.BadRequestError, match=problem):
            chat(served, part(url))
    assert not unnamed.asked


def test_a_slow_host_holds_no_thread_and_is_given_up(served, monkeypatch):
    monkeypatch.setattr(fetching, "SECONDS", 1.0)
    body = {"messages": asking(part(f"{served.named.url}/slow"))}
    waiting = post(served, body, CHAT, "x-api-key: none\r\n")
    until(lambda: served.named.asked)
    assert served.service.lanes.idle
    status, text = read(waiting)
    assert status == 400 and "within 1 s" in text


def padded(size):
    return part(data_url(saved(plain("red")) + b"\0" * (size * 3 // 4)))


def test_pictures_have_room_in_a_body_that_text_has_not(served):
    def status(route, **body):
        return served.client.post(route, json=body).status_code

    assert status(CHAT, messages=asking(padded(PICTURE_BYTES - 1000)), max_tokens=1) == 200
    assert status(CHAT, messages=asking(padded(PICTURE_BYTES + 1000))) == 413
    for text in ("a" * (TEXT_BYTES + 1), "a " * 400_000):
        assert status(CHAT, messages=asking(text)) == status("/tokenize", prompt=text) == 413
        assert status("/v1/responses", input=text) == status("/v1/messages/count_tokens", messages=asking(text)) == 413
    with mock.patch("tokenloom.server.routing.parse_body") as parse:
        assert status(CHAT, messages=[[]] * 200_000) == 413 and not parse.called


def test_open_requests_hold_a_bounded_amount_of_pictures_and_one_key_cannot_take_it_all(served):
    body = {"messages": asking(padded(PICTURE_BYTES - 1000)), "max_tokens": 1}
    with braked(served):
        held = []
        for key in ["none"] * 8 + ["other"]:
            if key == "other":
                assert served.client.post(CHAT, json=body).status_code == 429
            held.append(post(served, body, CHAT, f"x-api-key: {key}\r\n"))
            until(lambda: len(served.service.jobs) == len(held))
    assert [read(connection)[0] for connection in held] == [200] * 9
    assert served.client.post(CHAT, json=body).status_code == 200


def test_pictures_that_are_slow_to_decode_hold_up_neither_text_nor_smaller_pictures(served):
    go, begun, spans = threading.Event(), [], served.eyes.spans

    def slow(tokens, pictures, *more):
        if pictures[0].width > 8:
            begun.append(pictures)
            go.wait(60)
        return spans(tokens, pictures, *more)

    body = {"messages": asking(part(data_url(png(8000, 8000))))}
    with mock.patch.object(served.eyes, "spans", slow):
        heavy = [post(served, body, CHAT, "x-api-key: none\r\n") for _ in range(5)]
        until(lambda: begun)
        assert chat(served, "Hi").choices and chat(served, part(data_url("red"))).choices and len(begun) == 1
        for connection in heavy[1:]:
            connection.close()
        go.set()
        assert read(heavy[0])[0] == 400


def test_python_takes_paths_bytes_images_and_urls_and_fetches_nothing_by_default(served, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved(plain("blue")))
    expected, link = chat(served, part(data_url("blue"))).choices[0].message.content, f"{served.named.url}/blue"
    asked = [asking({"type": "image", "image": each}) for each in (file, file.read_bytes(), plain("blue"), link)]
    with tokenloom.load(served.path, device="cpu", cache_tokens=4096, media_host=["127.0.0.1"]) as model:
        answers = [*model.chat(asked, max_length=6, progress=False), model.generate(asked[0], max_length=6)]
        answers.append(list(model.stream_chat(asked[0], max_length=6))[-1])
        assert {answer["text"] for answer in answers} == {expected}
        assert "".join(event["text"] for event in model.stream(asked[0], max_length=6)) == expected
    served.named.asked.clear()
    with tokenloom.load(served.path, device="cpu") as model, pytest.raises(RequestError, match="--media-host"):
        model.chat(asked[-1])
    assert not served.named.asked


def test_generate_and_batch_show_pictures(served, command, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved(plain("red")))
    link, flags = f"{served.named.url}/blue", ["--device", "cpu", "--media-host", served.named.host]
    expected = chat(served, part(data_url("red")), part(link), "Hi").choices[0].message.content
    images = ["--image", file, "--image", link, "--max-length", 6, "--json"]
    assert json.loads(command("generate", "Hi", "--model", served.path, *images, *flags).out)["text"] == expected
    assert "--image: cannot read" in command("generate", "Hi", "--model", "none", "--image", tmp_path / "b").err

    body = {"messages": asking(part(data_url("red")), part(link), "Hi"), "max_tokens": 6, "temperature": 0}
    (lines := tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": body}))
    assert not command("batch", served.path, "-i", lines, "-o", tmp_path / "out.jsonl", *flags).code
    [choice] = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected


@pytest.mark.parametrize("name", ["https://example.com", "*", "example.com/pictures", ""])
def test_a_media_host_is_a_host(name):
    with pytest.raises(StartupError, match="--media-host must look like"):
        EngineConfig(media_host=[name])
