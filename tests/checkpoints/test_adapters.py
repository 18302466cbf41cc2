"""LoRA adapters, against PEFT."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import tokenloom
from tests.checkpoints.files import GROUPED, assert_close, edit_config, edit_weights, exported, hub, logits_of, recorded
from tests.families import TINY
from tests.models.steps import KERNELS, expected_logits, model_of, random_tokens
from tests.server.serving import serving, unstarted
from tests.tiny import END, byte_tokenizer, generate, save, tiny_network
from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.engine.request import Request
from tokenloom.errors import RequestError, StartupError
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.runtime.offer import Offer
from tokenloom.server.service import Service

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = [token % 256 for token in random_tokens(70)]
TOKENS = PROMPT[:20]
WEIGHTS = "adapter_model.safetensors"
ALL = {"target_modules": "all-linear"}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
FALLBACK = ("opt", {"ffn_dim": 50, "word_embed_proj_dim": 72})


def train(network, folder, seed=0, kind=LoraConfig, **options):
    """Save an adapter with random weights, in place of trained ones."""
    torch.manual_seed(seed)
    adapted = get_peft_model(copy.deepcopy(network), kind(**options))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.06)
    adapted.save_pretrained(folder)
    return folder


def by_peft(network, folder, tokens=TOKENS):
    logits = expected_logits(PeftModel.from_pretrained(copy.deepcopy(network), folder).eval(), tokens)
    assert (logits - expected_logits(network, tokens)).abs().max() > 0.02
    return logits


PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*up_proj": 33}, "alpha_pattern": {"o_proj": 40}}
SHARING = {
    "default targets": (TINY["llama-3"], {}),
    "every projection": (TINY["llama-biased"], {**ALL, "r": 5, "lora_alpha": 11}),
    "rsLoRA with ranks by pattern": (TINY["llama"], {**ALL, "use_rslora": True, **PATTERNS}),
    "some layers": (TINY["qwen3"], {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": [1], "r": 70}),
    "table and head": (TINY["llama-3"], {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied table": (TINY["llama"], {"target_modules": ["embed_tokens"]}),
    "tied head": (TINY["llama"], {"target_modules": ["lm_head"]}),
    "tied together": (TINY["llama"], {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "scaled table": (TINY["gemma3"], {"target_modules": ["embed_tokens", "q_proj"]}),
    "transposed": (TINY["gpt2"], {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"]}),
    "fused by head": (TINY["gpt_neox"], ALL),
    "fused": (TINY["phi3"], ALL),
    "recurrent": (TINY["qwen3_5"], ALL),
    "Mamba-2": (TINY["granite-4-h"], {"target_modules": ["in_proj", "o_proj"]}),
    "latent attention": (TINY["deepseek_v3"], {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    "experts": (TINY["qwen3_moe"], STACKS),
    "experts and their router": (TINY["mixtral"], {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
    "transposed experts": (TINY["gpt_oss"], STACKS),
    "fallback": (FALLBACK, {"target_modules": ["q_proj", "fc1", "embed_tokens"], "use_rslora": True}),
}


@pytest.mark.parametrize("case", SHARING)
def test_an_adapter_gives_pefts_logits_and_leaves_its_base_as_it_was(case, tmp_path):
    (family, options), adapter = SHARING[case]
    network = tiny_network(family, **options)
    base, folder = save(network, tmp_path / "base"), train(network, tmp_path / "adapter", **adapter)
    expected = by_peft(network, folder)
    lora = [f"a={folder}"]
    assert_close(logits_of(base, TOKENS, adapter=1, lora=lora), expected)
    assert_close(logits_of(base, TOKENS, lora=lora), expected_logits(network, TOKENS))
    assert_close(logits_of(base, TOKENS, adapter=1, lora=lora, kernels="reference"), expected)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (TINY["llama-3"], {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
        (TINY["llama"], {"modules_to_save": ["lm_head"]}),
        (TINY["llama"], {"modules_to_save": ["embed_tokens"]}),
        (TINY["llama"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TINY["llama-biased"], {"bias": "all"}),
        (FALLBACK, {"modules_to_save": ["lm_head"], "bias": "lora_only"}),
    ],
)
def test_an_adapter_that_replaces_whole_tensors_serves_as_the_model_and_not_beside_it(model, options, tmp_path):
    network = tiny_network(model[0], **model[1])
    base, folder = save(network, tmp_path / "base"), train(network, tmp_path / "adapter", **options)
    edit_config(folder, "adapter_config.json", base_model_name_or_path=base)
    assert_close(logits_of(folder, TOKENS, adapter=1), by_peft(network, folder))
    with pytest.raises(StartupError, match="cannot share its base"):
        model_of(base, lora=[f"a={folder}"])


def prompt_logprobs(runtime, **fields):
    (output,) = generate(runtime, [{"prompt": TOKENS, "max_length": 1, "prompt_logprobs": True, **fields}])
    return torch.tensor([score.logprob for score in output.prompt_scores])


def logprobs_in(logits):
    return logits[:-1].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


@pytest.mark.parametrize("activation", ["silu", "relu2"], ids=["decoder", "fallback"])
def test_an_adapter_in_its_bases_folder_is_applied_as_transformers_does(activation, tmp_path, load):
    network = tiny_network(hidden_act=activation)
    save(network, train(network, tmp_path, **ALL))
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS)
    assert_close(expected, by_peft(network, tmp_path))
    assert_close(prompt_logprobs(load(tmp_path)), logprobs_in(expected))


def test_an_adapter_on_the_hub_finds_its_base_and_brings_its_own_tokenizer(tmp_path, load, monkeypatch):
    network, tokenizer = tiny_network(), byte_tokenizer()
    base, folder = save(network, tmp_path / "base"), train(network, tmp_path / "adapter")
    edit_config(folder, "adapter_config.json", base_model_name_or_path=base)
    tokenizer.chat_template = "tuned"
    tokenizer.save_pretrained(folder)
    expected = logprobs_in(by_peft(network, folder))
    with hub(folder, monkeypatch):
        runtime = load("owner/adapter")
        assert_close(prompt_logprobs(load(base, lora=["a=owner/adapter"]), adapter="a"), expected)
    assert_close(prompt_logprobs(runtime), expected)
    assert runtime.vocabulary.tokenizer.templates == {"default": "tuned"}
    shutil.rmtree(base)
    with pytest.raises(StartupError, match=f"base of the adapter {folder}.*{base}"):
        model_of(folder)


@pytest.mark.parametrize("kernels", KERNELS)
def test_an_adapter_over_reordered_gptq_weights_gives_pefts_logits(kernels, tmp_path):
    _, makers = recorded("gptq-reordered", tmp_path)
    network, checkpoint = tiny_network(**GROUPED), Checkpoint(str(tmp_path))
    network.load_state_dict({name: checkpoint.tensor(name) for name in checkpoint.names()}, strict=False)
    assert_close(expected_logits(network, random_tokens(20))[-2:], makers)
    folder = train(network, tmp_path / "adapter", **ALL)
    settings = {"lora": [f"a={folder}"], "kernels": kernels, "dtype": "float32"}
    assert_close(logits_of(tmp_path, TOKENS, adapter=1, **settings), by_peft(network, folder))


def test_an_adapter_whose_named_base_is_a_bitsandbytes_copy_gives_pefts_logits(tmp_path):
    (base := tmp_path / "base-bnb-4bit").mkdir()
    makers = exported("bitsandbytes-nf4", base)
    network, checkpoint = tiny_network(**GROUPED), Checkpoint(str(base))
    network.load_state_dict({name: checkpoint.tensor(name) for name in checkpoint.names()}, strict=False)
    assert_close(expected_logits(network, random_tokens(20))[-2:], makers)
    folder = train(network, tmp_path / "adapter", **ALL)
    edit_config(folder, "adapter_config.json", base_model_name_or_path=str(base))
    assert_close(logits_of(folder, TOKENS, adapter=1, dtype="float32"), by_peft(network, folder))


def test_an_adapter_over_a_gguf_file_gives_pefts_logits_although_its_queries_are_permuted(tmp_path):
    path, tokens = Path(__file__).parents[1] / "data/gguf/llama.gguf", [token % 64 for token in TOKENS]
    checkpoint = Checkpoint(str(path))
    network = AutoModelForCausalLM.from_config(checkpoint.config).eval()
    network.load_state_dict({name: checkpoint.tensor(name) for name in checkpoint.names()}, strict=False)
    folder = train(network, tmp_path, **ALL)
    actual = logits_of(path, tokens, adapter=1, lora=[f"a={folder}"], dtype="float32")
    assert_close(actual, by_peft(network, folder, tokens))


@pytest.fixture(scope="module")
def three_adapters(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("adapters"), tiny_network()
    options = {"a": {**ALL, "r": 16}, "b": {"r": 3}, "c": {"target_modules": ["embed_tokens", "lm_head", "down_proj"]}}
    adapters = {name: train(network, folder / name, ord(name), **each) for name, each in options.items()}
    return network, save(network, folder / "base"), adapters


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_each_request_of_a_mixed_batch_gets_pefts_answer_for_its_own_adapter(three_adapters, kernels, load):
    network, base, adapters = three_adapters
    runtime, names = load(base, lora=adapters, kernels=kernels), ["b", None, "c", "a", "b"]
    fields = {"prompt": TOKENS, "max_length": 8, "logprobs": True, "eos": []}
    for name, output in zip(names, generate(runtime, [fields | {"adapter": name} for name in names]), strict=True):
        tokens = TOKENS + output.token_ids
        logits = by_peft(network, adapters[name], tokens) if name else expected_logits(network, tokens)
        expected = logits[len(TOKENS) - 1 : -1].log_softmax(-1)[range(8), output.token_ids]
        assert_close(torch.tensor([score.logprob for score in output.scores]), expected)
    with pytest.raises(RequestError, match=r"no adapter named 'd'\. The adapters are a, b, c"):
        generate(runtime, [fields | {"adapter": "d"}])


def test_a_client_finds_an_adapter_among_the_models_and_picks_it_by_name(three_adapters):
    network, base, adapters = three_adapters
    with serving(base, lora=adapters, threads=1) as server:
        assert [model["id"] for model in server.client.get("/v1/models").json()["data"]] == [base, "a", "b", "c"]
        for name in adapters:
            best = pytest.approx(by_peft(network, adapters[name])[-1].log_softmax(-1)[: END + 1].max().item(), abs=3e-4)
            body = {"prompt": TOKENS, "adapter": name, "max_length": 1, "logprobs": True}
            assert server.client.post("/generate", json=body).json()["logprobs"] == [best]
            body = {"prompt": TOKENS, "model": name, "max_tokens": 1, "temperature": 0, "logprobs": 0}
            (choice,) = server.client.post("/v1/completions", json=body).json()["choices"]
            assert choice["logprobs"]["token_logprobs"] == [best]


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int4"}, {"quantize": "int8"}], ids=str)
def test_answers_are_bit_equal_under_load_and_the_prefix_cache_never_crosses_adapters(three_adapters, precision, load):
    _, base, adapters = three_adapters
    fields = {"prompt": PROMPT, "max_length": 12, "logprobs": True, "temperature": 0.8, "seed": 1, "eos": []}
    requests = [fields | {"adapter": name} for name in (None, *adapters)]

    def bits(outputs):
        return [(output.token_ids, output.scores) for output in outputs]

    def only(name):
        lora = {name: adapters[name]} if name else ()
        return load(base, lora=lora, prefix_cache=False, speculation=False, threads=1, **precision)

    alone = bits(generate(only(request["adapter"]), [request])[0] for request in requests)
    assert len({str(answer) for answer in alone}) == 4
    shared = load(base, lora=adapters, threads=2, step_tokens=37, **precision)
    for cached in (0, 64):
        outputs = [generate(shared, [request])[0] for request in requests]
        assert bits(outputs) == alone
        assert [output.finish.usage.cached_tokens for output in outputs] == [cached] * 4
    assert bits(generate(shared, [request | {"cache_salt": "new"} for request in requests * 3])) == alone * 3
    cramped = load(base, lora=adapters, threads=1, cache_tokens=160, **precision)
    assert bits(generate(cramped, requests * 2)) == alone * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, r"DoRA \(use_dora\)"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"trainable_token_indices": [3, 4]}, "trainable_token_indices"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"kind": IA3Config}, "peft_type IA3"),
    ],
)
def test_what_is_more_than_lora_is_refused_by_name(three_adapters, options, message, tmp_path):
    network, base, _ = three_adapters
    train(network, tmp_path, **options)
    with pytest.raises(StartupError, match=message):
        model_of(base, lora=[f"a={tmp_path}"])


@pytest.mark.parametrize("activation", ["silu", "relu2"], ids=["decoder", "fallback"])
def test_an_adapter_that_is_damaged_or_for_another_model_is_named(activation, tmp_path):
    network, folder = tiny_network(hidden_act=activation), tmp_path / "adapter"
    base = save(network, tmp_path / "base")

    def assert_refused(message):
        with pytest.raises(StartupError, match=message):
            model_of(base, lora=[f"a={folder}"])

    train(tiny_network(hidden_size=48), folder)
    assert_refused("adapter .* is for another model")
    train(tiny_network(num_hidden_layers=3), folder)
    assert_refused(r"changes model\.layers\.2\.self_attn\.q_proj")
    edit_config(train(network, folder), "adapter_config.json", r=4)
    assert_refused(r"q_proj of the adapter .* says rank 4")
    edit_weights(train(network, folder), lambda tensors: tensors.pop(max(tensors)), WEIGHTS)
    assert_refused("v_proj of the adapter .* both lora_A and lora_B")
    edit_weights(train(network, folder), lambda tensors: tensors[min(tensors)].fill_(torch.nan), WEIGHTS)
    assert_refused("not finite")
    edit_weights(train(network, folder), lambda each: each.update({min(each): each[min(each)].char()}), WEIGHTS)
    assert_refused(rf"{WEIGHTS} is torch\.int8")
    for module, weight in [("lm_head", "lm_head"), ("mlp", r"layers\.0\.mlp\.down_proj")]:
        edit_config(train(network, folder), "adapter_config.json", modules_to_save=["score", module])
        assert_refused(f"lists {module} in modules_to_save, and its weights lack {weight}")
    train(network, folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    assert_refused(rf"{WEIGHTS}, which may be truncated")
    (folder / WEIGHTS).unlink()
    assert_refused("is no PEFT adapter")


def test_an_adapter_may_not_hide_the_model_by_taking_its_name(three_adapters, load):
    _, base, adapters = three_adapters
    with pytest.raises(StartupError, match="adapter 'a', which would hide the model"):
        Service(ServerConfig(), [Offer("a", EngineConfig(), lambda: load(base, lora=adapters))]).registry.start()


@pytest.mark.parametrize(
    ("lora", "message"),
    [(["{0}"], "must look like NAME=PATH"), (["a={0}", "a={0}"], "'a' twice"), (["a={0}/gone"], "gone: there is no")],
)
def test_a_mistake_in_the_flag_is_explained(three_adapters, lora, message):
    _, base, adapters = three_adapters
    with pytest.raises(StartupError, match=message):
        model_of(base, lora=[each.format(adapters["a"]) for each in lora])


def test_a_cache_hash_follows_the_weights_and_the_key_and_not_their_places_in_a_list(three_adapters, load):
    _, base, adapters = three_adapters

    def root(runtime, adapter=None, keys="ada,bob"):
        tenant = unstarted(api_key=keys).keys.check("/generate", {"x-api-key": "ada"}).tenant
        return runtime.intake.prepare(Request(prompt="a", adapter=adapter, tenant=tenant)).allocation.root()

    listed, reordered = load(base, lora=adapters), load(base, lora=dict(reversed(adapters.items())))
    names = [None, *"abc"]
    roots = [root(listed, name) for name in names]
    assert roots == [root(reordered, name, "bob,ada") for name in names]
    others = [load(base, quantize="int8"), load(base, dtype="bfloat16"), load(save(tiny_network("qwen3"), f"{base}-2"))]
    assert len({*roots, *map(root, others)}) == 7


def test_an_adapter_beside_its_base_has_its_own_template_end_tokens_and_sampling_settings(tmp_path):
    network, tokenizer = tiny_network(), byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|done|>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    network.name_or_path = base = save(network, tmp_path / "base")
    tokenizer.save_pretrained(base)
    own, plain = (train(network, tmp_path / name, **ALL) for name in ("own", "plain"))
    theirs = copy.deepcopy(tokenizer)
    theirs.eos_token, theirs.chat_template = "<|done|>", "Q " + tokenizer.chat_template + " A"
    theirs.save_pretrained(own)
    (own / "generation_config.json").write_text('{"do_sample": true, "top_k": 3, "eos_token_id": [7]}')
    messages, settings = [{"role": "user", "content": "Hi"}], {"device": "cpu", "threads": 1, "cache_tokens": 4096}
    chat = {"messages": messages, "max_tokens": 8, "seed": 1, "logprobs": True}

    def answers(server, **model):
        post = server.client.post
        ends = [post("/generate", json={"prompt": "a", "logit_bias": {end: 100}} | model) for end in (7, 257)]
        choices = post("/v1/chat/completions", json=chat | {"model": model.get("adapter") or model.get("model")})
        return [each.json()["token_ids"] for each in ends], choices.json()["choices"]

    with serving(own, **settings) as server:
        alone = answers(server)
    assert alone[0] == [[7], [257]]
    with serving(base, lora={"own": own, "plain": plain}, **settings) as server:
        for name, judge in ((None, tokenizer), ("plain", tokenizer), ("own", theirs)):
            tokens = server.client.post("/tokenize", json={"model": name, "messages": messages}).json()["tokens"]
            assert tokens == judge.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            defaults = server.client.get("/info", params={"model": name or base}).json()["model_defaults"]
            assert defaults.get("top_k") == (3 if name == "own" else None)
        assert answers(server, model="own") == answers(server, adapter="own") == alone
        assert answers(server, model=base, adapter="own") == alone
        assert [len(each) for each in answers(server, adapter="plain")[0]] == [100, 100]
    with tokenloom.load(base, lora={"own": own}, **settings) as model:
        assert model.generate("a", adapter="own", logit_bias={7: 100})["token_ids"] == [7]
        used = model.chat(messages, adapter="own", max_length=1)["usage"]["prompt_tokens"]
        assert used == len(tokens)

    theirs.add_special_tokens({"eos_token": "<|new|>"})
    theirs.save_pretrained(own)
    with pytest.raises(StartupError, match=r"needs the token '<\|new\|>'"):
        tokenloom.load(base, lora={"own": own}, **settings)
