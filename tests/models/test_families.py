"""Every family against transformers, and against itself under other traffic."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from benchmarks.harness.workloads import PROSE
from tests.families import TINY, rope
from tests.models.steps import KERNELS, expected_logits, logits_after, logits_in_steps, model_of, random_tokens
from tests.tiny import END, GRANITE, generate, random_network, save, tiny_config, tiny_network
from tests.vision.seeing import FAMILIES as SEEING
from tokenloom.errors import StartupError
from tokenloom.kernels.quantize import quantize_int8
from tokenloom.kernels.step import Chunk
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.families import FAMILIES, MULTIMODAL

STOPS = [1, 2, 19, 32, 33, 69, 70]


def assert_like_transformers(network, folder, kernels):
    tokens = random_tokens(70)
    expected = expected_logits(network, tokens)
    for name in kernels:
        model = model_of(folder, kernels=name)
        assert model.paged
        for stops in ([70], STOPS):
            torch.testing.assert_close(logits_in_steps(model, tokens, stops), expected, atol=3e-4, rtol=0)


@pytest.fixture(scope="module", params=TINY)
def checkpoint(request, tmp_path_factory):
    family, options = TINY[request.param]
    network = tiny_network(family, **options)
    return network, save(network, tmp_path_factory.mktemp(request.param))


def test_every_family_has_a_case():
    seeing = {family.model_type for family in SEEING.values()}  # these are compared with pictures among their text
    their_text = {AutoConfig.for_model(kind).get_text_config().model_type for kind in seeing}
    assert {family for family, _ in TINY.values()} | their_text == FAMILIES.keys()
    assert VISION.keys() | seeing == set(MULTIMODAL)


def test_any_split_into_steps_gives_transformers_logits(checkpoint):
    assert_like_transformers(*checkpoint, KERNELS)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantize": "int4"}], ids=["bfloat16", "int4"])
@torch.inference_mode()
def test_logits_are_bit_equal_in_any_chunks_beside_any_neighbour(checkpoint, settings):
    tokens = random_tokens(70)
    whole = logits_in_steps(model_of(checkpoint[1], threads=1, **settings), tokens, [70])
    model = model_of(checkpoint[1], threads=2, **settings)
    for start, stop in zip([0, *STOPS], STOPS, strict=False):
        neighbour = Chunk(1, tokens[::-1], 0, 1 + stop % 16, [0], saves=[(1, 0)])
        state = {"state": 1 if start else -1, "saves": [(stop, 1)]}
        own = Chunk(
            0, tokens, start, stop, [9, 3, 7, 1, 5], outputs=stop - start, window_blocks=[2, 8, 4, 6, 1], **state
        )
        assert logits_after(model, neighbour, own)[1:].equal(whole[start:stop])


SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {
    "vision_config": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72}
}
GEMMA_4_TOWERS = {
    "vision_config": {**SIGLIP, "num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 16},
    "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8},
}
GEMMA_4_EMBEDDERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
    "audio_config": {"audio_embed_dim": 8},
}
LLAMA_4_PROJECTOR = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8)
# Each multimodal type, with a case for its language model and a tiny encoder.
VISION = {
    "gemma3": ("gemma3", {"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", GEMMA_4_TOWERS),
    "gemma4_unified": ("gemma4_unified", GEMMA_4_EMBEDDERS),
    "internvl": ("qwen2", {"vision_config": SIGLIP}),
    "lfm2_vl": ("lfm2", {"vision_config": SIGLIP, "projector_hidden_size": 8}),
    "llama4": ("llama4", {"vision_config": {**SIGLIP, **LLAMA_4_PROJECTOR}}),
    "llava": ("llama", {"vision_config": SIGLIP}),
    "llava_next": ("mistral", {"vision_config": SIGLIP}),
    "mistral3": ("ministral3", {"vision_config": {**SIGLIP, "head_dim": 8}}),
    "qwen3_5": ("qwen3_5", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_VISION),
}


@pytest.mark.parametrize("kind", VISION)
def test_the_text_part_of_a_multimodal_checkpoint_gives_transformers_logits(kind, tmp_path):
    case, towers = VISION[kind]
    family, options = TINY[case]
    config = AutoConfig.for_model(kind, text_config=tiny_config(family, pad_token_id=0, **options), **towers)
    network = random_network(config, AutoModelForImageTextToText)
    assert_like_transformers(network, save(network, tmp_path), ["auto"])


@pytest.mark.parametrize("case", ["qwen3_moe", "qwen3_5_moe", "nemotron_h-latent"])
def test_experts_may_be_stored_stacked(case, tmp_path):
    family, options = TINY[case]
    network = tiny_network(family, **options)
    assert_like_transformers(network, save(network, tmp_path, save_original_format=False), ["auto"])


def test_latent_attention_takes_a_quantized_up_projection_and_caches_only_its_latent(tmp_path, monkeypatch):
    """DeepSeek's own files are quantized, and half of that matrix is needed transposed."""
    family, options = TINY["deepseek_v3"]
    network, read = tiny_network(family, **options), Checkpoint.weight
    save(network, tmp_path)
    stored = {name: quantize_int8(each) for name, each in network.state_dict().items() if "_b_proj" in name}
    monkeypatch.setattr(Checkpoint, "weight", lambda self, name: stored.get(name, read(self, name)))
    network.load_state_dict({name: weight.dequantize() for name, weight in stored.items()}, strict=False)
    assert_like_transformers(network, tmp_path, ["reference", "auto"])
    assert model_of(tmp_path).token_bytes == 2 * (options["kv_lora_rank"] + options["qk_rope_head_dim"]) * 4


def test_gpt_oss_clamps_its_experts(tmp_path):
    family, options = TINY["gpt_oss"]
    network = tiny_network(family, **options)
    with torch.no_grad():
        for layer in network.model.layers:
            layer.mlp.experts.gate_up_proj_bias *= 50
    assert_like_transformers(network, save(network, tmp_path), KERNELS)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("nemotron_h", {**TINY["nemotron_h"][1], "mlp_hidden_act": "gelu"}, "mlp_hidden_act gelu"),
        ("gpt_oss", {**TINY["gpt_oss"][1], "swiglu_limit": 3.0}, "swiglu_limit 3.0"),
        ("gemma3_text", {**TINY["gemma3"][1], "attn_logit_softcapping": 5.0}, "attn_logit_softcapping 5.0"),
        ("olmo2", rope("dynamic"), "rope_type dynamic"),
    ],
)
def test_an_option_that_is_not_covered_goes_to_the_fallback_and_says_why(family, options, reason, tmp_path, caplog):
    assert not model_of(save(tiny_network(family, **options), tmp_path)).paged
    assert reason in caplog.text


@pytest.mark.parametrize("scaling", [rope("linear"), rope("yarn", original_max_position_embeddings=20)])
def test_rotary_scaling_allows_a_context_past_the_stated_length(scaling, tmp_path):
    network, tokens = tiny_network(max_position_embeddings=20, **scaling), random_tokens(80)
    save(network, tmp_path)
    assert model_of(tmp_path).context == 20
    actual = logits_in_steps(model_of(tmp_path, context_length=80), tokens, [80])
    torch.testing.assert_close(actual, expected_logits(network, tokens), atol=3e-4, rtol=0)
    with pytest.raises(StartupError, match="at most 80"):
        model_of(tmp_path, context_length=81)


def test_a_longrope_model_is_right_on_both_sides_of_its_original_length(tmp_path, load):
    options = rope("longrope", short_factor=[1.0] * 6, long_factor=[4.0] * 6)
    network = tiny_network("phi3", original_max_position_embeddings=16, **options)
    runtime = load(save(network, tmp_path))
    assert runtime.info()["backend"] == "decoder"
    prompts = [list(range(14)), list(range(20))]
    answers = generate(runtime, [{"prompt": each, "max_length": 7, "logprobs": True, "eos": []} for each in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        for count, score in enumerate(answer.scores):
            expected = expected_logits(network, prompt + answer.token_ids[:count])[-1].log_softmax(-1)
            assert score.token == expected[: END + 1].argmax().item()
            assert score.logprob == pytest.approx(expected[score.token].item(), abs=3e-4)


def test_a_trained_granite_gives_transformers_log_probabilities():
    tokens = AutoTokenizer.from_pretrained(GRANITE).encode(PROSE[:300])
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), tokens)
    actual = logits_in_steps(model_of(GRANITE, dtype="float32"), tokens, [20, len(tokens)])
    torch.testing.assert_close(actual.log_softmax(-1), expected.log_softmax(-1), atol=1e-3, rtol=0)
