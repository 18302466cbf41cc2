"""Codex and OpenCode call a tool, read its result and answer, with a trained model on a server that has its defaults.

So small a model, sampled at 1, often misuses a tool, and gets more attempts. None of them may meet an error of ours.
"""

import pytest

from tests.server.serving import serving
from tests.tiny import GRANITE

ATTEMPTS = 15
pytestmark = pytest.mark.timeout(3600)  # each first prompt has about 8,000 tokens


@pytest.fixture(scope="module")
def served():
    with serving(GRANITE, cache_tokens=32768, threads=1) as served:
        yield served


@pytest.fixture
def note(tmp_path):
    """The only source of the right answer."""
    (note := tmp_path / "note.txt").write_text("The password is tangerine.\n")
    return note


def test_codex(served, codex, note):
    arguments = f'{{"cmd": "cat {note.name}", "sandbox_permissions": "use_default"}}'

    def is_right():
        events = codex(served, f"Call exec_command with {arguments}, and tell me what it prints.")
        print(*events, sep="\n")
        assert "error" not in [event["type"] for event in events] and events[-1]["type"] == "turn.completed"
        items, usage = [event["item"] for event in events if event["type"] == "item.completed"], events[-1]["usage"]
        if not any("tangerine" in item.get("aggregated_output", "") for item in items):
            return False
        assert usage["cached_input_tokens"] > 0.45 * usage["input_tokens"]  # summed over the turn's requests
        return "tangerine" in items[-1].get("text", "")

    assert any(is_right() for _ in range(ATTEMPTS))


def test_opencode(served, opencode, note):
    def is_right():
        events = opencode(served, f"Call the read tool on {note}, and tell me what the file says.")
        print(*events, sep="\n")
        assert "error" not in [event["type"] for event in events]
        parts = {event["type"]: event["part"] for event in events}  # the last of each type
        if "tool_use" not in parts or "tangerine" not in parts["tool_use"]["state"].get("output", ""):
            return False
        tokens = parts["step_finish"]["tokens"]
        assert tokens["cache"]["read"] > 0.95 * tokens["total"]
        return "text" in parts and "tangerine" in parts["text"]["text"]

    assert any(is_right() for _ in range(ATTEMPTS))
