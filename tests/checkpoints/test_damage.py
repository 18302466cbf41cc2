"""A damaged file stops the start and is named. A sound one that looks like it does not."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

from tests.checkpoints.files import assert_close, edit_weights, logits_of
from tests.checkpoints.test_gguf import DATA, contents, write
from tests.checkpoints.test_misread import TOKENS, UP, assert_refused
from tests.models.steps import expected_logits, model_of
from tests.tiny import WIDTH, byte_tokenizer, save, tiny_network
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.pretrained import TensorFiles

both_backends = pytest.mark.parametrize("activation", ["silu", "relu2"], ids=["decoder", "fallback"])


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture(params=["safetensors", "GGUF"])
def weights(request, model):
    """What to load, and its file of weights."""
    if request.param == "GGUF":
        return [shutil.copy(DATA / "llama.gguf", model / "llama.gguf")] * 2
    return model, model / "model.safetensors"


@pytest.mark.parametrize(("start", "end"), [(0.99, 1), (0.9, 1), (0.5, 1), (0.5, 0.52), (0.3, 0.6)])
def test_zeros_that_a_download_left_are_named(weights, start, end):
    name, path = weights
    data = path.read_bytes()
    start, end = int(start * len(data)), int(end * len(data))
    path.write_bytes(data[:start] + bytes(end - start) + data[end:])
    assert_refused(name, rf"{path.name} is damaged: .* zeros")


def test_zeros_that_follow_the_shape_of_their_tensors_are_no_damage(tmp_path):
    generator, path = random.Random(0), tmp_path / "model.safetensors"
    for _ in range(100):
        tensors = {}
        for name in "abc":  # padded at either end of either axis, or all zeros
            rows, columns = (sorted(generator.choices([size, *range(0, size, 8)], k=2)) for size in (64, 48))
            tensors[name] = torch.zeros(64, 48, dtype=generator.choice([torch.float32, torch.bfloat16]))
            tensors[name][slice(*rows), slice(*columns)].normal_()
        save_file(tensors, path)
        assert TensorFiles().index(path)["a"].dense().equal(tensors["a"])


@both_backends
@pytest.mark.parametrize(("name", "value"), [(f"{UP}.weight", torch.nan), ("model.norm.weight", -torch.inf)])
def test_one_value_that_is_not_finite_is_named(activation, name, value, tmp_path):
    save(tiny_network(hidden_act=activation), tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors[name].view(-1)[37].fill_(value))
    assert_refused(tmp_path, rf"{name} of .*model\.safetensors: .* not finite")


def test_a_gguf_file_that_was_appended_to_a_part_of_itself_is_named(tmp_path):
    data, path = (DATA / "llama.gguf").read_bytes(), tmp_path / "model.gguf"
    for part in (100, len(data) // 2, len(data)):
        path.write_bytes(data[:part] + data)
        assert_refused(path, r"model\.gguf.* damaged")


def test_two_parts_of_a_gguf_file_may_not_hold_one_tensor(tmp_path):
    metadata, tensors = contents(DATA / "llama.gguf")
    for number, own in enumerate((tensors, {"output_norm.weight": tensors["output_norm.weight"]})):
        split = {"split.no": number, "split.count": 2}
        path = write(tmp_path / f"m-0000{number + 1}-of-00002.gguf", metadata | split, own)
    assert_refused(path, r"00002\.gguf both hold the tensor output_norm")


@both_backends
def test_of_a_tensor_in_several_shards_the_index_decides(activation, tmp_path):
    save(network := tiny_network(hidden_act=activation), tmp_path, max_shard_size="100KB")
    index, name = json.loads((tmp_path / "model.safetensors.index.json").read_text()), f"{UP}.weight"
    for shard in tmp_path.glob("*.safetensors"):
        save_file({name: torch.ones(100, 72)} | {key: each.clone() for key, each in load_file(shard).items()}, shard)
    assert_close(logits_of(tmp_path, TOKENS), expected_logits(network, TOKENS))
    del index["weight_map"][name]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(tmp_path, rf"\.safetensors both hold {name}")


def test_half_a_template_is_named_unless_another_is_given(model):
    whole = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    for size in (0, len("{{ bos_token }}"), len(whole) // 2, len(whole) - 1):
        (model / "chat_template.jinja").write_text(whole[:size])
        assert_refused(model, r"chat_template\.jinja of .*--chat-template")
    model_of(model, chat_template="another.jinja")


def test_the_mere_name_of_a_format_is_no_template(model, load):
    (model / "chat_template.jinja").write_text("chatml")
    assert load(model).info()["chat_template"] is False


def test_a_tokenizer_may_pass_the_models_width_only_by_special_tokens_that_nothing_writes(tmp_path):
    def with_last(token):
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens([*(f"<{index}>" for index in range(len(tokenizer), WIDTH)), token])
        tokenizer.save_pretrained(tmp_path)

    tiny_network().save_pretrained(tmp_path)
    with_last("word")
    assert_refused(tmp_path, r"tokenizer\.json, have 301 tokens.* 300.*'word'")
    with_last(AddedToken("<picture>", special=True))
    model_of(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("<picture>{{ messages[0].content }}")
    assert_refused(tmp_path, "'<picture>'")


@pytest.mark.parametrize("template", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_byte_order_mark_is_no_part_of_any_text_file(model, template):
    text = "{{ messages[0].content }}"
    (model / template).write_text(text if template.endswith("jinja") else json.dumps({"chat_template": text}))
    for path in (*model.glob("*.json"), *model.glob("*.jinja")):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    model_of(model)
    tokenizer = Checkpoint(str(model)).tokenizer()
    assert tokenizer.render([{"role": "user", "content": "Hi"}]) == "Hi"
