"""Each family that sees, against transformers' processor and model."""

import random

import pytest
import torch

from tests.models.steps import KERNELS, logits_in_steps
from tests.vision.seeing import FAMILIES, Seeing, encode, noise, opened, picture_of, prompt_of

IMAGES = [noise(90, 37), noise(11, 29, 1), noise(45, 45, 2)]


def logits_of(loaded, sight, images=IMAGES, **options):
    first, *others = map(picture_of, images)
    parts = "Look: ", first, " and", *(part for other in others for part in (other, "?")), " Well?"
    prompt = encode(prompt_of(sight, loaded.tokenizer, *parts, **options))
    return prompt.tokens, logits_in_steps(loaded.model, prompt.tokens, [3, len(prompt)], prompt.spans)


@pytest.mark.parametrize("name", FAMILIES)
def test_pictures_of_several_shapes_give_the_logits_of_transformers(seeing, name):
    model, expected = seeing(name), None
    for kernels in KERNELS if name == "gemma4 small" else KERNELS[:2]:  # that one uses every operation
        tokens, logits = logits_of(*opened(model.folder, kernels=kernels))
        expected = model.expected_logits(tokens, IMAGES) if expected is None else expected
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_a_picture_of_any_size_is_written_as_its_processor_writes_it(seeing, name):
    model, draw = seeing(name), random.Random(0)
    _, sight = opened(model.folder)
    sizes = [(draw.randint(4, 200), draw.randint(4, 200)) for _ in range(25)] + [(4, 4), (200, 4), (4, 200), (70, 52)]
    for image in (noise(*size) for size in sizes):
        assert sight.text(picture_of(image)) == model.expected_text(image), image.size
        assert sight.processor.grid(*image.size)._replace(tiles=1).tokens <= sight.processor.most_tile_tokens


def test_pictures_of_thousands_of_patches_take_turns_in_the_encoder_and_give_the_logits_of_transformers(tmp_path):
    model = Seeing("qwen2_5_vl", tmp_path, pixels={"size": {"shortest_edge": 64, "longest_edge": 600 * 64}})
    (loaded, sight), images = opened(model.folder), [noise(330, 250), noise(120, 170, 1)]
    prompt = prompt_of(sight, loaded.tokenizer, picture_of(images[0]), "and", picture_of(images[1]), "?")
    while not all(span.encoding.done for span in prompt.spans):
        for span in prompt.spans:
            span.encoding.advance(1)
    logits = logits_in_steps(loaded.model, prompt.tokens, [len(prompt)], prompt.spans)
    assert len(prompt) > 850
    torch.testing.assert_close(logits, model.expected_logits(prompt.tokens, images), atol=5e-4, rtol=0)
