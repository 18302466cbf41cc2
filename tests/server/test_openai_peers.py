"""Requests of clients that were made for llama.cpp's server, vLLM, Ollama or a newer server than this one."""

import pytest

from tests.server.sdk import HI, THINKING_TEMPLATE, post, refusal, serving_sdk, writing

CHAT, COMPLETION = {"messages": HI}, {"prompt": "Hi"}
both_routes = pytest.mark.parametrize("body", [COMPLETION, CHAT], ids=["completions", "chat"])
SCHEMA = {"enum": [123]}
ROUTES = {
    "/generate": COMPLETION | {"max_length": 1},
    "/v1/completions": COMPLETION | {"max_tokens": 1},
    "/v1/chat/completions": CHAT | {"max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": CHAT | {"max_tokens": 1},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": COMPLETION,
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def served(tiny_llama):
    ignored = {"ignore_field": ("novelty", "mirostat", "temperature")}
    with serving_sdk(tiny_llama, ignored, chat_template=THINKING_TEMPLATE) as served:
        yield served


def answer(served, body):
    response = post(served, {"seed": 2, "max_tokens": 12, "return_token_ids": True} | body)
    assert response.status_code == 200, response.text
    return response.json().get("prompt_token_ids"), response.json()["choices"]


@both_routes
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.1}, {"repetition_penalty": 0.1}),
        ({"repeat_penalty": 0.1, "repetition_penalty": 0.1, "repeat_last_n": -1}, {"repetition_penalty": 0.1}),
        ({"n_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"num_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"structured_outputs": {"json": SCHEMA}}),
        ({"samplers": ["top_k"], "top_k": 9, "top_p": 0.1, "temperature": 0.1}, {"top_k": 9}),
        ({"samplers": "pt", "top_k": 1, "top_p": 0.2}, {"top_p": 0.2}),
        ({"samplers": [], "temperature": 0}, {"temperature": 0}),
    ],
)
def test_a_synonym_is_honoured(served, body, theirs, ours):
    assert answer(served, body | theirs) == answer(served, body | ours) != answer(served, body)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"think": False}, {"reasoning_effort": "none"}),
        ({"think": "none"}, {"reasoning_effort": "none"}),
        ({"enable_thinking": False}, {"reasoning_effort": "none"}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, {"thinking_token_budget": 2}),
        ({"reasoning": {"max_tokens": 2}}, {"thinking_token_budget": 2}),
        ({"reasoning_budget_tokens": 2, "thinking_budget_tokens": -1}, {"thinking_token_budget": 2}),
    ],
)
def test_a_synonym_for_a_setting_of_reasoning_is_honoured(served, theirs, ours):
    with writing(served, "<think>abcd"):
        assert answer(served, CHAT | theirs) == answer(served, CHAT | ours) != answer(served, CHAT)


def test_reasoning_is_switched_on_where_a_template_has_it_off(tiny_llama, tmp_path):
    (template := tmp_path / "off.jinja").write_text("{{ messages[0].content }}{{ '!' if enable_thinking }}")
    with serving_sdk(tiny_llama, chat_template=str(template)) as served:
        asked = [{}, {"think": True}, {"enable_thinking": True}, {"thinking": {"type": "enabled"}}]
        assert [served.client.post("/tokenize", json=CHAT | each).json()["count"] for each in asked] == [2, 3, 3, 3]


@pytest.mark.parametrize("body", [{"prompt": "a" * 990}, {"messages": [{"role": "user", "content": "a" * 970}]}])
@pytest.mark.parametrize("limit", [{"max_tokens": -1}, {"n_predict": -1}, {"num_predict": -2}])
def test_a_negative_limit_fills_the_context(served, body, limit):
    assert post(served, body | limit | {"ignore_eos": True}).json()["usage"]["total_tokens"] == 1024


@both_routes
def test_a_seed_of_minus_one_is_a_random_seed(served, body):
    assert len({answer(served, body | {"seed": -1, "max_tokens": 1})[1][0]["seed"] for _ in range(3)}) == 3


@both_routes
def test_the_settings_that_llama_vscode_sends_with_an_edit_are_served(served, body):
    filters = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    idle = {"cache_prompt": True, "samplers": "edkypmxt", "timings_per_token": False, "typical_p": 1}
    idle |= {"dynatemp_range": 0, "dynatemp_exponent": 1, "xtc_probability": 0, "xtc_threshold": 0.1}
    idle |= {"repeat_last_n": 64, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    idle |= {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1}
    assert answer(served, body | filters | idle) == answer(served, body | filters)
    warming = {"n_predict": 0, "samplers": [], "t_max_prompt_ms": 500, "t_max_predict_ms": 1, "response_fields": [""]}
    assert post(served, body | warming).json()["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize("path", [path for path in ROUTES if path.startswith("/v1")])
def test_hints_are_accepted_in_every_protocol(served, path):
    hints = {"cache_prompt": True, "keep_alive": "5m", "id_slot": 0, "repeat_penalty": 1.1}
    assert served.client.post(path, json=ROUTES[path] | hints).status_code == 200


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"typical_p": 0.5}, "--ignore-field"),
        ({"grammar": 'root ::= "a"'}, "--ignore-field"),
        ({"t_max_predict_ms": 5}, "--ignore-field"),
        ({"repeat_last_n": 64, "repeat_penalty": 1.1}, "--ignore-field"),
        ({"repeat_penalty": -1}, "must be from"),
        ({"n_predict": -3}, "must be from"),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "differs from repeat_penalty"),
        ({"think": "hard"}, "must be one of"),
        ({"reasoning_effort": "high", "think": False}, "differs from think"),
        ({"reasoning_budget_tokens": -5}, "must be from"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_the_caller_s_name(served, fields, problem):
    param, message = refusal(served, CHAT | fields)
    assert param == next(iter(fields)) and problem in message


@pytest.mark.parametrize("path", ROUTES)
def test_an_operator_can_have_an_unknown_field_passed_over(served, path):
    assert served.client.post(path, json=ROUTES[path] | {"novelty": 1}).status_code == 200


def test_every_route_names_the_flag_beside_an_unknown_field_and_obeys_it(served):
    paths = [path for path, methods in served.client.get("/openapi.json").json()["paths"].items() if "post" in methods]
    assert {"/infill", "/v1/embeddings", "/v2/rerank"} < set(paths)
    for path in paths:
        body = ROUTES.get(path) or {"/infill": {"input_prefix": "", "input_suffix": ""}}.get(path, {})
        refused = served.client.post(path, json=body | {"oddity": 1})
        assert refused.status_code == 400 and "oddity" in refused.text and "--ignore-field" in refused.text, path
        assert "novelty" not in served.client.post(path, json=body | {"novelty": 1}).text


def test_a_nested_or_unsupported_field_is_passed_over_too_but_never_one_that_is_honoured(served):
    assert answer(served, CHAT | {"stream_options": {"novelty": 1}, "mirostat": 2}) == answer(served, CHAT)
    assert answer(served, CHAT | {"temperature": 0}) != answer(served, CHAT)
