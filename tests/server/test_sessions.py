"""An agent's session of ten turns, through each protocol's own SDK and a real template, reads its prompt once."""

import logging
import random
from contextlib import contextmanager

import anthropic
import pytest

from tests.chat.scripted import template_path
from tests.families import TINY
from tests.server.sdk import MODEL, serving_sdk, writing
from tests.server.serving import serving
from tests.server.watching import until
from tests.tiny import save, tiny_network
from tokenloom.engine.cache.blocks import StatePool

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file."}
CALL = "<tool_call>\n<function=read>\n<parameter=path>\na.py\n</parameter>\n</function>\n</tool_call>"
CALLS = [True, True, True, False, True, True, False, True, True, False]  # a turn without one hands back to the user


def prose(seed, length):
    return "".join(random.Random(seed).choices("etaoin shrdlu", k=length)).strip()


class Chat:
    def __init__(self, served, system):
        self.served, self.system, self.history, self.call = served, system, [], None

    def say(self, text):
        """As the result of the last call, or else as the user. Returns the prompt's tokens, and those cached."""
        self.history.append(self.result(text) if self.call else {"role": "user", "content": text})
        return self.send()

    def result(self, text):
        return {"role": "tool", "tool_call_id": self.call, "content": text}

    def send(self):
        answer = self.served.sdk.chat.completions.create(
            model=MODEL,
            messages=[{"role": "system", "content": self.system}, *self.history],
            tools=[{"type": "function", "function": READ | {"parameters": PATH}}],
        )
        message = answer.choices[0].message
        self.history.append(message)
        self.call = message.tool_calls and message.tool_calls[0].id
        return answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens


class Responses(Chat):
    def result(self, text):
        return {"type": "function_call_output", "call_id": self.call, "output": text}

    def send(self):
        tools = [{"type": "function", "parameters": PATH} | READ]
        answer = self.served.sdk.responses.create(
            model=MODEL, instructions=self.system, input=self.history, tools=tools, store=False
        )
        self.history += answer.output
        self.call = getattr(answer.output[-1], "call_id", None)
        return answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens


class Messages(Chat):
    def result(self, text):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": self.call, "content": text}]}

    def send(self):
        system = [f"x-anthropic-billing-header: cc_version=2.1.0; cch={len(self.history):05x};", self.system]
        answer = self.served.anthropic.messages.create(
            model=MODEL,
            system=[{"type": "text", "text": text} for text in system],
            messages=self.history,
            tools=[READ | {"input_schema": PATH}],
            max_tokens=400,
            thinking={"type": "adaptive"},
        )
        self.history.append({"role": "assistant", "content": answer.content})
        self.call, usage = getattr(answer.content[-1], "id", None), answer.usage
        return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


@contextmanager
def tightly_serving(family, folder):
    """The cache holds the session and one side request, and little more."""
    kind, options = TINY[family]
    model = save(tiny_network(kind, **options | {"max_position_embeddings": 16384}), folder)
    template = str(template_path("qwen3_5_think"))  # it drops reasoning once the user speaks again
    with serving_sdk(model, chat_template=template, cache_tokens=9216, max_running=1, threads=1) as served:
        cache = served.runtime.worker.engine.scheduler.cache
        cache.states = StatePool(min(cache.states.size, 8))  # as when a state takes tens of megabytes
        http = anthropic.DefaultHttpxClient(trust_env=False)
        with anthropic.Anthropic(base_url=served.url, api_key="none", http_client=http) as served.anthropic:
            yield served


@pytest.mark.parametrize(
    ("family", "protocol"),
    [("qwen3_5", Chat), ("qwen3_5", Messages), ("qwen3_5", Responses), ("gemma3", Chat), ("llama", Chat)],
)
def test_95_percent_of_what_a_session_has_sent_before_comes_from_the_cache(family, protocol, tmp_path):
    with tightly_serving(family, tmp_path) as served:
        agent, usage, prompts = protocol(served, prose("system", 4000)), [], []
        for turn, calls in enumerate(CALLS):
            with writing(served, f"Step {turn}.\n</think>\n\n{CALL if calls else 'Done.'}") as written:
                usage.append(agent.say(prose(turn, 100)))
            assert bool(agent.call) == calls
            prompts += written
            with writing(served, "</think>A title"):
                served.sdk.chat.completions.create(
                    model=MODEL, messages=[{"role": "user", "content": prose(-turn, 600)}]
                )
    assert "Step 0." in prompts[3] and "Step 0." not in prompts[4]
    share = sum(cached for _, cached in usage[1:]) / sum(sent for sent, _ in usage[:-1])
    print(f"{family}, {protocol.__name__}: {share:.1%} of the tokens of the turn before were cached")
    assert share >= 0.95


def test_the_log_says_where_a_long_prompt_parted_from_an_earlier_one_of_the_same_key(tiny_llama, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenloom")
    (keys := tmp_path / "keys").write_text("first\nsecond\n")
    text = prose(0, 700)
    changed = text[:123] + "#" + text[124:]

    def parted_at(key, prompt):
        caplog.clear()
        body, headers = {"prompt": prompt, "max_length": 1}, {"Authorization": f"Bearer {key}"}
        served.client.post("/generate", json=body, headers=headers).raise_for_status()
        until(lambda: any(hasattr(record, "fields") for record in caplog.records))
        return next(record.fields for record in caplog.records if hasattr(record, "fields")).get("parted_at")

    with serving(tiny_llama, {"api_key_file": str(keys)}) as served:
        assert parted_at("first", text) is None
        assert parted_at("first", text + prose(1, 300)) is None  # it only grew
        assert parted_at("second", changed) is None
        assert parted_at("first", changed) == 123
