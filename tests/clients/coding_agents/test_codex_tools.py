"""Codex carries out each kind of call that it offers. No small model writes these, so a script stands in for one."""

import json
import zlib

import pytest

from tests.server.sdk import serving_sdk, writing
from tests.tiny import save, tiny_network

CONTEXT = 2**16  # a token is a byte
PATCH = '*** Begin Patch\n*** Add File: note.txt\n+Grüße, "world" \\ 🦩\n*** End Patch'


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    network = tiny_network(num_hidden_layers=1, max_position_embeddings=CONTEXT)
    return save(network, tmp_path_factory.mktemp("llama"))


def serving_as(tiny, name):
    """Codex picks its tools by the model's name."""
    return serving_sdk(tiny, {"served_model_name": name}, cache_tokens=CONTEXT)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def last_result(prompt):
    return prompt.rpartition("tool:")[2]


def white_pixel():
    def chunk(data):
        return (len(data) - 4).to_bytes(4) + data + zlib.crc32(data).to_bytes(4)

    header = b"IHDR" + 2 * (1).to_bytes(4) + bytes([8, 0, 0, 0, 0])
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(b"\0\xff")) + chunk(b"IEND")


def test_a_patch_a_search_for_tools_a_namespaced_call_and_a_picture(tiny, codex, tmp_path):
    (tmp_path / "pixel.png").write_bytes(white_pixel())
    turns = [call("apply_patch", input=PATCH), call("tool_search", query="get_goal"), call("goals.get_goal")]
    turns += [call("view_image", path="pixel.png"), "Done."]
    with serving_as(tiny, "gpt-5.5") as served, writing(served, *turns) as prompts:
        *_, answer, end = codex(served, "Go on.", "--sandbox", "workspace-write")
    assert (answer["item"]["text"], end["type"]) == ("Done.", "turn.completed")
    assert (tmp_path / "note.txt").read_text() == 'Grüße, "world" \\ 🦩\n'
    patched, found, goal, picture = map(last_result, prompts[1:])
    assert "note.txt" in patched and "goals.get_goal" in found and '"goal":null' in goal and "picture" in picture
    assert all(turn in prompts[-1] for turn in turns[:-1])


def test_a_custom_tool_in_a_namespace_that_an_item_adds(tiny, codex):
    turns = [call("functions.exec", input="text(111 * 1001)"), "Done."]
    with serving_as(tiny, "gpt-6-sol") as served, writing(served, *turns) as prompts:
        *_, answer, end = codex(served, "Go on.")
    assert (answer["item"]["text"], end["type"]) == ("Done.", "turn.completed")
    assert "111111" in last_result(prompts[1])
