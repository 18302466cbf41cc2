import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.workloads import PROSE
from tests.families import TINY, rope
from tests.models.steps import KERNELS, expected_logits, logits_in_steps, model_of, random_tokens
from tests.tiny import GPT2, PYTHIA, SMOLLM2, generate, save, tiny_network
from tokenloom.errors import RequestError, StartupError

PREFIX_LM = Path(__file__).parents[1] / "data/prefix-lm"
FALLBACKS = [
    ("bloom", {}),
    ("opt", {"ffn_dim": 50, "word_embed_proj_dim": 72}),
    ("cohere2", {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
    ("mamba", {"state_size": 4}),
    ("llama", {"hidden_act": "relu2"}),
    ("llama", rope("dynamic")),
]


@pytest.mark.parametrize(("family", "options"), FALLBACKS)
def test_any_split_into_steps_gives_transformers_logits_on_the_fallback(family, options, tmp_path, caplog):
    network, tokens = tiny_network(family, **options), random_tokens(70)
    model = model_of(save(network, tmp_path))
    assert not model.paged
    assert "fallback serves" in caplog.text
    for stops in ([70], [1, 2, 19, 32, 33, 69, 70]):
        actual = logits_in_steps(model, tokens, stops)
        torch.testing.assert_close(actual, expected_logits(network, tokens), atol=3e-4, rtol=0)


def test_a_long_neighbour_does_not_change_a_dynamic_rotary_model(tmp_path):
    model = model_of(save(tiny_network(max_position_embeddings=16, **rope("dynamic")), tmp_path))
    alone = logits_in_steps(model, random_tokens(20), [20])
    logits_in_steps(model, random_tokens(60), [60])
    assert logits_in_steps(model, random_tokens(20), [20]).equal(alone)


def test_a_longrope_model_on_the_fallback_is_right_on_both_sides_of_its_original_length(tmp_path):
    options = rope("longrope", short_factor=[1.0] * 6, long_factor=[4.0] * 6) | {"hidden_act": "relu2"}
    network, tokens = tiny_network("phi3", original_max_position_embeddings=16, **options), random_tokens(20)
    actual = logits_in_steps(model_of(save(network, tmp_path)), tokens, range(14, 21))[13:]
    expected = torch.stack([expected_logits(network, tokens[:stop])[-1] for stop in range(14, 21)])
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


def test_sharded_and_pickled_checkpoints_load_alike(tmp_path):
    network, tokens = tiny_network(), random_tokens(9)
    save(network, tmp_path / "sharded", max_shard_size="100KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    save(network, tmp_path / "pickled")
    (tmp_path / "pickled/model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    for form in ("sharded", "pickled"):
        actual = logits_in_steps(model_of(tmp_path / form), tokens, [9])
        torch.testing.assert_close(actual, expected_logits(network, tokens), atol=3e-4, rtol=0)


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_auto_dtype_follows_the_stored_weights_and_not_the_config(tmp_path):
    save(tiny_network().half(), tmp_path)
    edit_config(tmp_path, dtype="bfloat16")
    assert model_of(tmp_path).kernels.precision.name == "float16"
    edit_weights(tmp_path, lambda weights: weights.update({"lm_head.weight": weights["lm_head.weight"].bfloat16()}))
    assert model_of(tmp_path).kernels.precision.name == "float32"


@pytest.mark.parametrize("stale_copy", [False, True], ids=["read by transformers", "read tensor by tensor"])
def test_float32_routers_neither_widen_a_model_on_the_fallback_nor_are_rounded(stale_copy, tmp_path):
    network = tiny_network("glm4_moe", **TINY["glm4_moe"][1] | {"hidden_act": "relu2", "moe_intermediate_size": 24})
    routers = {name: each.clone() for name, each in network.state_dict().items() if ".mlp.gate." in name}
    save(network.bfloat16(), tmp_path)
    edit_weights(tmp_path, lambda weights: weights.update(routers))
    if stale_copy:
        index = {"weight_map": dict.fromkeys(load_file(tmp_path / "model.safetensors"), "a.safetensors")}
        index["weight_map"]["lm_head.weight"] = "b.safetensors"
        shutil.copy((tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors"), tmp_path / "b.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    loaded = model_of(tmp_path).network.state_dict()
    assert {each.dtype for name, each in loaded.items() if name not in routers} == {torch.bfloat16}
    assert routers and all(loaded[name].equal(each) for name, each in routers.items())


def test_a_missing_or_misshapen_weight_is_refused_by_name(tmp_path):
    save(tiny_network(), tmp_path)
    edit_config(tmp_path, intermediate_size=101)
    with pytest.raises(StartupError, match=r"gate_proj.weight has shape \(100, 72\)"):
        model_of(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.pop("lm_head.weight"))
    for activation in ("silu", "relu2"):  # the decoder, then the fallback
        edit_config(tmp_path, intermediate_size=100, hidden_act=activation)
        with pytest.raises(StartupError, match=r"lacks the weight lm_head\.weight"):
            model_of(tmp_path)


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    network, tokens = tiny_network(tie_word_embeddings=True), random_tokens(9)
    save(network, tmp_path)
    edit_weights(tmp_path, lambda each: each.update({"lm_head.weight": each.pop("model.embed_tokens.weight")}))
    actual = logits_in_steps(model_of(tmp_path), tokens, [9])
    torch.testing.assert_close(actual, expected_logits(network, tokens), atol=3e-4, rtol=0)


def test_rotating_more_than_a_head_is_refused(tmp_path):
    with pytest.raises(StartupError, match="rotates 64 dimensions, and a head has 12"):
        model_of(save(tiny_network("gptj", rotary_dim=64), tmp_path))


def test_remote_code_is_not_run_unasked(tmp_path):
    save(tiny_network(), tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    with pytest.raises(StartupError, match="--trust-remote-code"):
        model_of(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("setting", [{"quantize": "int8"}, {"attention": "prefix"}, {"deterministic": True}])
def test_the_fallback_refuses_what_it_cannot_do(setting, tmp_path):
    with pytest.raises(StartupError, match=f"--{next(iter(setting))}"):
        model_of(save(tiny_network("bloom"), tmp_path), **setting)


def test_without_the_extension_the_reference_serves_and_says_so(tiny_llama, load, monkeypatch, caplog):
    monkeypatch.setattr("tokenloom.kernels.cpu.native.library", lambda: None)
    info = load(tiny_llama).info()
    assert (info["kernels"], info["repeatable"]) == ("reference", False)
    assert "torch reference serves" in caplog.text


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("attention", "answer"), [("auto", "bidirectional"), ("causal", "causal")])
def test_gpt_jt_reads_its_prompt_as_its_checkpoint_says(load, kernels, attention, answer):
    cases = [json.loads(line) for line in (PREFIX_LM / "answers.jsonl").read_text().splitlines()]
    # Steps are shorter than the prompts, the cache forces preemption, and one prompt starts with another.
    runtime = load(PREFIX_LM / "tiny-gpt-jt", kernels=kernels, attention=attention, step_tokens=8, cache_tokens=64)
    requests = [{"prompt": case["prompt"], "max_length": 12, "logprobs": True, "eos": []} for case in cases]
    for case, output in zip(cases * 3, generate(runtime, requests * 3), strict=True):
        assert output.token_ids == case[answer]["token_ids"]
        assert [score.logprob for score in output.scores] == pytest.approx(case[answer]["logprobs"], abs=1e-4)
    assert runtime.worker.engine.preemptions


def test_a_bidirectional_prompt_is_not_scored(load):
    with pytest.raises(RequestError, match="both directions"):
        generate(load(PREFIX_LM / "tiny-gpt-jt"), [{"prompt": "abc", "prompt_logprobs": True}])


def test_a_stored_mask_of_another_form_is_refused(tmp_path):
    save(tiny_network("gptj", rotary_dim=8), tmp_path)
    edit_weights(tmp_path, lambda weights: weights.update({"transformer.h.0.attn.bias": torch.eye(8)[None, None]}))
    with pytest.raises(StartupError, match="--attention"):
        model_of(tmp_path)


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOLLM2])
def test_greedy_text_matches_a_plain_cached_loop(name, load):
    runtime = load(name, dtype="float32")
    assert runtime.info()["attention"] == "causal"
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, prompt = runtime.vocabulary.tokenizer, "The lighthouse keeper opened the door, and"
    ids, cache, tokens = torch.tensor([tokenizer.encode(prompt)]), None, []
    with torch.inference_mode():
        for _ in range(24):
            output = network(ids, cache=cache, use_cache=True)
            ids, cache = output.logits[:, -1:].argmax(-1), output.cache
            tokens.append(ids.item())
    (answer,) = generate(runtime, [{"prompt": prompt, "max_length": 24, "eos": []}])
    assert (answer.token_ids, answer.text) == (tokens, tokenizer.decode(tokens))


def by_transformers(dtype, tokens):
    return expected_logits(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype), tokens)


def divergence(exact, logits):
    return (exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()


def test_bfloat16_is_as_close_to_float32_as_in_transformers():
    tokens = AutoTokenizer.from_pretrained(SMOLLM2).encode(
        "The harbour froze in late November, and the ferries stayed at their moorings until spring. Each morning the "
        "baker walked across the ice with a sledge of bread for the island, where forty families waited for news."
    )
    exact = by_transformers(torch.float32, tokens)
    theirs = divergence(exact, by_transformers(torch.bfloat16, tokens))
    for kernels in KERNELS:
        assert divergence(exact, logits_in_steps(model_of(SMOLLM2, kernels=kernels), tokens, [len(tokens)])) <= theirs


def test_int8_stays_close_to_float32():
    # A few positions hold much of the divergence, so its mean needs hundreds of them.
    tokens = AutoTokenizer.from_pretrained(SMOLLM2).encode(PROSE)[:512]
    logits = logits_in_steps(model_of(SMOLLM2, quantize="int8"), tokens, [len(tokens)])
    assert divergence(by_transformers(torch.float32, tokens), logits) < 0.01


def test_the_rotary_table_is_correctly_rounded_so_that_every_start_has_the_same(tiny_llama):
    rotary = model_of(tiny_llama).architecture.layers[0].mixer.rotary
    table = torch.from_numpy(rotary.table(1024))
    angles = torch.arange(len(table))[:, None] * torch.from_numpy(rotary.frequencies)
    exact = [[list(map(function, row)) for function in (math.cos, math.sin)] for row in angles.tolist()]
    assert torch.equal(table, torch.tensor(exact))
