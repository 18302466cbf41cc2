"""A checkpoint's tokenizer is its tokenizer.json as it stands, whatever class its config names."""

import json
import shutil
from codecs import BOM_UTF8

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tests.checkpoints.files import edit_config
from tests.checkpoints.test_adapters import train
from tests.tiny import GPT2, SMOLLM2, save, tiny_config, tiny_network
from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import words
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.tokenizer import read_tokenizer

TEXT = "total  1048576.\n\n  12 It's eBay's café!!! <|im_end|>"


def tokenizer_in(folder, family="llama"):
    return read_tokenizer(Source(str(folder)), tiny_config(family), trust_remote_code=False)


def copy_from(model, folder, *names):
    for name in names:
        shutil.copy(hf_hub_download(model, name), folder / name)


@pytest.fixture(scope="module")
def expected():
    return Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json")).encode(TEXT).ids


@pytest.mark.parametrize(("family", "kind"), [("llama", "GPT2Tokenizer"), ("qwen2", "LlamaTokenizerFast")])
def test_neither_the_class_nor_the_models_type_changes_how_a_text_is_cut(family, kind, expected, tmp_path):
    copy_from(SMOLLM2, tmp_path, "tokenizer.json", "tokenizer_config.json")
    edit_config(tmp_path, "tokenizer_config.json", tokenizer_class=kind, fix_mistral_regex=True, pad_token="!")
    tokenizer = tokenizer_in(tmp_path, family)
    assert tokenizer.encode(TEXT) == expected
    assert tokenizer.decode(expected) == TEXT
    assert (tokenizer.size, tokenizer.roles["eos_token"]) == (49152, "<|im_end|>")


def test_an_adapter_with_its_bases_tokenizer_files_reads_a_text_as_its_base_does(expected, tmp_path):
    network = tiny_network()
    adapter = train(network, tmp_path / "adapter")
    edit_config(adapter, "adapter_config.json", base_model_name_or_path=save(network, tmp_path / "base"))
    (tmp_path / "base/chat_template.jinja").write_text("of the base")
    copy_from(SMOLLM2, adapter, "tokenizer.json")
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    tokenizer = Checkpoint(str(adapter)).tokenizer()
    assert (tokenizer.encode(TEXT), tokenizer.templates) == (expected, {"default": "of the base"})


def test_an_older_checkpoint_gets_its_special_tokens_from_its_class_with_or_without_the_file(tmp_path):
    copy_from(GPT2, tmp_path, "tokenizer.json", "vocab.json", "merges.txt")
    whole = tokenizer_in(tmp_path, "gpt2")
    (tmp_path / "tokenizer.json").unlink()
    for path in tmp_path.iterdir():
        path.write_bytes(BOM_UTF8 + path.read_bytes())
    rebuilt = tokenizer_in(tmp_path, "gpt2")
    assert whole.encode(TEXT) == rebuilt.encode(TEXT)
    assert whole.role("bos_token") == whole.role("eos_token") == rebuilt.role("eos_token") == 50256
    assert whole.class_name == rebuilt.class_name == "GPT2Tokenizer"


def test_tokens_that_only_the_config_lists_are_appended_at_their_ids(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_config(folder, "tokenizer_config.json", added_tokens_decoder={"257": {"content": "<think>"}})
    assert tokenizer_in(folder).encode("<think>") == [257]
    edit_config(folder, "tokenizer_config.json", added_tokens_decoder={"259": {"content": "<think>"}})
    with pytest.raises(StartupError, match=r"tokenizer_config\.json .* '<think>' the id 259"):
        tokenizer_in(folder)


@pytest.mark.parametrize(
    ("first_tokens", "pattern", "cut"),
    [
        ("[INST] [/INST]", words.LLAMA3, "e Bay 1 2"),
        ("[INST] [/INST]", words.QWEN2, "eBay 1 2"),
        ("<a> <b>", words.LLAMA3, "eBay 12"),
    ],
    ids=["the converter's mistake", "another pattern", "another vocabulary"],
)
def test_a_mistral_pattern_is_mended_only_where_the_file_shows_the_mistake(first_tokens, pattern, cut, tmp_path):
    names = f"<unk> <s> </s> {first_tokens} e Bay eBay 1 2 12".split()
    file = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unk>"))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    file.pre_tokenizer = pre_tokenizers.Sequence(steps)
    file.save(str(tmp_path / "tokenizer.json"))
    tokenizer = tokenizer_in(tmp_path, "mistral")
    assert [*map(tokenizer.name, tokenizer.encode("eBay12"))] == cut.split()


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.json"])
def test_a_template_is_found_in_a_json_file_too(name, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    for stated, found in [("A", {"default": "A"}), (named, {"default": "A", "tool_use": "B"})]:
        (folder / name).write_text(json.dumps({"chat_template": stated}))
        assert Checkpoint(str(folder)).tokenizer().templates == found


def test_the_token_with_which_a_template_ends_a_turn_is_an_end_though_no_config_lists_it(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    added = {257: "<|im_start|>", 258: "<|im_end|>", 259: "<|eot_id|>"}
    tokens = {index: {"content": text, "special": True} for index, text in added.items()}
    edit_config(folder, "tokenizer_config.json", added_tokens_decoder=tokens)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<|im_start|>{{ m }}<|im_end|>{% endfor %}")
    checkpoint = Checkpoint(str(folder))
    assert checkpoint.end_tokens(checkpoint.tokenizer()) == [256, 258]
