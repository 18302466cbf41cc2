"""lm-eval's `local-completions` on a float32 server, against its own `hf` back end in float64."""

import json

import lm_eval
import pytest
import torch
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small dog", "Zürich 🦩"]),
    ("Question: what is 2 + 2?\nAnswer:", ["4", "twenty-two", "5"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100"]),
    ("She opened the door and " * 12 + "then she opened the", ["door", "sea", "door again.<|im_end|>"]),
]


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rows = (json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS)
    (folder / "rows.jsonl").write_text("\n".join(rows))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "text"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
        "generate": {"doc_to_target": "text", "generation_kwargs": {"until": ["."], "max_gen_toks": 6}},
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))

    def run(backend, arguments, **options):
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        results = lm_eval.simple_evaluate(backend, arguments, list(tasks), task_manager=manager, **options)
        samples = results["samples"]
        return {name: [each for sample in samples[name] for each in sample["filtered_resps"]] for name in tasks}

    return run


@pytest.fixture(scope="module")
def expected(evaluate, model):
    """torch's float32 `log_softmax` is off by about 2e-5 a token, always the same way, so it is no reference."""
    torch.set_num_threads(1)
    return evaluate("hf", {"pretrained": model, "dtype": "float64"}, device="cpu")


@pytest.mark.parametrize(("tokenizer", "batch_size"), [("auto", 1), ("huggingface", 4)])
def test_lm_eval_scores_and_generates_as_its_hf_back_end_does(evaluate, expected, url, model, tokenizer, batch_size):
    arguments = {"model": model, "base_url": f"{url}/v1/completions", "tokenizer_backend": tokenizer}
    found = evaluate("local-completions", arguments, batch_size=batch_size)
    (scores, greedy), (expected_scores, expected_greedy) = (
        zip(*each["choose"], strict=True) for each in (found, expected)
    )
    pairs = zip([*scores, *found["perplexity"]], [*expected_scores, *expected["perplexity"]], strict=True)
    differences = [abs(ours - theirs) for ours, theirs in pairs]
    print(f"Largest of {len(differences)} differences in log-likelihood: {max(differences):.1e}")
    assert len(differences) == 16 and all(difference < 2e-4 for difference in differences)
    assert greedy == expected_greedy and set(greedy) == {True, False}
    assert found["generate"] == expected["generate"]
