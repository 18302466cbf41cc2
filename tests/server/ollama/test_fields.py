"""Every field that Ollama's client declares for a request is honoured, harmless or refused."""

import pytest
from ollama._types import ChatRequest, EmbeddingsRequest, EmbedRequest, GenerateRequest, ShowRequest

from tests.chat.pictures.drawing import encoded
from tests.server.sdk import HI
from tests.server.sdk_types import Harmless, Honoured, Refused, check_all_judged, prove

OPTIONS = {"seed": 0, "num_predict": 12}
LOADING = dict.fromkeys(["numa", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mmap", "use_mlock"], True)
LOADING |= dict.fromkeys(["num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep"], 2)
LOADING |= {"embedding_only": True, "mirostat_tau": 2.0, "mirostat_eta": 0.5}
SAMPLING = {"top_k": 1, "top_p": 0.01, "temperature": 0, "repeat_penalty": 0.01, "seed": 1, "num_predict": 3}
SAMPLING |= {"presence_penalty": -2, "frequency_penalty": -2, "stop": list("abcdefghijklmnopqrstuvwxyzABCDEFGHIJ")}
LACKING = {"tfs_z": 0.9, "typical_p": 0.9, "mirostat": 2, "penalize_newline": False}
PROPERTY = {"type": "array", "items": {"type": "string"}, "description": "d", "enum": [["a"]]}
PARAMETERS = {"type": "object", "$defs": {"a": {}}, "items": {}, "required": ["p"], "properties": {"p": PROPERTY}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": PARAMETERS}}]}
CALLS = [{"function": {"name": name, "arguments": {"a": 1}}} for name in "fg"]
RESULTS = [{"role": "tool", "tool_name": "g", "content": "1"}, {"role": "tool", "content": "2"}]
CALLED = {"messages": [*HI, {"role": "assistant", "thinking": "Hm.", "tool_calls": CALLS}, *RESULTS]}
SAME = {r"\[object\]": "", r"\.properties\.": ".properties.p."}


def options(**given):
    return {"options": OPTIONS | given}


SHARED = {"model": Refused({"model": "another"}), "keep_alive": Harmless({"keep_alive": "5m"})}
GENERATING = SHARED | {
    **{f"options.{name}": Harmless(options(**{name: value})) for name, value in LOADING.items()},
    **{f"options.{name}": Honoured(options(**{name: value})) for name, value in SAMPLING.items()},
    **{f"options.{name}": Refused(options(**{name: value}, repeat_penalty=1.1)) for name, value in LACKING.items()},
    "options.seed": Honoured({}, 1),
    "options.num_predict": Honoured({}, 3),
    "options.repeat_last_n": Honoured(options(repeat_penalty=0.01, repeat_last_n=0)),
    "stream": Honoured({}, True),
    "format": Honoured({"format": "json", "think": False}),
    "think": Honoured({"think": False}),
    "logprobs": Honoured({"logprobs": True}),
    "top_logprobs": Honoured({"logprobs": True, "top_logprobs": 2}),
}
CHAT = GENERATING | {
    "messages.role": Honoured({}, "system"),
    "messages.content": Honoured({}, "Ho"),
    "messages.thinking": Honoured(CALLED),
    "messages.images": Honoured({"messages": [HI[0] | {"images": [encoded("red")]}]}, inside=True),
    "messages.tool_name": Honoured(CALLED, "f"),
    "messages.tool_calls.function.name": Honoured(CALLED, "h"),
    "messages.tool_calls.function.arguments": Honoured(CALLED, {}),
    "tools.type": Harmless(TOOLS),
    "tools.function.name": Honoured(TOOLS, "g"),
    "tools.function.description": Honoured(TOOLS),
    **{f"tools.function.parameters.{name}": Honoured(TOOLS) for name in ("$defs", "items", "required")},
    **{f"tools.function.parameters.properties.p.{name}": Honoured(TOOLS) for name in PROPERTY},
}
GENERATE = GENERATING | {
    "prompt": Honoured({}, "Ho"),
    "suffix": Honoured({"suffix": "a"}),
    "system": Honoured({"system": "a"}),
    "raw": Honoured({"raw": True}),
    "context": Honoured({"context": [0x110001, 97, 0x110002, 98]}),
    "images": Honoured({"images": [encoded("red")]}, inside=True),
    "template": Refused({"template": "{{ .System }}"}),
    **{name: Refused({name: 8}) for name in ("width", "height", "steps")},
}
POOLING = SHARED | {"options": Harmless({"options": LOADING | SAMPLING | LACKING}, inside=True)}
EMBED = POOLING | {
    "input": Honoured({}, "Ho"),
    "truncate": Refused({"truncate": False, "input": "a" * 2000}),
    "dimensions": Honoured({"dimensions": 4}),
}
ANSWERING = {"model": "tiny", "stream": False, "options": OPTIONS}
ROUTES = {
    "chat": (ChatRequest, CHAT, ANSWERING | {"messages": HI}),
    "generate": (GenerateRequest, GENERATE, ANSWERING | {"prompt": "Hi"}),
    "embed": (EmbedRequest, EMBED, {"model": "tiny", "input": "Hi"}),
    "embeddings": (EmbeddingsRequest, POOLING | {"prompt": Honoured({}, "Ho")}, {"model": "tiny", "prompt": "Hi"}),
    "show": (ShowRequest, {"model": SHARED["model"]}, {}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_of_the_client_has_a_verdict(route):
    check_all_judged(*ROUTES[route][:2], SAME)


@pytest.mark.parametrize(("route", "path"), [(route, path) for route, each in ROUTES.items() for path in each[1]])
def test_a_field_does_what_its_verdict_says(served, sighted, embedding, route, path):
    server = embedding if "embed" in route else sighted if "images" in path else served

    def observe(body):
        response = server.client.post(f"/api/{route}", json={"logprobs": True} | body if "tool" in path else body)
        if body.get("stream"):
            return response.status_code, response.headers["content-type"]
        if response.is_error:
            return response.status_code, response.json()["error"]
        return 200, {name: value for name, value in response.json().items() if not name.endswith(("_at", "_duration"))}

    _, verdicts, body = ROUTES[route]
    prove(path, verdicts[path], body, observe)
