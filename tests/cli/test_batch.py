"""`tokenloom batch`, on a tiny model."""

import fcntl
import json
import subprocess
import sys

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from sentence_transformers import SentenceTransformer

from tests.commands import wait_for
from tests.embeddings.tiny import TEXTS, save_embedder
from tests.server.serving import serving

SETTINGS = ["--device", "cpu", "--threads", "1", "--cache-tokens", "4096", "--served-model-name", "tiny"]


@pytest.fixture(autouse=True)
def _leave_this_process_untuned(monkeypatch):
    monkeypatch.setattr("tokenloom.cli.batch.answering.warm_up", lambda runtime: None)


def request(name, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": f"Caf\u00e9\u2028{name}", "max_tokens": 4, "seed": 1} | body
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "tiny"} | body}


def jsonl(lines):
    return "".join(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n" for line in lines)


class Files:
    def __init__(self, folder, command, model):
        self.input, self.output, self.command, self.model = folder / "in.jsonl", folder / "out.jsonl", command, model

    def arguments(self, model=None):
        return ["batch", model or self.model, "--input", self.input, "--output", self.output, *SETTINGS]

    def run(self, lines=None, *flags, model=None):
        if lines is not None:
            self.input.write_text(jsonl(lines), "utf-8")
        return self.command(*self.arguments(model), *flags)

    def results(self):
        return [json.loads(line) for line in self.output.read_text("ascii").splitlines()]

    def by_id(self):
        results = self.results()
        assert len({each["custom_id"] for each in results}) == len(results)
        return {each["custom_id"]: each for each in results}


@pytest.fixture
def files(tmp_path, command, tiny_llama):
    return Files(tmp_path, command, tiny_llama)


def test_results_are_the_servers_answers_in_openais_shapes(files, tmp_path, tiny_llama):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>")
    chat = request("b", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=5, seed=2)
    lines = [request("a", n=2, logprobs=1, echo=True), chat]
    ran = files.run(lines, "--chat-template", template)
    assert (ran.code, ran.out) == (0, "")
    assert "2/2" in ran.err
    results = files.by_id()
    with serving(tiny_llama, {"served_model_name": "tiny"}, chat_template=str(template), threads=1) as server:
        for line in lines:
            result = results[line["custom_id"]]
            assert (result["error"], result["response"]["status_code"]) == (None, 200)
            body = result["response"]["body"]
            assert body["choices"] == server.client.post(line["url"], json=line["body"]).json()["choices"]
    ChatCompletion.model_validate(results["b"]["response"]["body"])


def test_an_embedding_model_answers_its_lines_and_refuses_the_others(files, tmp_path):
    folder = save_embedder(tmp_path / "embedder", "bert")
    assert files.run([request("a", "/v1/embeddings", input=TEXTS), request("b")], model=folder).code == 0
    results = files.by_id()
    vectors = [each.embedding for each in CreateEmbeddingResponse(**results["a"]["response"]["body"]).data]
    np.testing.assert_allclose(vectors, SentenceTransformer(folder, device="cpu").encode(TEXTS), atol=1e-4)
    assert "/v1/embeddings" in results["b"]["error"]["message"]


def test_a_bad_line_gets_one_error_line_and_the_rest_go_on(files):
    bad = {
        "{oops": "not JSON",
        "[1]": "not a JSON object",
        json.dumps(request(None)): "custom_id",
        json.dumps(request("url", "/v1/images")): "url",
        json.dumps(request("method") | {"method": "GET"}): "method",
        json.dumps(request("body") | {"body": "text"}): "body",
        json.dumps(request("stream", stream=True)): "stream",
        json.dumps(request("long", max_tokens=5000)): "1,024",
        json.dumps(request("model", model="other")): "tiny",
        json.dumps(request("twice")).replace('"seed": 1', '"seed": 1, "seed": 2'): "twice",
        json.dumps(request("latin", prompt="@")): "UTF-8",
    }
    files.input.write_bytes(jsonl([*bad, "{oops", request("good")]).encode().replace(b"@", b"\xe9"))
    assert files.run().code == 0
    errors = {each["error"]["line"]: each["error"]["message"] for each in files.results() if each["error"]}
    assert [said in errors[number] for number, said in enumerate([*bad.values(), "not JSON"], 1)] == [True] * 12
    assert [each["custom_id"] for each in files.results() if not each["error"]] == ["good"]
    before = files.output.read_bytes()
    assert "1 answered, 12 failed" in files.run(model="no-model-is-loaded").err
    assert files.output.read_bytes() == before


def test_lines_with_more_answers_than_the_queue_holds_wait_their_turn(files):
    assert files.run([request(str(i), n=4) for i in range(6)], "--max-running", 2, "--max-waiting", 2).code == 0
    assert [len(each["response"]["body"]["choices"]) for each in files.by_id().values()] == [4] * 6


def test_an_output_cut_at_any_point_keeps_its_whole_lines_and_is_completed(files):
    files.run([request(name) for name in "abc"])
    whole = files.output.read_bytes()
    first = whole.index(b"\n")
    for start in (whole[:5], whole[:first], whole[: first + 1], whole[: first + 90], whole[:-9] + b"\0" * 20):
        files.output.write_bytes(start)
        assert files.run().code == 0
        assert files.output.read_bytes().startswith(start[: max(start.rfind(b"\n"), first * (len(start) >= first))])
        assert sorted(files.by_id()) == list("abc")


def test_a_killed_run_goes_on_where_it_stopped(files):
    files.input.write_text(jsonl(request(str(i), max_tokens=16) for i in range(600)), "utf-8")
    arguments = [sys.executable, "-m", "tokenloom", *files.arguments(), "--max-running", "1"]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: files.output.exists() and files.output.stat().st_size, process)
        process.kill()
    kept = files.output.read_bytes()
    assert 0 < kept.count(b"\n") < 600
    assert files.run().code == 0
    assert files.output.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert sorted(map(int, files.by_id())) == list(range(600))


def test_a_line_that_the_worker_died_on_is_left_for_the_next_run(files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tokenloom.engine.engine.Engine.step", lambda self: 1 / 0)
        assert files.run([request("a")]).code == 1
    assert files.results() == []
    files.run()
    assert files.by_id()["a"]["error"] is None


def test_the_same_requests_saved_another_way_are_the_same_input(files):
    lines = [request("a"), request(7)]
    files.run(lines)
    text = jsonl(lines)
    for saved in [
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").encode(),
        text.replace("\n", " \n\n\ufeff").rstrip().encode(),
        jsonl(json.dumps(line, sort_keys=True, separators=(",", ":")) for line in lines).rstrip().encode(),
    ]:
        files.input.write_bytes(saved)
        assert "2 answered, 0 failed (2 from an earlier run)" in files.run(model="no-model-is-loaded").err


def test_an_output_written_by_the_first_version_is_still_known(files):
    line = '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
    files.output.write_text(
        '{"id":"batch_req_6b1c52bdef911b4104f20bcc413a89ea","custom_id":"a","response":{},"error":null}\n'
    )
    assert "(1 from an earlier run)" in files.run([line], model="no-model-is-loaded").err


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ([request("a"), "", request("b"), request("a", seed=2)], "'a' is on both line 1 and line 4"),
        ([json.dumps([request("a")], indent=2)], "Line 1 is not JSON"),
        ([], "empty"),
    ],
)
def test_an_input_that_cannot_be_run_is_refused_before_any_work(files, lines, said):
    ran = files.run(lines, model="no-model-is-loaded")
    assert (ran.code, said in ran.err, files.output.exists()) == (1, True, False)


def test_an_output_from_another_input_is_refused_and_left_as_it_is(files):
    files.run([request("a")])
    for content, lines, said in [
        (files.output.read_bytes() + b'{"id":"batch_req_12', [request("b")], "'a'"),
        (files.output.read_bytes(), [request("a", prompt="Another")], "'a'"),
        (files.output.read_bytes() * 2, [request("a")], "line 2"),
        (b"my notes", [request("a")], "line 1 is not a result"),
    ]:
        files.output.write_bytes(content)
        ran = files.run(lines, model="no-model-is-loaded")
        assert (ran.code, said in ran.err, str(files.output) in ran.err) == (1, True, True)
        assert files.output.read_bytes() == content


def test_two_runs_cannot_write_one_output(files):
    with files.output.open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in files.run([request("a")], model="no-model-is-loaded").err
