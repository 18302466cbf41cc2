"""GGUF files, against llama.cpp's converter, the gguf package's dequantizers and transformers."""

import json
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import tokenloom
from benchmarks.harness.workloads import PROSE
from tests.checkpoints.blocks import random_blocks
from tests.checkpoints.files import assert_close, hub
from tests.models.steps import KERNELS, drafts_after, expected_logits, logits_in_steps, model_of
from tests.tiny import SMOLLM2
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.gguf import blocks
from tokenloom.models.checkpoints.gguf.architectures import ARCHITECTURES
from tokenloom.models.checkpoints.gguf.tokenizer import read_end_tokens, read_tokenizer

DATA = Path(__file__).parents[1] / "data/gguf"
LOGITS = load_file(DATA / "logits.safetensors")
DRAFTS = load_file(DATA / "drafts.safetensors")
TOKENS, PAIRS_LOGIT = LOGITS.pop("tokens").tolist(), LOGITS.pop("bert")[0]


def contents(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {each.name: (each.data, each.tensor_type) for each in reader.tensors}


def write(path, metadata, tensors, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.array(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def last_logits(path, **settings):
    return logits_in_steps(model_of(path, **{"dtype": "float32"} | settings), TOKENS, [len(TOKENS)])[-2:]


@pytest.mark.parametrize("name", LOGITS)
def test_a_converted_model_gives_the_logits_that_it_gave_in_transformers(name):
    model = model_of(DATA / f"{name}.gguf", dtype="float32")
    assert model.paged == (name != "phimoe")
    torch.testing.assert_close(logits_in_steps(model, TOKENS, [len(TOKENS)])[-2:], LOGITS[name], atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", DRAFTS)
def test_a_converted_prediction_head_gives_the_drafts_that_it_gave_in_transformers(name):
    path = DATA / f"{name}-mtp.gguf"
    assert_close(drafts_after(model_of(path, dtype="float32"), TOKENS, [], 2), DRAFTS[name])
    assert last_logits(path).equal(last_logits(path, speculation=False))


def test_every_architecture_has_a_converted_model():
    assert all(
        any(name.encode() + b".block_count" in path.read_bytes() for path in DATA.parent.glob("*/*.gguf"))
        for name in ARCHITECTURES
    )


@pytest.mark.parametrize("types", [blocks.TYPES[:13], blocks.TYPES[13:-1]])  # transformers cannot read Q1_0
def test_a_file_of_mixed_types_gives_the_logits_of_transformers_reading_of_it(tmp_path, types):
    metadata, tensors = contents(DATA / "llama.gguf")
    sizes = {32: 256, 24: 512, 48: 256}
    metadata |= {"llama.embedding_length": 256, "llama.feed_forward_length": 512, "llama.attention.head_count_kv": 4}
    metadata |= dict.fromkeys(
        ("llama.attention.key_length", "llama.attention.value_length", "llama.rope.dimension_count"), 64
    )
    metadata |= dict.fromkeys(("llama.rope.scaling.type", "llama.rope.scaling.factor"))
    kinds, mixed = iter(types * 2), {}
    for name, (data, _) in tensors.items():
        shape = tuple(256 if "attn" in name else sizes.get(size, size) for size in data.shape)
        if data.ndim == 2:
            kind = next(kinds)
            mixed[name] = (random_blocks(kind, shape, 0.05), Type[kind])
        elif name.endswith("weight"):
            mixed[name] = (1 + random_blocks("F32", shape, 0.1), Type.F32)
    path = write(tmp_path / "mixed.gguf", metadata, mixed)
    network = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    expected = expected_logits(network, TOKENS)[-2:]
    torch.testing.assert_close(last_logits(path, kernels="reference"), expected, atol=3e-4, rtol=0)
    for kernels in KERNELS[1:]:  # these round a quantized matrix's inputs to eight bits
        assert (last_logits(path, kernels=kernels, dtype="auto") - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("size", [32, 8])
def test_qwen35s_value_heads_are_put_in_order_in_a_quantized_matrix_too(size, tmp_path):
    metadata, tensors = contents(DATA / "qwen35.gguf")
    metadata |= {"qwen35.ssm.inner_size": 8 * size, "qwen35.ssm.time_step_rank": 8}
    data, name = random_blocks("Q4_1", (32, 8 * size)), "model.layers.0.linear_attn.out_proj.weight"
    forms = [(data, Type.Q4_1), (gguf.dequantize(data, Type.Q4_1), Type.F32)]
    table = {"token_embd.weight": tensors["token_embd.weight"]}
    paths = [
        write(tmp_path / f"{form[1].name}.gguf", metadata, table | {"blk.0.ssm_out.weight": form}) for form in forms
    ]
    assert Checkpoint(str(paths[0])).tensor(name).equal(Checkpoint(str(paths[1])).tensor(name))


def test_an_nvfp4_matrix_or_expert_is_multiplied_by_the_scale_beside_it(tmp_path):
    metadata, tensors = contents(DATA / "mixtral.gguf")
    single, stacked = random_blocks("NVFP4", (32, 64)), random_blocks("NVFP4", (3, 24, 64))
    scales = np.array([0.3, 0.02, 7.0], np.float32)
    for module, data, scale in (("attn_output", single, scales[:1]), ("ffn_up_exps", stacked, scales)):
        tensors[f"blk.0.{module}.weight"] = (data, Type.NVFP4)
        tensors[f"blk.0.{module}.scale"] = tensors[f"blk.0.{module}.input_scale"] = (scale, Type.F32)
    checkpoint = Checkpoint(str(write(tmp_path / "model.gguf", metadata, tensors)))
    assert not any(name.endswith("scale") for name in checkpoint.names())
    for name, data, scale in (("self_attn.o_proj", single, 0.3), ("block_sparse_moe.experts.2.w3", stacked[2], 7.0)):
        expected = gguf.dequantize(data, Type.NVFP4) * scale
        np.testing.assert_allclose(checkpoint.tensor(f"model.layers.0.{name}.weight"), expected, rtol=1e-6)


def test_a_split_file_is_read_from_any_part_and_a_missing_part_is_named(tmp_path):
    write(tmp_path / "model.gguf", *contents(DATA / "mixtral.gguf"), split_max_tensors=9)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for name in (parts[0], parts[2], tmp_path):
        torch.testing.assert_close(last_logits(name), LOGITS["mixtral"], atol=3e-4, rtol=0)
    parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(StartupError, match=r"lacks model-00002-of-00003\.gguf"):
        model_of(parts[0])
    with pytest.raises(StartupError, match=r"renamed\.gguf is part 2 of 3"):
        model_of(tmp_path / "renamed.gguf")


def test_a_type_after_a_hub_name_fetches_no_other_type(tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    for name in ("m-BF16", "m-UD-Q4_K_M", "mmproj-F16", "mtp-m-Q4_K_M", "m-Q4_K_S", "m-IQ4_K_M"):
        shutil.copy(DATA / "gemma.gguf", repository / f"{name}.gguf")
    shutil.copy(DATA / "llama.gguf", repository / "m-Q4_K_M.gguf")
    (repository / "F16").mkdir()
    write(repository / "F16/m.f16.gguf", *contents(DATA / "qwen3.gguf"), split_max_tensors=20)
    with hub(repository, monkeypatch) as fetched:
        torch.testing.assert_close(last_logits("owner/model:q4_k_m"), LOGITS["llama"], atol=3e-4, rtol=0)
        assert set(fetched) == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}  # a Llama may see, and has no head
        assert Checkpoint("owner/model:F16").config.model_type == "qwen3"
        assert Checkpoint("owner/model/m-BF16.gguf").config.model_type == "gemma"
        with pytest.raises(StartupError, match=r"no \.gguf file of type Q8_0.*m-Q4_K_S\.gguf"):
            Checkpoint("owner/model:Q8_0")
        with pytest.raises(StartupError, match=r"several \.gguf files\. Give owner/model:TYPE"):
            Checkpoint("owner/model")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert Checkpoint("owner/model:Q4_K_M").config.model_type == "llama"


NOT_FINITE = np.tile(np.frombuffer(np.float16("nan").tobytes() + bytes(16), np.uint8), (24, 1))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture is rwkv7"),
        ({"general.type": "adapter"}, {}, "general.type is adapter"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((24, 292), np.uint8), Type.Q8_K)}, "ffn_up.weight in .* type Q8_K"),
        ({}, {"blk.0.ffn_up.weight": (NOT_FINITE, Type.Q4_0)}, "up_proj.weight .* not finite"),
        ({}, {"blk.1.attn_gate.weight": (np.ones(4, np.float32), Type.F32)}, "no place for: blk.1.attn_gate.weight"),
        ({"llama.block_count": 1}, {}, "no place for: model.layers.1."),
        ({"llama.block_count": 3}, {}, "lacks the weight model.layers.2."),
        ({"llama.feed_forward_length": 32}, {}, r"gate_proj.weight has shape \(24, 32\)"),
        ({"llama.embedding_length": None}, {}, "lacks the setting llama.embedding_length"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv differs between layers"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "llama.attention.max_alibi_bias"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.rope.scaling.type": "new"}, {}, "rope.scaling.type is new"),
        ({"tokenizer.ggml.tokens": None}, {}, "tokenizer in .* no vocabulary"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "viking"}, {}, "tokenizer.ggml.pre is viking"),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "token_type has 2 entries"),
        ({"tokenizer.ggml.eos_token_id": 64}, {}, "eos_token_id is 64"),
    ],
)
def test_what_is_not_read_or_does_not_agree_is_refused_by_name(settings, tensors, message, tmp_path):
    metadata, stored = contents(DATA / "llama.gguf")
    with pytest.raises(StartupError, match=message):
        model_of(write(tmp_path / "model.gguf", metadata | settings, stored | tensors))


def test_a_file_that_is_cut_short_anywhere_is_named(tmp_path):
    data, path = (DATA / "llama.gguf").read_bytes(), tmp_path / "cut.gguf"
    for size in [0, 3, 20, len(data) - 1, *random.Random(0).sample(range(4000), 15), len(data) // 2]:
        path.write_bytes(data[:size])
        with pytest.raises(StartupError, match=r"cut\.gguf"):
            model_of(path)


def test_a_damaged_header_is_refused_or_still_runs(tmp_path):
    data, path, generator = (DATA / "mixtral.gguf").read_bytes(), tmp_path / "damaged.gguf", random.Random(0)
    header, refused = gguf.GGUFReader(DATA / "mixtral.gguf").data_offset, 0
    for place in generator.sample(range(header), 40):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << generator.randrange(8)]) + data[place + 1 :])
        try:
            assert last_logits(path).shape == (2, 64)
        except StartupError:
            refused += 1
    assert refused > 20


TEXTS = [PROSE[:2000], "  12345  6.7\t\n\n x'S  ", "Café déjà vu, привет 🦙", "<|im_start|>a</s> b<s>c<|im_end|>\n"]


def vocabulary_of(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    tokens, special = sorted(model["vocab"], key=model["vocab"].get), tokenizer.get_added_tokens_decoder()
    kinds = [TokenType.CONTROL if index in special else TokenType.NORMAL for index in range(len(tokens))]
    return tokens, kinds, [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]


def with_prefix(**settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def test_a_byte_level_vocabulary_tokenizes_as_its_tokenizer_json_does():
    original = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    tokens, kinds, merges = vocabulary_of(original)
    padded = {"tokens": [*tokens, "[PAD]"], "token_type": [*kinds, TokenType.UNUSED]}
    metadata = with_prefix(model="gpt2", pre="smollm", merges=merges, bos_token_id=1, eos_token_id=2, **padded)
    tokenizer = read_tokenizer(metadata, 50_000)
    assert tokenizer.size == len(tokens)
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert [*map(tokenizer.name, read_end_tokens(metadata))] == ["<|endoftext|>", "<|im_end|>", "<reponame>"]


@pytest.mark.parametrize(
    ("kinds", "ends"),
    [
        ({"<eos>": "NORMAL", "<|tool_response>": "USER_DEFINED", "<turn|>": "CONTROL", "</s>": "CONTROL"}, 3),
        ({"<|im_end|>": "CONTROL", "<|file_sep|>": "USER_DEFINED", "</s>": "NORMAL"}, 2),
        ({"<|return|>": "CONTROL", "<|call|>": "CONTROL", "<|end|>": "CONTROL"}, 2),
        ({"<|end|>": "USER_DEFINED", "</s>": "CONTROL"}, 2),
    ],
    ids=["Gemma 4", "Qwen", "gpt-oss", "Phi-3"],
)
def test_end_tokens_are_known_by_name_whatever_their_type_and_have_no_text(kinds, ends):
    tokens, types = [*kinds, "a"], [TokenType[kind] for kind in [*kinds.values(), "NORMAL"]]
    metadata = with_prefix(model="gpt2", pre="gpt-2", merges=[], tokens=tokens, token_type=types)
    assert read_end_tokens(metadata) == list(range(ends))
    assert read_tokenizer(metadata, 10).backend.decode([len(kinds), *range(ends)], skip_special_tokens=True) == "a"


def test_a_sentencepiece_vocabulary_tokenizes_as_its_merges_do():
    original = sentencepiece_tokenizer()
    tokens, kinds, _ = vocabulary_of(original.backend_tokenizer)
    kinds[3:259] = [TokenType.BYTE] * 256
    scores = [-float(index) for index in range(len(tokens))]
    metadata = with_prefix(model="llama", tokens=tokens, token_type=kinds, scores=scores, bos_token_id=1)
    tokenizer = read_tokenizer(metadata, 1000)
    for text in ("The quick brown fox jumps over the lazy dog.", "Hello\nworld!", TEXTS[2]):
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.backend.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_the_chat_templates_end_tokens_and_sampling_defaults_come_from_the_file(tmp_path):
    metadata, tensors = contents(DATA / "llama.gguf")
    metadata |= {"tokenizer.chat_template": "{{ bos_token }}A", "tokenizer.chat_template.tool_use": "B"}
    metadata |= {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.ggml.eot_token_id": 9,
        "tokenizer.ggml.suppress_tokens": [11, 12],
        "general.sampling.temp": 0.7,
    }
    checkpoint = Checkpoint(str(write(tmp_path / "model.gguf", metadata, tensors)))
    render, messages = checkpoint.tokenizer().render, [{"role": "user", "content": ""}]
    assert (render(messages), render(messages, [{}])) == ("<s>A", "<s>B")
    assert checkpoint.generation_config() == {"temperature": 0.7, "suppress_tokens": [11, 12], "eos_token_id": [2, 9]}


@pytest.mark.parametrize(
    ("adds", "template", "prompt"),
    [(True, "A", "<s>A"), (True, "{{ bos_token }}A", "<s>A"), (True, "<s>A", "<s>A"), (False, "A", "A")],
)
def test_a_chat_begins_with_one_start_token_if_the_file_puts_one_before_texts(adds, template, prompt, tmp_path):
    metadata, tensors = contents(DATA / "llama.gguf")
    metadata |= {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds}
    tokenizer = Checkpoint(str(write(tmp_path / "model.gguf", metadata, tensors))).tokenizer()
    assert tokenizer.render([{"role": "user", "content": ""}]) == prompt


def pooling_file(tmp_path, pooling, settings=(), **more):
    """The path of a file that pools, its tokenizer, and a function that gives transformers' last hidden states."""
    metadata, tensors = contents(DATA / "llama.gguf")
    # transformers reads neither rotary scaling nor biases from such a file.
    metadata |= dict.fromkeys(("llama.rope.scaling.type", "llama.rope.scaling.factor"))
    tensors = {name: tensor for name, tensor in tensors.items() if name.endswith("weight")}
    write(tmp_path / "plain.gguf", metadata, tensors)
    network = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="plain.gguf", dtype=torch.float32).model
    metadata |= {"llama.pooling_type": pooling, "tokenizer.ggml.add_bos_token": True, **dict(settings)}
    path = write(tmp_path / "model.gguf", metadata, tensors | more)
    return path, Checkpoint(str(path)).tokenizer(), lambda ids: network(torch.tensor([ids]))[0][0].detach()


@pytest.mark.parametrize(("pooling", "rows"), [(1, slice(None)), (2, slice(1)), (3, slice(-1, None))])
def test_a_file_with_a_pooling_type_embeds_a_text_between_its_start_and_end_tokens(pooling, rows, tmp_path):
    path, tokenizer, hidden = pooling_file(tmp_path, pooling, {"tokenizer.ggml.add_eos_token": True})
    expected = hidden([1, *tokenizer.encode("a b", framed=False), 2])[rows].mean(0)
    with tokenloom.load(path, device="cpu", dtype="float32", cache_tokens=256) as model:
        assert_close(torch.tensor(model.embed("a b")), expected / expected.norm())


def test_an_encoder_with_a_classifier_scores_a_pair_of_word_pieces_as_in_transformers():
    with tokenloom.load(DATA / "bert.gguf", device="cpu", cache_tokens=256) as model:
        assert model.rerank("Ab", ["a"])[0]["relevance_score"] == pytest.approx(PAIRS_LOGIT.sigmoid().item(), abs=1e-5)


def test_a_file_that_ranks_scores_its_template_by_the_probability_of_yes(tmp_path):
    labels = random_blocks("F32", (2, Checkpoint(str(DATA / "llama.gguf")).config.hidden_size), 0.2)
    template = {"tokenizer.chat_templates": ["rerank"], "tokenizer.chat_template.rerank": "<s>a{query}b{document}c"}
    path, tokenizer, hidden = pooling_file(tmp_path, 4, template, **{"cls.output.weight": (labels, Type.F32)})
    logits = torch.from_numpy(labels) @ hidden(tokenizer.encode("<s>adbec", framed=False))[-1]
    with tokenloom.load(path, device="cpu", dtype="float32", cache_tokens=256) as model:
        assert_close(torch.tensor(model.rerank("d", ["e"])[0]["relevance_score"]), logits.softmax(0)[0])
