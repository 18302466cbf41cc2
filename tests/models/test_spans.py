"""Prompts with spans, against transformers given the same embeddings, positions and mask."""

import numpy as np
import pytest
import torch

from tests.families import DELTA_NET
from tests.models.steps import KERNELS, logits_in_steps, model_of, random_tokens
from tests.tiny import END, generate, save, tiny_network
from tokenloom.engine.prompt import Prompt
from tokenloom.kernels.step import AXES, Span

TOKENS = random_tokens(60)


def picture(network, start, height, width, seed, two_way=False, placed=False):
    embeddings = np.random.default_rng(seed).normal(size=(height * width, network.config.hidden_size))
    coordinates = np.indices((1, height, width), np.int32).reshape(AXES, -1) if placed else None
    return Span(start, start + height * width, two_way, embeddings.astype(np.float32), coordinates, bytes([seed]))


@torch.inference_mode()
def expected(network, spans, **inputs):
    embeddings = network.get_input_embeddings()(torch.tensor([TOKENS]))
    for span in spans:
        embeddings[0, span.start : span.stop] = torch.from_numpy(span.embeddings)
    return network(inputs_embeds=embeddings, **inputs).logits[0]


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_two_way_span_sees_all_of_itself_and_nothing_after_it(kernels, tmp_path):
    network = tiny_network()
    spans = [picture(network, 5, 3, 4, 1, two_way=True), picture(network, 30, 2, 9, 2)]
    visible = torch.ones(60, 60, dtype=torch.bool).tril()
    visible[5:17, 5:17] = True
    wanted = expected(network, spans, attention_mask=visible[None, None])
    model = model_of(save(network, tmp_path), kernels=kernels)
    for stops in ([60], [5, 17, 18, 33, 34, 60]):
        torch.testing.assert_close(logits_in_steps(model, TOKENS, stops, spans), wanted, atol=3e-4, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_span_s_coordinates_place_its_rows_and_move_the_text_after_it(kernels, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}
    network = tiny_network("qwen3_5_text", **DELTA_NET, rope_parameters=rope)
    spans = [picture(network, 5, 3, 4, 1, placed=True), picture(network, 30, 9, 2, 2, placed=True)]
    positions = [(n, n, n) for n in range(5)] + [(5, 5 + y, 5 + x) for y in range(3) for x in range(4)]
    positions += [(n, n, n) for n in range(9, 22)] + [(22, 22 + y, 22 + x) for y in range(9) for x in range(2)]
    positions += [(n, n, n) for n in range(31, 43)]
    wanted = expected(network, spans, position_ids=torch.tensor(positions).T[:, None])
    model = model_of(save(network, tmp_path), kernels=kernels)
    for stops in ([60], [4, 9, 10, 17, 18, 33, 59, 60]):
        torch.testing.assert_close(logits_in_steps(model, TOKENS, stops, spans), wanted, atol=3e-4, rtol=0)


def test_the_prefix_cache_tells_spans_apart_by_their_digests(load, tmp_path):
    network = tiny_network()
    folder = save(network, tmp_path)
    caching, fresh = load(folder, step_tokens=7), load(folder, prefix_cache=False)

    def answer(runtime, seed):
        prompt = Prompt([token % END for token in TOKENS], [picture(network, 20, 4, 5, seed, two_way=True)])
        return generate(runtime, [{"prompt": prompt, "max_length": 3, "logprobs": True}])[0]

    for seed, cached in [(1, 0), (2, 16), (1, 48)]:
        output = answer(caching, seed)
        assert output.finish.usage.cached_tokens == cached
        assert output.scores == answer(fresh, seed).scores


@pytest.mark.parametrize("spans", [[Span(0, 61)], [Span(0, 9), Span(8, 10)], [Span(9, 10), Span(0, 1)]])
def test_spans_that_overlap_or_pass_the_end_make_no_prompt(spans):
    with pytest.raises(ValueError, match="spans"):
        Prompt(TOKENS, spans)
