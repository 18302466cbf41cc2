"""Tokens, against llama.cpp's test vectors and llama-server."""

import json

import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType, TokenType

import tokenloom
from tests.checkpoints.test_gguf import DATA, contents, with_prefix, write
from tests.llama_cpp import peer
from tests.llama_cpp.texts import TEXTS
from tokenloom.chat import Conversation
from tokenloom.config import EngineConfig
from tokenloom.models.checkpoints.gguf.file import read_parts
from tokenloom.models.checkpoints.gguf.pretokenizers import PRE_TOKENIZERS
from tokenloom.models.checkpoints.gguf.tokenizer import read_tokenizer
from tokenloom.runtime.runtime import Runtime

WITH_VECTORS = (
    "bert-bge command-r deepseek-coder gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
)


@pytest.mark.parametrize("name", WITH_VECTORS.split())
def test_a_real_vocabulary_gives_the_tokens_of_llama_cpps_test_vectors(name):
    tokenizer, vectors = read_tokenizer(read_parts([peer.vocabulary_path(name)])[0], 2**20), peer.vectors(name)
    assert len(vectors) > 40
    if name == "qwen35":  # its last vectors try the pattern on accents, which Qwen's own tokenizer would compose first
        tokenizer.backend.normalizer = None
    for text, tokens in vectors:
        assert tokenizer.encode(text, framed=False) == tokens, text


def tiny_model(path, fixture, vocabulary):
    """A fixture's layers under a random table for this vocabulary."""
    metadata, tensors = contents(DATA / f"{fixture}.gguf")
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    metadata = {key: value for key, value in metadata.items() if not key.endswith(".vocab_size")}
    table = np.random.default_rng(0).normal(0, 0.1, (len(vocabulary["tokenizer.ggml.tokens"]), 32))
    tensors["token_embd.weight"] = (table.astype(np.float16), GGMLQuantizationType.F16)
    return write(path, metadata | vocabulary, tensors)


@pytest.fixture(scope="module")
def telling_vocabulary():
    """It is trained on uncut texts, so each cut that a pre-tokenizer makes or misses shows in the tokens."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[start : start + size] for text in TEXTS for size in (2, 3) for start in range(len(text))]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġworld"]  # no merge makes that word
    kinds = [TokenType.CONTROL] + [TokenType.NORMAL] * (len(tokens) - 1)
    merges = [" ".join(merge) for merge in model["merges"]]
    return with_prefix(model="gpt2", tokens=tokens, token_type=kinds, merges=merges, bos_token_id=0, eos_token_id=0)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_a_pre_tokenizer_cuts_and_frames_texts_as_llama_servers_does(pre, telling_vocabulary, tmp_path):
    vocabulary = telling_vocabulary | with_prefix(pre=pre)
    tokenizer = read_tokenizer(vocabulary, 2**20)
    theirs = vocabulary | with_prefix(pre=pre.replace("pixtral", "tekken"))  # it has the wrong pattern for that name
    with peer.llama_server(tiny_model(tmp_path / "model.gguf", "llama3", theirs)) as post:
        for text in TEXTS:
            expected = post("/tokenize", content=text, add_special=True)["tokens"]
            assert [*map(tokenizer.name, tokenizer.encode(text))] == [*map(tokenizer.name, expected)]


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    """Some published files type <eos> as plain text, and name only <turn|> as their end."""
    vocabulary = peer.vocabulary("gemma-4") | {"tokenizer.chat_template": peer.template("google-gemma-4-31B-it")}
    tokens = vocabulary["tokenizer.ggml.tokens"]
    vocabulary["tokenizer.ggml.token_type"][tokens.index("<eos>")] = TokenType.NORMAL
    vocabulary["tokenizer.ggml.eos_token_id"] = tokens.index("<turn|>")
    path = tiny_model(tmp_path_factory.mktemp("gemma4") / "model.gguf", "gemma4moe", vocabulary)
    runtime = Runtime(EngineConfig(model=str(path), device="cpu", threads=1, cache_tokens=1024))
    with tokenloom.Model(runtime) as model:
        yield model, runtime, tokens


def test_gemma_4s_markers_in_a_tools_result_stay_text(gemma4):
    def prompt(result):
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": "a", "content": result})
        return runtime.chat.encode(Conversation(messages=messages), None, limit=1024)

    _, runtime, names = gemma4
    markers = ["<tool_response|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<turn|>", "<eos>"]
    clean, marked = prompt("ok"), prompt("".join(markers))
    assert "".join(markers) in runtime.vocabulary.tokenizer.decode(marked)
    assert [names[t] for t in marked if names[t] in markers] == [names[t] for t in clean if names[t] in markers]
    assert names.index("<tool_response|>") in clean


@pytest.mark.parametrize("end", ["<eos>", "<turn|>"])
def test_gemma_4s_end_tokens_end_an_answer(end, gemma4):
    model, _, names = gemma4
    answer = model.chat([{"role": "user", "content": "Hi"}], max_length=5, logit_bias={names.index(end): 100})
    assert (answer["token_ids"], answer["text"], answer["finish_reason"]) == ([names.index(end)], "", "stop")
