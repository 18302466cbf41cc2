"""`tokenloom batch`, on a tiny model."""

import fcntl
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from tests.commands import wait_for
from tests.embeddings.tiny import TEXTS, save_embedder
from tests.server.serving import serving
from tests.tiny import save, tiny_network
from tokenloom.cli.batch import answering
from tokenloom.cli.batch.files import OutputFile

RELEASED = Path(__file__).parents[1] / "data/batch-1"
SETTINGS = ["--device", "cpu", "--threads", "1", "--cache-tokens", "4096", "--served-model-name", "tiny"]


@pytest.fixture(autouse=True)
def _leave_this_process_untuned(monkeypatch):
    monkeypatch.setattr("tokenloom.cli.batch.answering.start_models", lambda service: service.registry.start())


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


def test_an_output_of_the_released_version_is_completed_by_its_model_and_by_no_other(files):
    """The data was written by `tokenloom batch` at commit c167e1e, and cut in its last line."""
    shutil.copy(RELEASED / "input.jsonl", files.input)
    files.output.write_bytes(kept := (RELEASED / "output.jsonl").read_bytes())
    refused = files.run(None, "--served-model-name", "other", "--chat-template", RELEASED.parent / "tools.jinja")
    assert (refused.code, "answers of 'tiny'" in refused.err, files.output.read_bytes()) == (1, True, kept)
    assert "(5 from an earlier run)" in files.run(None, "--chat-template", RELEASED.parent / "tools.jinja").err
    assert files.output.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert len(files.by_id()) == 6


def test_another_model_or_precision_cannot_add_to_an_output_and_a_moved_model_can(files, tmp_path):
    files.run([request("a")])
    files.output.write_bytes(kept := files.output.read_bytes() + b'{"id":"batch_req_12')
    moved, trained = (shutil.copytree(files.model, tmp_path / name) for name in ("moved", "trained"))
    weights = load_file(trained / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] + 1}, trained / "model.safetensors")
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    for lines, model, flags, said in [
        ("ab", trained, [], "by another model"),
        ("a", trained, ["--served-model-name", "other"], "by another model"),
        ("ab", moved, ["--quantize", "int8"], "without --quantize"),
        ("ab", moved, ["--chat-template", template], "without --chat-template"),
    ]:
        ran = files.run(map(request, lines), *flags, model=model)
        assert (ran.code, said in ran.err, files.output.read_bytes()) == (1, True, kept)
    assert files.run(None, "--max-running", 2, model=moved).code == 0
    assert sorted(files.by_id()) == ["a", "b"]


def test_an_adapter_may_be_added_and_not_exchanged(files, tmp_path):
    for name, rank in (("one", 1), ("two", 2)):
        get_peft_model(tiny_network(), LoraConfig(r=rank)).save_pretrained(tmp_path / name)
    files.run([request("a")])
    lines = [request("a"), request("b", model="law")]
    assert "2 answered" in files.run(lines, "--lora", f"law={tmp_path / 'one'}").err
    assert "adapter as --lora law" in files.run([*lines, request("c")], "--lora", f"law={tmp_path / 'two'}").err


def while_answering(monkeypatch, *actions):
    """Do one of these after each result is written."""
    write, left = OutputFile.write, iter(actions)
    monkeypatch.setattr(OutputFile, "write", lambda *given: (write(*given), next(left, lambda: None)()))


def test_lines_added_during_a_run_are_answered_and_half_of_one_is_left_for_the_next(files, monkeypatch):
    def append(text):
        return lambda: files.input.write_text(files.input.read_text("utf-8") + text, "utf-8")

    last = jsonl([request("e")])
    while_answering(monkeypatch, append(jsonl([request("b")])), append(jsonl(map(request, "cd")) + last[:30]))
    ran = files.run([request("a")])
    assert (ran.code, "line 5" in ran.err, sorted(files.by_id())) == (1, True, list("abcd"))
    append(last[30:])()
    assert "5 answered, 0 failed" in files.run().err


def test_an_answered_line_that_is_changed_during_a_run_fails_it(files, monkeypatch):
    while_answering(monkeypatch, lambda: files.input.write_text(jsonl([request("a", seed=2)]), "utf-8"))
    ran = files.run([request("a")])
    assert (ran.code, "was changed" in ran.err, len(files.results())) == (1, True, 1)


def test_responses_are_not_kept(files, monkeypatch):
    kept = []
    monkeypatch.setattr("tokenloom.server.store.Store.put", lambda *entry: kept.append(entry))
    lines = [
        request(str(store), "/v1/responses", input="Hi", max_output_tokens=16, store=store) for store in (None, True)
    ]
    assert "2 answered" in files.run(lines, "--chat-template", RELEASED.parent / "tools.jinja").err
    assert kept == []


def test_few_long_lines_are_under_way_at_once_and_short_ones_fill_the_batch(files, monkeypatch):
    answer, open_lines, counts = answering._answer, set(), {}

    async def counted(app, line):
        open_lines.add(line.id)
        counts[line.custom_id] = len(open_lines)
        result = await answer(app, line)
        open_lines.remove(line.id)
        return result

    monkeypatch.setattr(answering, "_answer", counted)
    monkeypatch.setattr(answering, "_TEXT_UNDER_WAY", 3000)
    lines = [*(request(name, user="x" * 2000) for name in "abcde"), *(request(str(i)) for i in range(20))]
    assert "25 answered" in files.run(lines, "--max-running", 4).err
    assert (max(counts[name] for name in "abcde"), max(counts.values())) == (2, 8)


def test_two_runs_cannot_write_one_output(files):
    with files.output.open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in files.run([request("a")], model="no-model-is-loaded").err


def test_several_models_load_once_each_and_resume_only_with_the_same_ones(tiny_llama, tmp_path, command, caplog):
    other = save(tiny_network("qwen3"), tmp_path / "other")
    weights, lines = Path(other, "model.safetensors"), tmp_path / "in.jsonl"
    names = [tiny_llama, other, None, "unknown"] * 2
    lines.write_text(jsonl(request(str(at), model=name) for at, name in enumerate(names)), "utf-8")

    def run(output, *models):
        ended = command("batch", *models, "-i", lines, "-o", tmp_path / output, "--max-loaded-models=1", *SETTINGS[:-2])
        results = sorted(map(json.loads, (tmp_path / output).read_text().splitlines()), key=lambda r: r["custom_id"])
        return ended, {int(each["custom_id"]): each["response"]["body"].get("choices") for each in results}

    whole = weights.read_bytes()
    weights.write_bytes(whole[:99])
    ended, answers = run("out", tiny_llama, other)
    assert ended.code == 1 and "leaves 2 lines" in ended.err and list(answers) == [0, 2, 3, 4, 6, 7]
    weights.write_bytes(whole)
    ended, _ = run("out", other, tiny_llama)  # the lines that name no model would now be another's
    assert ended.code == 1 and "by another model" in ended.err
    ended, answers = run("out", tiny_llama, other)
    assert ended.code == 0 and "6 answered, 2 failed" in ended.err
    alone = [run(name, model)[1] for name, model in (("first", tiny_llama), ("second", other))]
    assert answers == {at: alone[name == other][at] for at, name in enumerate(names)}
    with caplog.at_level("INFO", "tokenloom.runtime.registry"):
        assert run("again", tiny_llama, other)[1] == answers
    assert caplog.text.count("Loaded ") == 2
