"""Released configs, shrunk in width, through llama.cpp's converter and quantizer."""

import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gguf import TokenType
from huggingface_hub import snapshot_download

from tests.llama_cpp import converter, peer
from tests.llama_cpp.models import LEFT_OUT, MODELS
from tests.llama_cpp.texts import TEXTS, WITH_MARKS
from tests.models.steps import logits_after, model_of
from tests.tiny import byte_tokenizer
from tokenloom.chat import Conversation
from tokenloom.config import EngineConfig
from tokenloom.kernels.step import Chunk
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.families import FAMILIES
from tokenloom.runtime.runtime import Runtime

TOKENS = random.Random(0).choices(range(110, 256), k=140)  # past gpt-oss's window
TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
MESSAGES = [
    {"role": "user", "content": "Hello, who's there?"},
    {"role": "assistant", "content": "A model."},
    {"role": "user", "content": TEXTS[4]},
]
SETTINGS = {"context_length": peer.CONTEXT, "threads": 1}


def released_files(name):
    if (folder := Path(os.environ.get("MODELS", ""), name)).is_dir():
        return folder
    return Path(snapshot_download(name, allow_patterns=["config.json", *TOKENIZER_FILES]))


def stand_in(model):
    """llama.cpp's copy of a vocabulary, padded to any size that the model needs, as the converter pads one."""
    vocabulary = peer.vocabulary(model.vocabulary)
    extra = range(len(vocabulary["tokenizer.ggml.tokens"]), model.widths.get("vocab_size", 0))
    padding = {"tokens": [f"[PAD{index}]" for index in extra], "token_type": [TokenType.UNUSED.value] * len(extra)}
    for key, values in (padding | {"scores": [-1000.0] * len(extra)}).items():
        vocabulary.get(f"tokenizer.ggml.{key}", []).extend(values)
    if model.pre:
        vocabulary |= {"tokenizer.ggml.pre": model.pre, "tokenizer.ggml.add_bos_token": False}
    if model.template:
        vocabulary["tokenizer.chat_template"] = peer.template(model.template)
    return vocabulary


def write_files(model, folder, in_converters_process, head=False):
    """A model's folder, its GGUF files, and the logits that transformers gives."""
    released = released_files(model.name)
    own = [shutil.copy(path, folder) for pattern in TOKENIZER_FILES for path in released.glob(pattern)]
    vocabulary = None if own else stand_in(model)
    size = vocabulary and len(vocabulary["tokenizer.ggml.tokens"])
    config = model.shrink(json.loads((released / "config.json").read_text()), size)
    config.pop("quantization_config", None)
    logits = torch.from_numpy(in_converters_process(converter.write_weights, folder, config, TOKENS, head))
    if not own:  # Gemma 3's converter cuts the table to the size that this file has
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * size}, "added_tokens": []}))
    in_converters_process(
        converter.convert, folder, config, path := folder / "model.gguf", vocabulary, model.precision, head
    )
    if not own:
        byte_tokenizer().save_pretrained(folder)
    quantized = peer.quantize(path, "Q4_K_M")
    files = SimpleNamespace(folder=folder, gguf=path, quantized=quantized, logits=logits, own=own, flags=model.flags)
    files.convert = lambda to, *flags: in_converters_process(
        converter.convert, folder, config, to, vocabulary, model.precision, *flags
    )
    return files


@pytest.fixture(scope="module", params=MODELS)
def files(request, in_converters_process, tmp_path_factory):
    model = MODELS[request.param]
    folder = tmp_path_factory.mktemp(Path(model.name).name)  # llama.cpp knows Phi-3's tokenizer by the model's name
    yield write_files(model, folder, in_converters_process)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def post(files):
    """llama.cpp rounds a quantized matrix's inputs, so it is given the same values in float32."""
    with peer.llama_server(peer.quantize(files.quantized, "F32"), *files.flags) as post:
        yield post


@pytest.fixture(scope="module")
def runtime(files):
    runtime = Runtime(EngineConfig(model=str(files.quantized), device="cpu", cache_tokens=peer.CONTEXT, **SETTINGS))
    yield runtime
    runtime.unload()


def last_logits(path, dtype="float32"):
    model = model_of(path, dtype=dtype, **SETTINGS)
    assert model.paged
    chunk = Chunk(0, TOKENS, 0, len(TOKENS), range(64), outputs=1, saves=[(len(TOKENS), 0)])
    return logits_after(model, chunk)[0]


def error(actual, expected):
    """Over the spread of the logits, and whatever constant sets them apart from log-probabilities."""
    return float((actual - expected).std() / expected.std())


def test_every_family_has_a_released_config():
    assert {name.partition("-")[0] for name in MODELS} == FAMILIES.keys() - set(LEFT_OUT)


def test_the_folder_and_the_converted_file_give_transformers_logits(files):
    assert error(last_logits(files.folder), files.logits) < 1e-3
    assert error(last_logits(files.gguf), files.logits) < 1e-3


def test_the_quantized_file_gives_llama_servers_logits(files, post):
    logits = last_logits(files.quantized)
    # It gives no probabilities beside a token that is only part of a character.
    answer = post("/completion", prompt=TOKENS, n_predict=1, n_probs=200, logit_bias=[["a", 100]])
    theirs = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
    assert (logits[list(theirs)] - torch.tensor(list(theirs.values()))).std() < 5e-3 * logits.std()
    # By default the kernels round a quantized matrix's inputs, and then a row may choose other experts.
    assert error(last_logits(files.quantized, "auto"), logits) < 0.3


def test_texts_get_llama_servers_tokens_and_those_of_the_models_own_tokenizer(files, post, runtime):
    tokenizer, own = runtime.vocabulary.tokenizer, files.own and Checkpoint(str(files.folder)).tokenizer()
    for text in TEXTS:
        assert tokenizer.encode(text) == post("/tokenize", content=text, add_special=True)["tokens"], text
    for text in TEXTS + WITH_MARKS if own else ():
        assert tokenizer.encode(text) == own.encode(text), text


def test_a_chat_gets_llama_servers_prompt(post, runtime):
    if runtime.chat.template is None:
        pytest.skip("it has no chat template")
    options = {"enable_thinking": True}
    text = post("/apply-template", messages=MESSAGES, chat_template_kwargs=options)["prompt"]
    expected = post("/tokenize", content=text, add_special=True)["tokens"]
    prompt = runtime.chat.encode(Conversation(messages=MESSAGES, chat_template_kwargs=options), None, limit=1024)
    assert [*map(runtime.vocabulary.tokenizer.name, prompt)] == [*map(runtime.vocabulary.tokenizer.name, expected)]
