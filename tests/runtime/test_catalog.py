"""What the operator names, and the models that are then on offer."""

import json
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

from tests.tiny import save, tiny_network
from tokenloom.cli import _parse
from tokenloom.cli.settings import read_catalog, read_settings
from tokenloom.config import ServerConfig
from tokenloom.errors import StartupError


def offered(*words, examine=True):
    arguments = _parse(["serve", "--device", "cpu", "--threads", "1", *map(str, words)])
    catalog = read_catalog(arguments, read_settings(ServerConfig, arguments))
    if examine:
        catalog.examine()
    return {offer.name: offer.config for offer in catalog.offers}


def file_of(folder, text, encoding="utf-8"):
    (folder / "models.toml").write_bytes(text.encode(encoding))
    return "--models-file", folder / "models.toml"


def test_models_come_from_the_command_line_among_flags_or_else_from_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENLOOM_MODEL", "a/b, c/d,")
    assert list(offered(examine=False)) == ["a/b", "c/d"]
    assert list(offered("x", "--port", 0, "y", "z", examine=False)) == ["x", "y", "z"]
    (tmp_path / "a,b").mkdir()
    monkeypatch.setenv("TOKENLOOM_MODEL", str(tmp_path / "a,b"))
    assert list(offered(examine=False)) == [str(tmp_path / "a,b")]
    for words, problem in ((["x", "x"], "named 'x'"), (["x", "y", "--served-model-name", "z"], "is for one model")):
        with pytest.raises(StartupError, match=problem):
            offered(*words, examine=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_wins_over_the_flags_and_its_paths_start_at_the_file(tmp_path, encoding):
    (tmp_path / "near").mkdir()
    text = """["zoë/v1.5"]\r\nmodel = "near"\rmax-running = 2\r\nno_prefix_cache = true\r\nlora = { x = "./x" }
    [far]\nmodel = " owner/far "\nspeculation = false\ngpu_memory_fraction = 1"""
    flags = ("--max-running", 7, "--draft-model", "d")
    (name, near), (_, far) = offered(*file_of(tmp_path, text, encoding), *flags, examine=False).items()
    assert (name, near.model, near.lora) == ("zoë/v1.5", str(tmp_path / "near"), (f"x={tmp_path / 'x'}",))
    assert (near.max_running, near.prefix_cache, near.draft_model) == (2, False, "d")
    assert (far.model, far.max_running, far.prefix_cache, far.draft_model) == ("owner/far", 7, True, None)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("context_lenght = 9", "[b] context_lenght: is not a setting of a model. Perhaps context_length?"),
        ('context_length = "9"', "[b] context_length: must be an integer"),
        ("threads = true", "[b] threads: must be an integer"),
        ("threads = 0", "[b] threads: must be from 1 to 256"),
        ('quantize = "q4"', "[b] quantize: must be one of int8, int4"),
        ("quantize = int4", "[b] quantize: Invalid value (at line 5"),
        (
            "quantize = \u201cint4\u201d",
            "[b] quantize: Invalid value (at line 5, column 12). That is U+201C LEFT DOUBLE",
        ),
        ("port = 1", "[b] port: is a setting of the whole server"),
        ("prefix_cache = true\nno-prefix-cache = true", "[b] no-prefix-cache: the table sets prefix_cache twice"),
        ("lora = [1]", "[b] lora: must be like"),
        ('lora = "./nowhere"', "[b] lora: must look like NAME=PATH"),
        ('lora = { x = "./nowhere" }', "[b] lora: "),
        ('lora = { a = "./x" }', "[b] lora: Two models or adapters are named 'a'"),
        ("context_length = 9999", "[b] context_length: is 9,999, and the model reads at most 1,024"),
        ('chat_format = "latin"', "[b] chat_format: must be one of"),
        ('chat_template = "./nowhere"', "[b] chat_template: "),
        ('draft_model = "./nowhere"', "[b] draft_model: "),
        ('kernels = "triton"', "[b] kernels: "),
        ("[c]", "[c] model: is required"),
        ('[c]\nmodel = "./nowhere"', "[c] model: Cannot load"),
        ('[c]\nmodel = "C:\\temp\\new"', "[c] model: cannot be"),
        ('[qwen2.5]\nmodel = "x"', '[qwen2] 5: is a table inside a table. Write ["qwen2.5"]'),
        ("[a]", "[a]: Cannot declare"),
        ('[[models]]\nmodel = "x"', "models is a list of tables"),
    ],
)
def test_a_mistake_in_the_file_names_its_table_and_key(tiny_llama, tmp_path, lines, problem):
    model = f"model = {json.dumps(tiny_llama)}"
    with pytest.raises(StartupError) as error:
        offered(*file_of(tmp_path, f"[a]\n{model}\n[b]\n{model}\n{lines}\n"))
    assert f"models.toml: {problem}" in str(error.value)


def test_a_folder_offers_its_checkpoints_and_gguf_files_and_not_their_companions(tmp_path):
    models = "a/config.json a.gguf b-Q4_0.GGUF c-00001-of-00002.gguf maker/repo/d.gguf tuned/adapter_config.json"
    others = (
        "a/1_Pooling/config.json c-00002-of-00002.gguf maker/repo/mmproj-d.gguf ._b.gguf .git/config.json notes.txt"
    )
    for name in f"{models} {others}".split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dangling.gguf").symlink_to("nowhere")
    found = offered("--models-dir", tmp_path, examine=False)
    assert list(found) == ["a", "a.gguf", "b-Q4_0", "c", "maker/repo/d", "tuned"]
    assert found["c"].model == str(tmp_path / "c-00001-of-00002.gguf")
    renamed = offered("--models-dir", tmp_path, *file_of(tmp_path, '[mine]\nmodel = "a"'), examine=False)
    assert list(renamed)[:2] == ["mine", "a.gguf"]
    for folder, problem in (("a", "is itself a model"), ("nowhere", "No such file"), ("a.gguf", "Not a directory")):
        with pytest.raises(StartupError, match=problem):
            offered("--models-dir", tmp_path / folder)


def test_flags_apply_to_the_models_that_they_fit(models, tmp_path):
    fallback = save(tiny_network("opt", ffn_dim=100, word_embed_proj_dim=72), tmp_path / "opt")
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    flags = ("--context-length", 512, "--quantize", "int8", "--draft-model", models.qwen, "--chat-template", template)
    found = offered(models.llama, models.qwen, models.embedder, fallback, *flags)
    assert [(each.context_length, each.quantize, each.draft_model, each.chat_template) for each in found.values()] == [
        (512, "int8", models.qwen, str(template)),
        (512, "int8", None, str(template)),
        (None, "int8", None, None),
        (512, None, None, str(template)),
    ]


def test_an_adapter_goes_to_its_base_or_to_the_only_model_that_generates(models, tmp_path):
    network = tiny_network()
    network.name_or_path = models.llama
    get_peft_model(network, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "tuned")
    lora, moved = ("--lora", f"x={tmp_path / 'tuned'}"), shutil.copytree(models.llama, Path(tmp_path, "moved"))
    assert [bool(each.lora) for each in offered(models.qwen, models.llama, *lora).values()] == [False, True]
    assert [bool(each.lora) for each in offered(models.embedder, moved, *lora).values()] == [False, True]
    with pytest.raises(StartupError, match="say which model"):
        offered(models.qwen, moved, *lora)
